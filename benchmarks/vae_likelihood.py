"""Test log-likelihood of a 784-200-200-50 VAE on dynamically binarised MNIST, against time."""

import argparse
import copy
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

from benchmarks import datasets
from pyro_models import VariationalAutoencoder

TARGET, PUBLISHED = 88.0, 86.76  # the second is from Burda, Grosse and Salakhutdinov (2016)
CURVE_IMAGES = 500
SNAPSHOTS = (0.03, 0.1, 0.25, 0.5, 0.75, 1.0)  # as shares of the run


def clocks() -> np.ndarray:
    return np.array([time.process_time(), time.perf_counter()])


def train(vae: VariationalAutoencoder, steps: int, seed: int) -> list[tuple]:
    """Fit with the default optimiser; give the step, CPU and wall time and weights on the way."""
    images, snapshots = datasets.mnist("train"), []
    due, start = {round(share * steps) for share in SNAPSHOTS}, clocks()

    def snapshot(fit) -> None:
        if len(fit.losses) in due:
            snapshots.append((len(fit.losses), *clocks() - start, copy.deepcopy(vae.state_dict())))

    vae.fit(images, binarize=True, steps=steps, callbacks=[snapshot], seed=seed)
    return snapshots


def plot(minutes: list[float], nats: list[float], final: float, title: str, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    axes.plot(minutes, nats, "o-", label=f"{CURVE_IMAGES} test images")
    axes.plot(minutes[-1], final, "*", markersize=12, label=f"all test images: {final:.2f}")
    axes.axhline(TARGET, color="grey", linestyle="--", label="target, on all test images")
    axes.axhline(PUBLISHED, color="grey", linestyle=":", label="Burda et al., 3,280 epochs")
    axes.set(xlabel="minutes of CPU", ylabel="negative log-likelihood (nats)", title=title)
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=140_000)
    parser.add_argument("--particles", type=int, default=5000)
    parser.add_argument("--activation", choices=["SiLU", "Tanh"], default="SiLU")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("output"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    test = datasets.mnist("t10k").bernoulli()
    some = test[torch.randperm(len(test))[:CURVE_IMAGES]]
    vae = VariationalAutoencoder(784, [200, 200], 50, activation=getattr(nn, options.activation))
    snapshots, name = train(vae, options.steps, options.seed), f"vae-{options.activation.lower()}"

    start = clocks()
    nats = -vae.log_likelihood(test, options.particles, seed=0)
    cpu, wall = clocks() - start
    summary = (
        f"All {len(test):,} test images, {options.particles:,} importance samples: "
        f"{nats.mean():.2f} nats, standard error {nats.std() / len(nats) ** 0.5:.2f}. "
        f"Scoring took {cpu:.0f} s of CPU and {wall:.0f} s in all.\n"
    )
    print(summary, flush=True)
    lines = [
        summary,
        f"| Steps | CPU s | Wall s | Nats on {CURVE_IMAGES} images |",
        "| --- " * 4 + "|",
    ]
    minutes, curve = [], []
    for step, cpu, wall, weights in snapshots:
        vae.load_state_dict(weights)
        minutes.append(cpu / 60)
        curve.append(-vae.log_likelihood(some, options.particles, seed=0).mean().item())
        lines.append(f"| {step:,} | {cpu:.0f} | {wall:.0f} | {curve[-1]:.2f} |")
        print(lines[-1], flush=True)
    (options.output / f"{name}.md").write_text("\n".join(lines) + "\n")
    title = f"VAE 784-200-200-50 with {options.activation} on binarised MNIST"
    plot(minutes, curve, nats.mean().item(), title, options.output / f"{name}.png")


if __name__ == "__main__":
    main()
