"""Time to the first draws of models that loop over time in Python, at growing lengths."""

import time
import warnings

import pyro
import pyro.distributions as dist
import torch

import inference

LENGTHS = (250, 1000, 4000)
TARGET_SECONDS = 15  # at 1,000 steps


def random_walk(y):
    drift = pyro.sample("drift", dist.HalfNormal(1.0))
    level = 0.0
    for t in range(len(y)):
        level = pyro.sample(f"level_{t}", dist.Normal(level, drift))
        pyro.sample(f"y_{t}", dist.Normal(level, 1.0), obs=y[t])


def smoothing(y):
    weight = pyro.sample("weight", dist.Beta(2.0, 2.0))
    level = torch.zeros(len(y))
    for t in range(1, len(y)):
        level[t] = weight * y[t - 1] + (1 - weight) * level[t - 1]
    pyro.sample("y", dist.Normal(level, 1.0).to_event(1), obs=y)


def hidden_markov(y):
    move = pyro.sample("move", dist.Dirichlet(torch.ones(3, 3)).to_event(1))
    means = pyro.sample("means", dist.Normal(torch.tensor([-2.0, 0.0, 2.0]), 1.0).to_event(1))
    state = 0
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"state_{t}", dist.Categorical(move[state]))
        pyro.sample(f"y_{t}", dist.Normal(means[state], 1.0), obs=y[t])


def seconds(model, length: int) -> str:
    y = torch.randn(length, generator=torch.Generator().manual_seed(0))
    start = time.perf_counter()
    result = inference.sample(model, y, draws=10, warmup=10, seed=0, progress=False)
    elapsed, attributes = time.perf_counter() - start, result.posterior.attrs
    return f"{elapsed:.1f} ({attributes['compile_time']:.1f}, {attributes['backend']})"


if __name__ == "__main__":
    warnings.simplefilter("ignore", inference.ConvergenceWarning)
    seconds(smoothing, 10)  # loads the libraries
    print(f"Seconds for the whole call (compiling, back end); {TARGET_SECONDS} allowed at 1,000.\n")
    print("| Model |", " | ".join(f"{length:,} steps" for length in LENGTHS), "|")
    print("| --- |" + " ---: |" * len(LENGTHS))
    for model in random_walk, smoothing, hidden_markov:
        cells = " | ".join(seconds(model, length) for length in LENGTHS)
        print(f"| {model.__name__} | {cells} |", flush=True)
