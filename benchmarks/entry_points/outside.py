"""The peers that have their own environment. Prints their milliseconds as JSON."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.entry_points.case import SCALES
from benchmarks.entry_points.sizes import DRAWS, EVIDENCE, network_cases, regression_size
from benchmarks.timing import milliseconds

Jobs = Iterator[tuple[str, str, Callable[[], object]]]


def predictions(_: Path, scale: int) -> Jobs:
    import jax
    import numpy as np
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import Predictive, log_likelihood

    rows, groups = regression_size(scale)
    x, group, key = np.linspace(-1, 1, rows), np.arange(rows) % groups, jax.random.key(0)

    def model(y=None):
        slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
        noise = numpyro.sample("noise", dist.HalfNormal(1.0))
        effect = numpyro.sample("effect", dist.Normal(0.0, 1.0).expand([groups]))
        numpyro.sample("y", dist.Normal(slope * x + effect[group], noise), obs=y)

    prior = Predictive(model, num_samples=DRAWS, parallel=True)
    draws = {name: values for name, values in prior(key).items() if name != "y"}
    for name, job in (
        ("prior_predictive", partial(prior, key)),
        ("predict", partial(Predictive(model, draws, parallel=True), key)),
        ("log_likelihood", partial(log_likelihood, model, draws, x, parallel=True)),
    ):
        yield name, "NumPyro", lambda job=job: jax.block_until_ready(job())


def bayesian_network(folder: Path, scale: int) -> Jobs:
    import pandas as pd
    import pyagrum as gum
    from pgmpy.estimators import BayesianEstimator
    from pgmpy.readwrite import BIFReader

    gum.setNumberOfThreads(1)
    alarm, chain = (gum.loadBN(str(folder / name)) for name in ("alarm.bif", f"chain{scale}.bif"))
    count, cases = network_cases(scale), pd.read_csv(folder / f"cases{scale}.csv", dtype="category")
    structure = BIFReader(str(folder / "alarm.bif")).get_model()

    def weigh() -> None:
        engine = gum.WeightedSampling(alarm)
        engine.setEvidence(EVIDENCE)
        engine.setMaxIter(count)
        engine.setEpsilon(1e-300)  # so that only the count stops it
        engine.setMinEpsilonRate(1e-300)
        engine.makeInference()

    def most_probable() -> object:
        engine = gum.LazyPropagation(chain)
        engine.setEvidence({"v5": "a"})
        return engine.mpe()

    def fit() -> object:
        return BayesianEstimator(structure, cases).get_parameters(prior_type="K2", n_jobs=1)

    yield "network.sample", "pyAgrum", lambda: gum.BNDatabaseGenerator(alarm).drawSamples(count)
    yield "network.likelihood_weighting", "pyAgrum", weigh
    yield "network.fit", "pgmpy", fit
    yield "network.most_probable", "pyAgrum", most_probable
    yield "network.write", "pyAgrum", partial(gum.saveBN, chain, str(folder / "written.bif"))


GROUPS = {group.__name__: group for group in (predictions, bayesian_network)}

if __name__ == "__main__":
    group, folder = GROUPS[sys.argv[1]], Path(sys.argv[2])
    times = [
        (name, scale, peer, milliseconds({peer: job}, rounds=1, seconds=0.2)[peer])
        for scale in SCALES
        for name, peer, job in group(folder, scale)
    ]
    print(json.dumps(times))
