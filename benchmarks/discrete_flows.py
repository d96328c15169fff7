"""Discrete flows on random distributions and on text, and their cost at large vocabularies.

python -m benchmarks.discrete_flows {full-rank,text,vocabulary}
"""

import argparse
import gzip
import math
import resource
import time
from collections.abc import Callable

import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

import inference
from benchmarks.datasets import DIRECTORY
from pyro_models import layers

KINDS = ("base", "autoregressive", "location-scale", "bipartite")
HIDDEN = 256


class Sequences(nn.Module):
    """A factorised base under three autoregressive flows, four bipartite ones or none."""

    def __init__(self, kind: str, length: int, size: int) -> None:
        super().__init__()
        self.size, self.base = size, layers.TrainableCategorical(length, size)
        flows = []
        if kind == "bipartite":
            flows = [bipartite(length, size, parity) for parity in (0, 1, 0, 1)]
        elif kind != "base":
            width = 2 * size if kind == "location-scale" else size
            for order in ("left-to-right", "right-to-left", "left-to-right"):
                network = layers.MADE(length, size, width, [HIDDEN, HIDDEN], order=order)
                flows.append(layers.DiscreteAutoregressiveFlow(network))
        self.flow = layers.ReversibleSequential(*flows) if flows else None

    def distribution(self) -> pyro.distributions.TorchDistribution:
        return self.base() if self.flow is None else self.flow.distribution(self.base)

    def model(self, codes: Tensor) -> None:
        with pyro.plate("data", len(codes)):
            pyro.sample("x", self.distribution(), obs=one_hot(codes, self.size).float())

    @torch.no_grad()
    def log_prob(self, codes: Tensor) -> Tensor:
        score = self.distribution().log_prob
        return torch.cat([score(one_hot(part, self.size)) for part in codes.split(2000)])


def bipartite(length: int, size: int, parity: int) -> layers.DiscreteBipartiteFlow:
    network = nn.Sequential(
        nn.Flatten(),
        nn.Linear(length * size, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, length * size),
        nn.Unflatten(1, (length, size)),
    )
    return layers.DiscreteBipartiteFlow(network, torch.arange(length) % 2 == parity)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The least CPU time of a few runs."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def full_rank(options: argparse.Namespace) -> None:
    """Exact cross-entropies in nats, for joint probabilities drawn from a flat Dirichlet."""
    for length, size in zip(options.sizes[::2], options.sizes[1::2], strict=True):
        space = torch.cartesian_prod(*[torch.arange(size)] * length)
        for seed in options.seeds:
            torch.manual_seed(seed)
            truth = torch.distributions.Dirichlet(torch.ones(len(space))).sample()
            data = space[torch.multinomial(truth, 200_000, replacement=True)]
            entropy = torch.special.entr(truth).sum()
            marginals = torch.einsum("n,ndk->dk", truth, one_hot(space, size).float())
            factorised = torch.special.entr(marginals).sum()
            for kind in options.kinds:
                torch.manual_seed(seed)
                model = Sequences(kind, length, size)
                fit = inference.fit(
                    model.model, None, data, steps=options.steps, batch_size=256, progress=False
                )
                loss = -truth @ model.log_prob(space)
                print(
                    f"length {length}, {size} classes, seed {seed}, {kind}: best factorised "
                    f"{factorised:.3f}, flow {loss:.3f}, entropy {entropy:.3f}, gap closed "
                    f"{(factorised - loss) / (factorised - entropy):.0%} ({len(fit.losses)} steps)",
                    flush=True,
                )


def text(options: argparse.Namespace) -> None:
    """Train on the first nine tenths of Tiny Shakespeare, and score the last."""
    with gzip.open(DIRECTORY / "text" / "tinyshakespeare.txt.gz", "rt") as file:
        characters = torch.tensor([ord(character) for character in file.read()])
    alphabet, codes = characters.unique(return_inverse=True)
    cut, length = len(codes) * 9 // 10, options.length
    train, test = codes[:cut].unfold(0, length, 1), codes[cut:].unfold(0, length, length)
    for kind in options.kinds:
        torch.manual_seed(options.seeds[0])
        model = Sequences(kind, length, len(alphabet))
        start = time.process_time()
        inference.fit(model.model, None, train, steps=options.steps, batch_size=128, progress=False)
        training = time.process_time() - start
        bits = -model.log_prob(test).mean() / length / math.log(2)
        sample = model.distribution().sample
        print(
            f"{kind}: {bits:.3f} bits per character, trained in {training:.0f} s; one window in "
            f"{1e3 * seconds(sample, 20):.2f} ms, "
            f"{1000 * length / seconds(lambda sample=sample: sample((1000,))):,.0f} characters/s",
            flush=True,
        )


def vocabulary(_: argparse.Namespace) -> None:
    """One location-scale flow's loss and gradient, on 32 sequences of length 8."""
    for size in (100, 1000, 10_000):
        base = layers.TrainableCategorical(8, size)
        flow = layers.DiscreteAutoregressiveFlow(layers.MADE(8, size, 2 * size, [16]))
        x = base.sample((32,))
        step = seconds(lambda b=base, f=flow, x=x: b.log_prob(f.reverse(x)).sum().backward())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{size} classes: {1e3 * step:.1f} ms, process peak {peak:.0f} MB")


def main() -> None:
    tasks = {"full-rank": full_rank, "text": text, "vocabulary": vocabulary}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["autoregressive"])
    parser.add_argument("--steps", type=int, help="by default the fit stops by itself")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=[3, 4, 4, 5], help="pairs of length and classes"
    )
    parser.add_argument("--length", type=int, default=8, help="of the windows of text")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tasks[options.task](options)


if __name__ == "__main__":
    main()
