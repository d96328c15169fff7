"""Time a leapfrog step of the torch fallback beside one of Pyro's own NUTS."""

import math
import time
import warnings

import pyro
import torch
from pyro.infer import MCMC, NUTS

import inference
from benchmarks.posteriors.pyro_programs import PROGRAMS

MODELS = ("eight_schools", "ar_k", "wells", "irt")
ITERATIONS, DEPTH = 40, 5


class Opaque(torch.autograd.Function):
    """The identity, which no compiler can see through. It counts its backward passes."""

    gradients = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Opaque.gradients += 1
        return gradient


def opaque(model):
    def wrapped(*args):
        model(*args)
        x = pyro.sample("extra", pyro.distributions.Normal(0.0, 1.0))
        pyro.factor("opaque", -(Opaque.apply(x) ** 2))

    return wrapped


def microseconds(run) -> float:
    Opaque.gradients, start = 0, time.process_time()
    run()
    return 1e6 * (time.process_time() - start) / Opaque.gradients


def compare(name: str, seed: int) -> tuple[float, float]:
    model, arguments = opaque(PROGRAMS[name].model), PROGRAMS[name].arguments()
    options = {"warmup": ITERATIONS, "draws": ITERATIONS, "chains": 1, "max_depth": DEPTH}
    pyro.set_rng_seed(seed)
    mcmc = MCMC(NUTS(model, max_tree_depth=DEPTH), ITERATIONS, ITERATIONS, disable_progbar=True)
    return (
        microseconds(
            lambda: inference.sample(model, *arguments, seed=seed, progress=False, **options)
        ),
        microseconds(lambda: mcmc.run(*arguments)),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    compare(MODELS[0], 0)  # loads the libraries
    print(
        "Processor microseconds a gradient, set-up included; the geometric mean of three seeds.\n"
    )
    print("| Model | Fallback | Pyro | Speed-up |\n| --- | ---: | ---: | ---: |")
    for name in MODELS:
        runs = zip(*(compare(name, seed) for seed in range(3)), strict=True)
        ours, theirs = (math.prod(times) ** (1 / 3) for times in runs)
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} |", flush=True)
