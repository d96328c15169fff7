import arviz as az
import numpy as np
import pytest
from scipy.signal import lfilter

from inference.mcmc.convergence import convergence_problems, rhat_and_ess


def healthy_statistics(rng):
    shape = (4, 1000)
    return {
        "energy": rng.normal(size=shape),
        "diverging": np.zeros(shape, bool),
        "tree_depth": np.full(shape, 3),
    }


@pytest.mark.parametrize(("chains", "count"), [(4, 1000), (2, 101), (3, 20)])
def test_rhat_and_ess_equal_arvizs(chains, count):
    rng = np.random.default_rng(count)
    series = [lfilter([1], [1, -rho], rng.normal(size=(chains, count))) for rho in (-0.6, 0, 0.9)]
    offsets = np.arange(chains)[:, None]
    series += [series[1].round(), series[1] + offsets, series[1] * (1 + offsets)]
    rhat, ess = rhat_and_ess(np.stack(series, axis=-1))
    np.testing.assert_allclose(rhat, [az.rhat(x) for x in series], rtol=1e-9)
    np.testing.assert_allclose(ess, [az.ess(x) for x in series], rtol=1e-6)


def test_good_draws_and_constant_elements_raise_nothing():
    rng = np.random.default_rng(0)
    sites = {"factor": np.tril(rng.normal(size=(4, 1000, 3, 3))), "none": np.zeros((4, 1000, 0))}
    assert convergence_problems(sites, healthy_statistics(rng), 10) == []


def test_the_worst_element_is_named():
    rng = np.random.default_rng(0)
    sites = {"good": rng.normal(size=(4, 1000)), "bad": rng.normal(size=(4, 1000, 2, 3))}
    sites["bad"][0, :, 1, 2] += 5
    sites["bad"][0, :, 0, 0] += 1
    rhat, ess = convergence_problems(sites, healthy_statistics(rng), 10)
    assert "bad[1, 2]" in rhat and "bad[1, 2]" in ess and "good" not in rhat + ess


def test_slow_energy_is_reported():
    rng = np.random.default_rng(0)
    statistics = healthy_statistics(rng)
    statistics["energy"] = statistics["energy"].cumsum(axis=1)
    (problem,) = convergence_problems({}, statistics, 10)
    assert "E-BFMI" in problem
