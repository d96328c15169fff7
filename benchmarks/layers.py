"""Bayesian layers: Flipout's gradient variance, and time beside torch.nn and bayesian-torch."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.tables import row
from benchmarks.timing import milliseconds
from pyro_models import layers

BATCH_SIZES = (1, 4, 16, 64, 256, 1024)
ESTIMATORS = ("Reparameterization", "Flipout", "LocalReparameterization")
# The twin's name, its arguments, and the shape of a batch.
CASES = (
    ("Linear", (50, 50), (32, 50)),
    ("Linear", (784, 400), (128, 784)),
    ("Linear", (784, 400), (512, 784)),
    ("Conv1d", (32, 64, 5), (64, 32, 128)),
    ("Conv2d", (32, 64, 3), (64, 32, 16, 16)),
    ("Conv3d", (8, 16, 3), (16, 8, 12, 12, 12)),
    ("ConvTranspose2d", (32, 32, 3), (64, 32, 14, 14)),  # the peer's KL needs equal channels
)


def gradient_variance(estimator: str, batch_size: int, repeats: int) -> float:
    """Variance of the first layer's mean gradient, over batches drawn with replacement."""
    torch.manual_seed(0)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, kind = (x / 16).float(), getattr(layers, f"Linear{estimator}")
    start = layers.TrainableNormal(scale=0.1)
    net = nn.Sequential(
        kind(64, 64, weight_initializer=start), nn.ReLU(), kind(64, 10, weight_initializer=start)
    )
    gradients = []
    for _ in range(repeats):
        rows = torch.randint(len(x), (batch_size,))
        loss = nn.functional.cross_entropy(net(x[rows]), y[rows])
        gradients += torch.autograd.grad(loss, net[0].weight)
    return float(torch.stack(gradients).var(0).mean())


def variance_table(repeats: int) -> list[str]:
    lines = [row("Estimator", *BATCH_SIZES, "Log-log slope"), row(*["---"] * 8)]
    for estimator in ESTIMATORS:
        variances = [gradient_variance(estimator, size, repeats) for size in BATCH_SIZES]
        slope = np.polyfit(np.log(BATCH_SIZES), np.log(variances), 1)[0]
        lines.append(row(estimator, *(f"{value:.1e}" for value in variances), f"{slope:.2f}"))
    return lines


def forward_and_backward(layer: nn.Module, step: Callable, x: torch.Tensor) -> None:
    output, divergence = step(layer, x)
    (output.square().sum() + divergence).backward()
    layer.zero_grad()
    x.grad = None


def time_table(peer, rounds: int) -> list[str]:
    header = "Layer", "Input", "torch.nn", "Ours", "Ratio", "Ours with KL", "bayesian-torch"
    lines = [row(*header, "bayesian-torch with KL"), row(*["---"] * 8)]
    for twin, arguments, shape in CASES:
        for name in filter(layers.__all__.__contains__, (twin + kind for kind in ESTIMATORS)):
            ours = getattr(layers, name)(*arguments)
            steps = {
                "plain": (getattr(nn, twin)(*arguments), lambda layer, x: (layer(x), 0)),
                "ours": (ours, lambda layer, x: (layer(x), 0)),
                "ours+kl": (ours, lambda layer, x: (layer(x), layers.kl_divergence(layer))),
            }
            if hasattr(peer, name):
                theirs = peer_layer(getattr(peer, name), arguments)
                steps["peer"] = theirs, lambda layer, x: (layer(x, return_kl=False), 0)
                steps["peer+kl"] = theirs, lambda layer, x: layer(x)
            x = torch.randn(shape, requires_grad=True)
            rivals = {key: partial(forward_and_backward, *step, x) for key, step in steps.items()}
            times = milliseconds(rivals, rounds)
            times["ratio"] = times["ours"] / times["plain"]
            columns = "plain", "ours", "ratio", "ours+kl", "peer", "peer+kl"
            cells = (f"{times[key]:.2f}" if key in times else "" for key in columns)
            lines.append(row(f"{name}{arguments}", shape, *cells))
    return lines


def peer_layer(kind: type, arguments: tuple) -> nn.Module:
    # One of its convolutions has no defaults for these.
    return kind(
        *arguments, prior_mean=0, prior_variance=1, posterior_mu_init=0, posterior_rho_init=-3.0
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=os.environ.get("PEERS_DIR", ".venv-peers"))
    parser.add_argument("--rounds", type=int, default=30, help="timed steps for each layer")
    parser.add_argument("--repeats", type=int, default=200, help="gradients for each variance")
    parser.add_argument("--output", type=Path, default=Path("output/layers.md"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    sys.path.append(str(options.peers / "layers"))
    try:
        peer = importlib.import_module("bayesian_torch.layers")
    except ModuleNotFoundError as error:
        peer = None
        print(f"{error}; `make -C benchmarks layers` installs the peer.", file=sys.stderr)
    report = [
        "Gradient variance by batch size: digits, 64-64-10, posterior sd 0.1.\n",
        *variance_table(options.repeats),
        "\nMilliseconds of CPU for a forward and backward pass, on one thread.\n",
        *time_table(peer, options.rounds),
    ]
    print(text := "\n".join(report))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(text + "\n")


if __name__ == "__main__":
    main()
