import itertools
import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pyro_models.bayesian_network import BayesianNetwork, NetworkError
from pyro_models.bayesian_network.sampling import thresholds


def random_network(seed, count=6):
    rng, network = np.random.default_rng(seed), BayesianNetwork()
    for v in range(count):
        parents = [f"v{u}" for u in rng.permutation(v)[:3]]
        shape = [*(len(network[parent].states) for parent in parents), rng.integers(2, 4)]
        table = rng.dirichlet(np.ones(shape[-1]), shape[:-1])
        table[table < 0.1] = 0
        network.add(f"v{v}", list("abc")[: shape[-1]], normal(table), parents)
    return BayesianNetwork([network[name] for name in reversed(network.variables)])


def normal(table):
    return table / table.sum(-1, keepdims=True)


def all_cases(network):
    """Every full case with its probability, by brute force."""
    members = [network[name] for name in network]
    cases = pd.DataFrame(itertools.product(*(m.states for m in members)), columns=list(network))
    codes = {m.name: cases[m.name].map(m.states.index) for m in members}
    factors = [m.table[tuple(codes[name] for name in (*m.parents, m.name))] for m in members]
    return cases, np.prod(factors, axis=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("do", [{}, {"v2": "b"}])
def test_samples_follow_the_joint_distribution(seed, do):
    network, n = random_network(seed), 50_000
    table = network.sample(n, do=do, seed=seed)
    assert list(table) == list(network)
    assert all(tuple(table[name].cat.categories) == network[name].states for name in network)
    cases, chances = all_cases(network.do(do))
    counts = table.value_counts().reindex(pd.MultiIndex.from_frame(cases), fill_value=0).to_numpy()
    assert counts.sum() == n
    assert not counts[chances == 0].any()
    common = n * chances > 5
    statistic = ((counts - n * chances)[common] ** 2 / (n * chances[common])).sum()
    assert stats.chi2.sf(statistic, common.sum()) > 1e-4


def test_rounding_cannot_reach_an_impossible_state():
    table = [0, *[0.1] * 10, 0]
    arrays = BayesianNetwork().add("a", range(12), table).layout.arrays
    limits = thresholds(arrays, np.array(table))
    assert [(uniform >= limits).sum() for uniform in (0.0, np.nextafter(1, 0))] == [1, 10]


def test_seeds_sizes_and_many_states():
    network = BayesianNetwork().add("a", range(300)).add("b", ["only"], parents="a")
    assert network.sample(50, seed=1).equals(network.sample(50, seed=1))
    assert not network.sample(50).equals(network.sample(50))
    assert network.sample(9000, seed=0)["a"].nunique() == 300
    assert network.sample(0).shape == (0, 2)
    for n in (-1, 2.5):
        with pytest.raises(ValueError, match="n must be an integer"):
            network.sample(n)


@pytest.mark.parametrize("do", [{}, {"v2": "b"}])
def test_weighting_errors_are_calibrated(do):
    scores, evidence_scores = [], []
    for seed in range(40):
        network = random_network(seed)
        evidence = network.sample(1, do=do, seed=seed).iloc[0][["v5", "v4"]].to_dict()
        cases, chances = all_cases(network.do(do))
        chances *= (cases[list(evidence)] == pd.Series(evidence)).all(axis=1).to_numpy()
        for repeat in range(5):
            found = network.likelihood_weighting(None, evidence, do, 5000, 5 * seed + repeat)
            miss = found.log_probability - math.log(chances.sum())
            evidence_scores.append(miss / (found.log_probability_error + 1e-12))
            for name in network:
                truth = chances[cases[name] == "a"].sum() / chances.sum()
                miss = found.marginals[name]["a"] - truth
                assert abs(miss) <= 5 * found.standard_errors[name]["a"] + 1e-12
                if 0.01 < truth < 0.99:
                    scores.append(miss / found.standard_errors[name]["a"])
    assert 0.85 < np.std(scores) < 1.15
    assert 0.8 < np.std(evidence_scores) < 1.2


def test_weighting_handles_evidence_too_rare_for_a_float():
    network = BayesianNetwork().add("cause", ["no", "yes"], [0.5, 0.5])
    for i in range(400):
        network.add(f"s{i}", ["on", "off"], [[0.1, 0.9], [0.1003, 0.8997]], "cause")
    found = network.likelihood_weighting(
        "cause", dict.fromkeys(network.variables[1:], "on"), seed=0
    )
    odds = 1.003**400
    miss = found.marginals["cause"]["yes"] - odds / (1 + odds)
    assert abs(miss) < 4 * found.standard_errors["cause"]["yes"] < 0.01
    miss = found.log_probability - 400 * math.log(0.1) - math.log((1 + odds) / 2)
    assert abs(miss) < 4 * found.log_probability_error < 0.01


@pytest.mark.parametrize("leak", [0, 1e-9])
def test_weighting_finds_a_rare_cause(leak):
    network = BayesianNetwork().add("cause", ["yes", "no"], [1e-8, 1 - 1e-8])
    network.add("link", ["yes", "no"], np.eye(2), "cause")
    network.add("sign", ["yes", "no"], [[1, 0], [leak, 1 - leak]], "link")
    found = network.likelihood_weighting("cause", {"sign": "yes"}, seed=0)
    miss = found.marginals["cause"]["yes"] - 1e-8 / (1e-8 + leak)
    assert abs(miss) < 4 * found.standard_errors["cause"]["yes"] < 0.01


def test_a_state_that_was_never_drawn_has_an_error():
    network = BayesianNetwork().add("a", ["rare", "usual"], [1e-5, 1 - 1e-5]).add("b", ["x", "y"])
    found = network.likelihood_weighting(evidence={"b": "x"}, draws=1000, seed=0)
    assert found.marginals == {"a": {"rare": 0, "usual": 1}, "b": {"x": 1, "y": 0}}
    assert 1e-5 < found.standard_errors["a"]["rare"] < 0.01
    assert found.standard_errors["b"] == {"x": 0, "y": 0}
    assert found.effective_draws == pytest.approx(1000)


def test_weighting_refuses_what_it_cannot_answer():
    network = BayesianNetwork().add("never", ["yes", "no"], [0, 1])
    with pytest.raises(NetworkError, match=r"'never': 'yes'.*impossible"):
        network.likelihood_weighting(evidence={"never": "yes"})
    # No single parent says anything about a parity, so the draws cannot lean towards it.
    parity = np.array([[[0.999, 0.001], [0.001, 0.999]], [[0.001, 0.999], [0.999, 0.001]]])
    for i in range(30):
        network.add(f"a{i}", ["0", "1"]).add(f"b{i}", ["0", "1"])
        network.add(f"x{i}", ["0", "1"], parity, [f"a{i}", f"b{i}"])
    with pytest.raises(NetworkError, match="collapsed"):
        network.likelihood_weighting(evidence={f"x{i}": "1" for i in range(30)}, draws=9000, seed=0)
    with pytest.raises(TypeError, match="one case"):
        network.likelihood_weighting(evidence=network.sample(2))
    with pytest.raises(ValueError, match="at least 100"):
        network.likelihood_weighting(draws=5)


def test_weighting_answers_on_a_wide_grid_in_flat_memory():
    """Each cell copies one of its parents, or is noise, so its mean follows a linear recursion."""
    network, side, means = BayesianNetwork(), 40, {}
    for i, j in itertools.product(range(side), repeat=2):
        parents = [f"{a},{b}" for a, b in ((i - 1, j), (i, j - 1)) if min(a, b) >= 0]
        on = 0.005 + 0.99 * np.indices([2] * len(parents)).mean(0) if parents else np.array(0.3)
        network.add(f"{i},{j}", ["0", "1"], np.stack([1 - on, on], -1), parents)
        means[f"{i},{j}"] = 0.005 + 0.99 * np.mean([means[p] for p in parents]) if parents else 1
    peaks = []
    for draws in (2000, 2000, 20_000):
        tracemalloc.start()
        found = network.likelihood_weighting("39,39", {"0,0": "1"}, draws=draws, seed=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    miss = found.marginals["39,39"]["1"] - means["39,39"]
    assert abs(miss) < 4 * found.standard_errors["39,39"]["1"] < 0.02
    assert found.log_probability == pytest.approx(math.log(0.3))
    assert peaks[2] < 1.2 * peaks[1]
