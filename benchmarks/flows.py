"""Continuous flows beside zuko's: scoring, a training step and sampling."""

import argparse
from collections.abc import Callable

import pyro.distributions as dist
import torch

from benchmarks.tables import row
from benchmarks.timing import milliseconds
from pyro_models import layers

# Features, hidden sizes and rows.
SIZES = ((2, (64, 64), 1), (8, (64, 64), 256), (64, (256, 256), 1024))
TRANSFORMS = 3
KINDS = ("AffineCoupling", "SplineCoupling", "AffineAutoregressive", "SplineAutoregressive")


def our_flow(kind: str, features: int, hidden: tuple[int, ...]) -> layers.Reversible:
    def layer(index: int) -> layers.Reversible:
        if kind.endswith("Coupling"):
            return getattr(layers, kind)(features, hidden, mask=torch.arange(features) % 2 == index)
        return getattr(layers, kind)(features, hidden, order=range(features)[:: 1 - 2 * index])

    return layers.ReversibleSequential(*(layer(index % 2) for index in range(TRANSFORMS)))


def zuko_flow(zuko, kind: str, features: int, hidden: tuple[int, ...]) -> torch.nn.Module:
    options = {"transforms": TRANSFORMS, "hidden_features": hidden}
    if kind.startswith("Spline"):
        options |= {
            "univariate": zuko.transforms.MonotonicRQSTransform,
            "shapes": [(8,), (8,), (7,)],
        }
    family = zuko.flows.NICE if kind.endswith("Coupling") else zuko.flows.MAF
    return family(features, **options)


def jobs(build: Callable, x: torch.Tensor) -> dict[str, Callable]:
    return {
        "score": torch.no_grad()(lambda: build().log_prob(x)),
        "score and backward": lambda: build().log_prob(x).sum().backward(),
        "sample": lambda: build().sample(x.shape[:1]),
    }


def compare(zuko, kind: str, size: tuple, seconds: float) -> list[dict[str, float]]:
    features, hidden, rows = size
    ours, theirs = our_flow(kind, features, hidden), zuko_flow(zuko, kind, features, hidden)
    for parameter in ours.parameters():  # away from the identity, as after training
        torch.nn.init.normal_(parameter, std=0.05)
    x, zeros = torch.randn(rows, features), torch.zeros(features)
    base = dist.Normal(zeros, 1.0, validate_args=True)
    mine, peer = jobs(lambda: ours.distribution(base), x), jobs(theirs, x)
    return [milliseconds({"ours": mine[job], "zuko": peer[job]}, seconds=seconds) for job in mine]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on each comparison")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    import zuko

    # zuko's import switched the checks off; ours are timed with them on, as users run them.
    layers.FlowDistribution._validate_args = True
    print("Milliseconds of CPU for ours, and in brackets how many times as long zuko takes.\n")
    print(row("Flow", "Features", "Rows", "Score", "Score and backward", "Sample"))
    print(row(*["---"] * 6))
    for kind in KINDS:
        for size in SIZES:
            times = compare(zuko, kind, size, options.seconds)
            cells = (f"{ms['ours']:.2f} ({ms['zuko'] / ms['ours']:.1f})" for ms in times)
            print(row(kind, size[0], size[2], *cells), flush=True)


if __name__ == "__main__":
    main()
