"""Names with slashes, as Pyro's `scope` makes them, survive in a result."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats

import inference
from inference.results.export import read_group


def model(y):
    with pyro.plate("a/rows", len(y)):
        loc = pyro.sample("a/z", dist.Normal(100.0, 1.0))
        scale = pyro.sample("a.z", dist.Uniform(1.0, 2.0))
        pyro.sample("a/y", dist.Normal(loc, scale), obs=y)


def test_sites_with_slashes_are_told_apart_from_those_with_dots():
    y = torch.tensor([99.0, 101.0])
    fit = inference.fit(model, None, y, steps=2, seed=0, progress=False)
    post = fit.sample(draws=5, coords={"a/rows": ["u", "v"]}, seed=0)
    drawn = read_group(post, "posterior")
    assert (drawn["a/z"] > 90).all() and (drawn["a.z"] < 2).all()

    scores = read_group(inference.log_likelihood(model, post, y), "log_likelihood")["a/y"]
    assert list(scores["a/rows"].values) == ["u", "v"]
    np.testing.assert_allclose(scores, stats.norm.logpdf(y, drawn["a/z"], drawn["a.z"]), rtol=1e-4)
