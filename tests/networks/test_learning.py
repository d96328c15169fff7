import copy
import itertools
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import gammaln, poch, softmax

from inference import ConvergenceWarning
from pyro_models.bayesian_network import BayesianNetwork, NetworkError
from pyro_models.bayesian_network.learning import fitting

BINARY = ["0", "1"]


def pair():
    network = BayesianNetwork().add("a", BINARY, [0.3, 0.7])
    return network.add("b", BINARY, [[0.9, 0.1], [0.2, 0.8]], "a")


def classes(children, accuracy=0.85):
    network = BayesianNetwork().add("h", BINARY, [0.3, 0.7])
    for i in range(children):
        network.add(f"x{i}", BINARY, [[accuracy, 1 - accuracy], [1 - accuracy, accuracy]], "h")
    return network


def random_tables(network, rng):
    drawn = BayesianNetwork()
    for member in map(network.__getitem__, network):
        table = rng.dirichlet(np.ones(len(member.states)), member.table.shape[:-1])
        drawn.add(member.name, member.states, table, member.parents)
    return drawn


def enumerated_moments(network, data, prior):
    """Posterior means, variances and Var((x - mean)^2), summed over all completions."""
    members = [network[name] for name in network]
    starts = np.cumsum([0, *(m.table.size for m in members)])
    ways = {(0,) * starts[-1]: 1}
    for _, row in data.iterrows():
        options = [
            range(len(m.states)) if pd.isna(row[m.name]) else [m.states.index(row[m.name])]
            for m in members
        ]
        longer = defaultdict(int)
        for codes in itertools.product(*options):
            case, step = dict(zip(network, codes, strict=True)), np.zeros(starts[-1], int)
            for m, start in zip(members, starts, strict=False):
                index = [case[name] for name in (*m.parents, m.name)]
                step[start + np.ravel_multi_index(index, m.table.shape)] = 1
            for counts, number in ways.items():
                longer[tuple((counts + step).tolist())] += number
        ways = longer
    parts = np.split(np.array(list(ways)) + prior, starts[1:-1], axis=1)
    alphas = [part.reshape(-1, *m.table.shape) for m, part in zip(members, parts, strict=True)]
    logs = sum(
        (gammaln(alpha).sum(-1) - gammaln(alpha.sum(-1))).reshape(len(ways), -1).sum(1)
        for alpha in alphas
    )
    weights = softmax(logs + np.log(np.array(list(ways.values()), float)))
    for member, alpha in zip(members, alphas, strict=True):
        total = alpha.sum(-1, keepdims=True)
        mean, second, third, fourth = (
            np.tensordot(weights, poch(alpha, k) / poch(total, k), 1) for k in range(1, 5)
        )
        variance = second - mean**2
        central = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
        yield member.name, mean, variance, central - variance**2


def assert_matches_enumeration(network, data, prior):
    found = network.fit(data, prior, seed=0)
    assert not found.exact
    # Averaging closed-form moments beats averaging draws, so 2.5 of the latter's errors is ample.
    scale = 2.5 / np.sqrt(found.effective_draws)
    for name, mean, variance, variance_of_square in enumerated_moments(network, data, prior):
        assert (abs(found.network[name].table - mean) <= scale * np.sqrt(variance)).all()
        assert (abs(found.sd[name] ** 2 - variance) <= scale * np.sqrt(variance_of_square)).all()


def test_complete_data_gives_the_dirichlet_posterior():
    network = pair()
    before, data = copy.deepcopy(network), network.sample(200, seed=0)
    found = network.fit(data[["b", "a"]], prior={"b": [[2, 3], [0.5, 1]]})
    alpha = pd.crosstab(data["a"], data["b"]).to_numpy() + np.array([[2, 3], [0.5, 1]])
    truth = stats.beta(alpha, alpha[:, ::-1])
    assert found.exact
    assert network == before
    np.testing.assert_allclose(found.network["a"].table[0], ((data["a"] == "0").sum() + 1) / 202)
    np.testing.assert_allclose(found.network["b"].table, truth.mean())
    np.testing.assert_allclose(found.sd["b"], truth.std())
    np.testing.assert_allclose(found.interval(0.9)["b"], truth.interval(0.9))
    draws = found.tables(2000, seed=0)["b"]
    assert stats.kstest(truth.cdf(draws)[:, :, 0].ravel(), "uniform").pvalue > 1e-3
    assert found.networks(3, seed=1)[2]["b"].table.tolist() == found.tables(3, 1)["b"][2].tolist()


def test_missing_leaves_keep_the_posterior_exact():
    data = pd.DataFrame({"a": ["0", "0", "1", None], "b": ["1", None, None, None]})
    found = pair().add("c", BINARY, parents="b").add("one", ["only"], parents="c").fit(data)
    assert found.exact
    np.testing.assert_allclose(found.network["a"].table, [3 / 5, 2 / 5])
    np.testing.assert_allclose(found.network["b"].table, [[1 / 3, 2 / 3], [0.5, 0.5]])
    np.testing.assert_allclose(found.sd["c"], np.full((2, 2), 12**-0.5))
    np.testing.assert_allclose(found.interval()["one"], np.ones((2, 2, 1)))


@pytest.mark.parametrize("seed", range(4))
def test_missing_cells_match_enumeration(seed):
    network = BayesianNetwork().add("a", BINARY).add("b", ["0", "1", "2"], parents="a")
    network.add("c", BINARY, parents=["b", "a"]).add("d", BINARY, parents="c")
    rng = np.random.default_rng(seed)
    data = random_tables(network, rng).sample(9, seed=seed)
    data = data.mask(rng.permutation(36).reshape(9, 4) < 10)
    assert_matches_enumeration(network, data, 0.5)


def test_many_equal_rows_match_enumeration():
    rows = [("0", "0")] * 6 + [("1", "1")] * 4 + [("0", "1")] + [(None, "1"), (None, "0")] * 60
    assert_matches_enumeration(pair(), pd.DataFrame(rows, columns=["a", "b"]), 1.0)


def test_a_gap_too_large_for_one_block_matches_enumeration():
    network = BayesianNetwork().add("a", range(12)).add("b", range(12), parents="a")
    network.add("c", BINARY, parents="b")
    rows = [("0", "1", "0")] * 5 + [("2", "3", "1")] * 3 + [(None, None, "0"), (None, None, "1")]
    assert_matches_enumeration(network, pd.DataFrame(rows, columns=list("abc")), 0.1)


def test_a_parent_of_many_children_matches_enumeration():
    network = classes(25, accuracy=0.6)
    data = network.sample(12, seed=0)
    data.loc[:5, "h"] = None
    assert_matches_enumeration(network, data, 2.0)


def test_intervals_cover_tables_drawn_from_the_prior():
    network = pair().add("c", BINARY, parents=["a", "b"])
    rng, covered = np.random.default_rng(0), []
    for seed in range(40):
        truth = random_tables(network, rng)
        data = truth.sample(300, seed=seed)
        # Missing at random, though not completely: it depends on the observed c.
        chance = np.where(data["c"] == "1", 0.7, 0.3)
        for name in "ab":
            data[name] = data[name].mask(rng.random(300) < chance)
        for name, (lower, upper) in network.fit(data, seed=seed).interval(0.8).items():
            table = truth[name].table
            covered.extend(((lower < table) & (table < upper))[..., 0].ravel())
    assert abs(np.mean(covered) - 0.8) < 3.5 * np.sqrt(0.8 * 0.2 / len(covered))


@pytest.mark.parametrize("prior", [1.0, {"x0": [[30, 5], [5, 30]]}])
def test_a_hidden_variable_is_not_averaged_over_its_labels(prior):
    network = classes(4)
    found = network.fit(network.sample(3000, seed=0).drop(columns="h"), prior, seed=0)
    assert not found.problems
    for name in network:
        assert (abs(found.network[name].table - network[name].table) < 4 * found.sd[name]).all()
        assert found.sd[name].max() < 0.03


def test_a_hidden_variable_that_is_not_identified_is_reported():
    data = classes(1).sample(30, seed=0).drop(columns="h")
    with pytest.warns(ConvergenceWarning, match="'h' .* not identified"):
        assert classes(1).fit(data, seed=0).problems
    data = classes(3, accuracy=0.5).sample(300, seed=0).drop(columns="h")
    with pytest.warns(ConvergenceWarning, match="no clearly different effect"):
        classes(3).fit(data, seed=0)
    data = classes(3).sample(10, seed=0).drop(columns="h")
    with pytest.warns(ConvergenceWarning, match="'h' .* swap roles"):
        classes(3).fit(data, {"h": [1, 1.1]}, seed=0)


def test_chains_that_disagree_are_refused():
    data = pair().sample(200_000, seed=0)
    data.loc[3:, "a"] = None
    with pytest.raises(NetworkError, match="have not mixed in 500 sweeps"):
        pair().fit(data, max_sweeps=500, seed=0)


def test_a_tiny_prior_gives_valid_draws():
    data = pd.DataFrame({"a": ["0", None, "0"], "b": ["1", "1", "1"]})
    found = pair().fit(data, prior=1e-6, seed=0)
    assert found.network["b"].table[0, 1] > 0.999
    np.testing.assert_allclose(found.tables(100, seed=0)["b"].sum(-1), 1)


def test_a_seed_repeats_the_fit():
    data = pair().sample(50, seed=0)
    data.loc[:9, "a"] = None
    assert pair().fit(data, seed=3).network == pair().fit(data, seed=3).network


@pytest.mark.parametrize(
    ("prior", "message"),
    [(0, "positive"), (np.nan, "positive"), ({"b": [1, 2, 3]}, "shape"), ({"B": 1}, "mean 'b'")],
)
def test_bad_priors_are_refused(prior, message):
    with pytest.raises(NetworkError, match=message):
        pair().fit(pair().sample(5), prior)


def test_bad_data_is_refused(monkeypatch):
    with pytest.raises(NetworkError, match="Row 1: 'a' has no state 'maybe'"):
        pair().fit(pd.DataFrame({"a": ["0", "maybe"]}))
    with pytest.raises(NetworkError, match="no observed cell"):
        pair().fit(pair().sample(0))
    with pytest.raises(TypeError, match="pandas table"):
        pair().fit({"a": "0"})
    monkeypatch.setattr(fitting, "MAX_OPEN_ENTRIES", 5)
    with pytest.raises(NetworkError, match="6 table entries"):
        pair().fit(pd.DataFrame({"b": ["0"]}))
