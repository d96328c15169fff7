import numpy as np
import pytest
from scipy import stats

from inference.mcmc.chain import Chain
from inference.mcmc.convergence import rhat_and_ess
from inference.mcmc.layout import STATISTICS
from inference.mcmc.state import ChainState, Metric, Settings, random_words
from tests.mcmc.gaussians import Gaussian, covariance_with, whitening
from tests.mcmc.reference import Reference, Stream


def column(run, name):
    return run.statistics[:, list(STATISTICS).index(name)]


def random_metric(kind, size, rng):
    rank = {"diagonal": 0, "low-rank": min(size, 5), "dense": size}[kind]
    directions = np.linalg.qr(rng.normal(size=(size, size)))[0][:rank]
    weights = rng.uniform(0.5, 1.5, rank) - 1
    dense = np.eye(size) + directions.T * weights @ directions
    scale = rng.uniform(0.5, 1.5, size)
    return Metric(kind, scale, dense if kind == "dense" else directions, weights)


def whitened_deviations(target, metric):
    inverse = np.linalg.inv(whitening(metric))
    return np.sqrt(np.linalg.eigvalsh(inverse @ target.covariance @ inverse.T))


def test_bits_are_numpys_sfc64():
    stream = Stream(random_words(3))
    expected = np.random.SFC64(3).random_raw(100).astype(np.int64)
    assert [stream.bits() for _ in range(100)] == expected.tolist()


def test_normals_fit_in_the_body_and_the_tails():
    draws = Stream(random_words(0)).normals(4_000_000)
    edges = np.concatenate([[-np.inf], np.linspace(-4.4, 4.4, 177), [np.inf]])
    expected = np.diff(stats.norm.cdf(edges)) * len(draws)
    assert stats.chisquare(np.histogram(draws, edges)[0], expected).pvalue > 1e-3


@pytest.mark.parametrize("kind", ["diagonal", "low-rank", "dense"])
@pytest.mark.parametrize("size", [1, 3, 8, 21])
@pytest.mark.parametrize(
    ("step_size", "spread"), [(0.02, 1), (0.3, 1), (0.3, 300), (3.0, 1)], ids=str
)
def test_transition_equals_the_recursive_reference(kind, size, step_size, spread):
    """Covers the depth limit, U-turns, weights that would overflow, and divergences."""
    rng = np.random.default_rng(size)
    target = Gaussian(covariance_with(np.geomspace(0.5, 3, size)))
    metric, position = random_metric(kind, size, rng), spread * rng.normal(size=size)
    state = ChainState(position, random_words(size), metric, step_size)
    chain = Chain(target, state, Settings(0, 0.8, 7), draws=25)
    chain.run()
    run = chain.result()
    reference = Reference(target.precision, whitening(metric), step_size, state.random)
    for index in range(25):
        position, expected = reference.transition(position, 7)
        np.testing.assert_allclose(run.draws[index], position, rtol=1e-6, atol=1e-6)
        assert {name: column(run, name)[index] for name in expected} == pytest.approx(
            expected, rel=1e-6, abs=1e-9
        )


@pytest.mark.parametrize(
    ("kind", "covariance", "worst_ratio"),
    [
        ("diagonal", np.diag(np.geomspace(1e-12, 1e12, 30)), 1.01),
        ("dense", covariance_with(np.geomspace(1e-3, 10, 25)), 1.05),
        ("dense", covariance_with(np.geomspace(0.03, 3, 120)), 1.3),
        ("low-rank", covariance_with([30, 10, 0.1] + [1] * 197), 6),
    ],
)
def test_warmup_chooses_a_metric_that_whitens(kind, covariance, worst_ratio):
    target = Gaussian(covariance, cost=2000)
    run = target.run(seed=1)
    assert run.state.metric.kind == kind
    deviations = whitened_deviations(target, run.state.metric)
    assert deviations.max() / deviations.min() < worst_ratio


def test_warmup_takes_fewer_gradients_than_sampling():
    run = Gaussian(covariance_with(np.geomspace(0.3, 3, 20))).run(seed=0)
    assert run.state.warmup_steps < 0.75 * column(run, "n_steps").sum()


@pytest.mark.parametrize("size", [1, 2, 10, 70])
def test_moments_match_within_monte_carlo_error(size):
    target = Gaussian(covariance_with(np.geomspace(0.1, 10, size)))
    draws = np.stack([target.run(seed, draws=4000).draws for seed in range(4)])
    white = draws @ np.linalg.cholesky(target.precision)
    for values, mean, variance in [(white, 0, 1), (white**2, 1, 2)]:
        error = np.sqrt(variance / rhat_and_ess(values)[1])
        assert np.abs((values.mean(axis=(0, 1)) - mean) / error).max() < 4.5


@pytest.mark.parametrize("target_accept", [0.8, 0.9, 0.97])
def test_realised_acceptance_is_the_target(target_accept):
    target = Gaussian(covariance_with(np.geomspace(0.1, 10, 20)))
    runs = [target.run(seed, target_accept=target_accept) for seed in range(8)]
    rate = np.mean([column(run, "acceptance_rate") for run in runs])
    assert rate == pytest.approx(target_accept, abs=0.025)


@pytest.mark.parametrize("warmup", [0, 1, 2, 5, 11, 30, 5000])
def test_any_length_of_warmup_runs(warmup):
    run = Gaussian(covariance_with([1, 2, 3])).run(0, draws=50, warmup=warmup)
    assert run.draws.shape == (50, 3)
    assert run.draws.std(axis=0).min() > 0.1
