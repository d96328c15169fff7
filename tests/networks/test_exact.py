"""Exact answers against brute force and closed forms."""

import copy
import itertools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.special import expit, logsumexp

from pyro_models import BayesianNetwork
from pyro_models.bayesian_network import NetworkError
from pyro_models.bayesian_network.exact import engine


def random_network(rng, count, spread):
    """Tables with zeros, and with entries as small as ``exp(-spread)``."""
    variables = BayesianNetwork()
    for v in range(count):
        parents = [f"v{p}" for p in rng.permutation(v)[: rng.integers(4)]]
        size = rng.choice([1, 2, 2, 3, 3, 6])
        shape = [*(len(variables[parent].states) for parent in parents), size]
        logs = -spread * rng.random(shape)
        table = np.exp(logs - logs.max(-1, keepdims=True))
        if rng.random() < 0.4:
            table[(table < 1) & (rng.random(shape) < 0.4)] = 0
        variables.add(f"v{v}", list("abcdef"[:size]), table / table.sum(-1, keepdims=True), parents)
    return BayesianNetwork(variables[name] for name in rng.permutation(variables.variables))


def log_joint(network, evidence, do):
    """The whole table, with an axis for each variable."""
    names = network.variables
    grid = dict(zip(names, np.indices([len(network[n].states) for n in names]), strict=True))
    total = np.zeros(grid[names[0]].shape)
    for name in set(names) - set(do):
        with np.errstate(divide="ignore"):
            total += np.log(
                network[name].table[tuple(map(grid.get, (*network[name].parents, name)))]
            )
    for name, state in {**evidence, **do}.items():
        total[grid[name] != network[name].states.index(state)] = -np.inf
    return total


def kept(network, logs, names):
    axes = [network.variables.index(name) for name in names]
    return np.einsum(np.exp(logs - logsumexp(logs)), range(logs.ndim), axes).ravel()


def some_states(rng, network, names):
    return {str(name): str(rng.choice(network[name].states)) for name in names}


@pytest.fixture(params=["one order", "own orders and parts"])
def any_route(request, monkeypatch):
    if request.param == "one order":
        return
    run = engine._run

    def deferring(job, order, width, work_limit, rows_per_call):
        answers, logs = run(job, order, width, work_limit, rows_per_call)
        return (answers, logs) if work_limit == math.inf else (answers + 7, logs + np.nan)

    monkeypatch.setattr(engine, "_run", deferring)
    monkeypatch.setattr(engine, "_WORK_PER_TRY", 30)
    monkeypatch.setattr(engine, "_could_gain", lambda plan: True)
    monkeypatch.setattr(engine, "_PLANNING_COST", -1)


@settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(seed=st.integers(0, 2**20), count=st.integers(1, 9), spread=st.sampled_from([3, 3, 500]))
def test_every_answer_agrees_with_brute_force(any_route, seed, count, spread):
    rng = np.random.default_rng(seed)
    network = random_network(rng, count, spread)
    shuffled, cut = rng.permutation(network.variables), rng.integers(3)
    do = some_states(rng, network, shuffled[:cut])
    evidence = some_states(rng, network, shuffled[cut : cut + rng.integers(count)])
    targets = rng.permutation(network.variables)[: rng.integers(1, 4)].tolist()
    logs = log_joint(network, evidence, do)
    assert network.log_probability(evidence, do) == pytest.approx(logsumexp(logs), abs=1e-9)
    if logs.max() == -np.inf:
        for ask in (network.query, network.joint, lambda _, *rest: network.most_probable(*rest)):
            with pytest.raises(NetworkError, match="impossible"):
                ask(targets, evidence, do)
        return
    for names in (targets, None):
        found = network.query(names, evidence, do)
        assert list(found) == list(names or network.variables)
        for name, marginal in found.items():
            assert list(marginal.values()) == pytest.approx(kept(network, logs, [name]), abs=1e-10)
    joint = network.joint(targets, evidence, do)
    assert list(joint) == list(itertools.product(*(network[name].states for name in targets)))
    assert list(joint.values()) == pytest.approx(kept(network, logs, targets), abs=1e-10)
    best = network.most_probable(evidence, do)
    place = tuple(network[name].states.index(best[name]) for name in network)
    assert logs[place] == pytest.approx(logs.max(), abs=1e-9)
    forced = network.do(do).joint(targets, evidence)
    assert list(forced.values()) == pytest.approx(list(joint.values()), abs=1e-10)


@pytest.mark.parametrize("seed", range(12))
def test_a_table_of_evidence_gives_each_rows_own_answer(any_route, seed):
    rng = np.random.default_rng(seed)
    network = random_network(rng, 9, [3, 500][seed % 2])
    columns, do = network.variables[:5], some_states(rng, network, network.variables[-1:])
    table = pd.DataFrame([some_states(rng, network, columns) for _ in range(60)])
    table = table.mask(rng.random(table.shape) < [0, 0, 0.1, 0.5, 0.5]).set_axis(range(60, 0, -1))
    cases = {label: row.dropna().to_dict() for label, row in table.iterrows()}
    logs = network.log_probability(table, do)
    assert logs.tolist() == pytest.approx([network.log_probability(c, do) for c in cases.values()])
    table, targets = table[logs > -np.inf], network.variables[3:6]
    marginals, joints = network.query(None, table, do), network.joint(targets, table, do)
    best = network.most_probable(table, do)
    for label in table.index:
        for name, marginal in network.query(None, cases[label], do).items():
            assert marginals[name].loc[label].to_dict() == pytest.approx(marginal)
        assert joints.loc[label].to_dict() == pytest.approx(
            network.joint(targets, cases[label], do)
        )
        alone = network.log_probability(network.most_probable(cases[label], do), do)
        assert network.log_probability(best.loc[label], do) == pytest.approx(alone)


def sensors(count, prior=0.5):
    network = BayesianNetwork().add("cause", ["on", "off"], [prior, 1 - prior])
    for i in range(count):
        network.add(f"s{i}", ["high", "low"], [[0.9, 0.1], [0.1, 0.9]], "cause")
    return network


def test_evidence_far_too_rare_for_a_float():
    """A thousand signs one way, and then one more the other way."""
    network = sensors(2001)
    evidence = {f"s{i}": "high" if i < 1000 else "low" for i in range(2001)}
    assert network.query("cause", evidence)["cause"] == pytest.approx({"on": 0.1, "off": 0.9})
    assert network.log_probability(evidence) == pytest.approx(1000 * math.log(0.09) - math.log(2))
    assert network.most_probable(evidence)["cause"] == "off"
    with pytest.raises(NetworkError, match=r"1e-1046.*log_probability"):
        network.probability(evidence)


def test_a_state_that_underflows_survives_when_the_other_is_ruled_out():
    network = sensors(500).add("proof", ["yes", "no"], [[0, 1], [0.5, 0.5]], "cause")
    evidence = {**{f"s{i}": "high" for i in range(500)}, "proof": "yes"}
    assert network.query("cause", evidence) == {"cause": {"on": 0, "off": 1}}


def test_a_rare_cause_that_alone_explains_the_evidence_is_certain():
    network = sensors(0, 1e-6).add("effect", ["yes", "no"], [[0.5, 0.5], [0, 1]], "cause")
    assert network.query(["cause"], {"effect": "yes"})["cause"]["on"] == 1
    assert network.probability({"effect": "yes"}) == pytest.approx(5e-7)


def test_impossible_evidence_is_named_even_where_the_query_does_not_need_it():
    network = sensors(3).add("copy", ["high", "low"], np.eye(2), "s0")
    evidence = {"s1": "low", "s0": "high", "copy": "low"}
    with pytest.raises(NetworkError, match=r"impossible: \{'s0': 'high', 'copy': 'low'\} has"):
        network.query("cause", evidence)
    table = pd.DataFrame([{"s0": "low", "copy": "low"}, evidence], index=["first", "second"])
    with pytest.raises(NetworkError, match="in row second is impossible"):
        network.query("cause", table)
    assert network.probability(table).tolist() == [pytest.approx(0.5), 0]


def test_seeing_is_not_doing():
    network = sensors(1)
    assert network.query("cause", {"s0": "high"})["cause"]["on"] == pytest.approx(0.9)
    assert network.query("cause", do={"s0": "high"})["cause"]["on"] == pytest.approx(0.5)
    with pytest.raises(NetworkError, match="the evidence says otherwise"):
        network.query("cause", {"s0": "low"}, {"s0": "high"})


def test_a_chain_of_thousands_matches_its_matrix_power():
    step, network = np.array([[0.999, 0.001], [0.002, 0.998]]), BayesianNetwork()
    network.add("0", ["a", "b"], [1, 0])
    for i in range(1, 3000):
        network.add(str(i), ["a", "b"], step, str(i - 1))
    found = network.query(evidence={"2999": "b"})["1000"]
    expected = np.linalg.matrix_power(step, 1000)[0] * np.linalg.matrix_power(step, 1999)[:, 1]
    assert list(found.values()) == pytest.approx(expected / expected.sum())


def all_pairs(count):
    """Independent causes, and an effect of every two of them."""
    network = BayesianNetwork()
    for i in range(count):
        network.add(f"c{i}", [0, 1], [0.7, 0.3])
    chance = expit(np.add.outer([0, 1], [0, 2]))
    for i, j in itertools.combinations(range(count), 2):
        network.add(f"e{i},{j}", [0, 1], np.stack([1 - chance, chance], -1), [f"c{i}", f"c{j}"])
    return network, chance


@pytest.mark.parametrize("count", [45, 70])
def test_a_wide_network_answers_what_it_can_and_refuses_the_rest(count):
    network, chance = all_pairs(count)
    expected = np.array([0.7, 0.3]) @ chance @ np.array([0.7, 0.3])
    assert network.query()["e3,17"]["1"] == pytest.approx(expected)
    evidence = {name: 1 for name in network if name.startswith("e")}
    with pytest.raises(NetworkError, match=r"e\+\d+ numbers, or .* GB.*likelihood_weighting"):
        network.query("c0", evidence)
    with pytest.raises(NetworkError, match="The answer has"):
        network.joint(None)


def test_a_network_that_grows_or_is_copied_answers_afresh():
    network = sensors(1)
    network.query()
    twins = [copy.copy(network), copy.deepcopy(network), pickle.loads(pickle.dumps(network))]
    network.add("late", ["a", "b"], {"high": [1, 0], "low": [0.5, 0.5]}, "s0")
    assert network.query("late")["late"]["a"] == pytest.approx(0.75)
    assert all(twin == sensors(1) and twin.query() == sensors(1).query() for twin in twins)
    with pytest.raises(ValueError, match="read-only"):
        twins[2]["cause"].table[0] = 1
    assert BayesianNetwork().query() == {} and BayesianNetwork().probability({}) == 1


def test_a_dense_network_is_refused_without_planning_each_marginal(monkeypatch):
    rng, network = np.random.default_rng(0), BayesianNetwork()
    for v in range(300):
        network.add(str(v), ["a", "b"], parents=rng.permutation(v)[:8])
    plans, improved = [], engine._improved
    monkeypatch.setattr(engine, "_improved", lambda *job: plans.append(job) or improved(*job))
    with pytest.raises(NetworkError, match="GB"):
        network.query()
    assert len(plans) <= 2
