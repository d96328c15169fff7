"""Labelled tables and cells keep their meaning, or are refused."""

import io

import numpy as np
import pandas as pd
import pytest

from pyro_models.bayesian_network import BayesianNetwork, NetworkError, Variable

YES_NO = ["yes", "no"]


def single(states):
    return BayesianNetwork().add("a", states, [0.25, 0.75])


def csv(*cells, **options):
    return pd.read_csv(io.StringIO("\n".join(["a", *cells])), **options)


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_a_labelled_row_is_placed_by_its_labels(kind):
    row = kind({"no": 0.9, "yes": 0.1})
    network = BayesianNetwork().add("a", YES_NO, row)
    network.add("b", YES_NO, {"no": row, "yes": [1, 0]}, "a")
    assert network["a"].table.tolist() == [0.1, 0.9]
    assert network["b"].table.tolist() == [[1, 0], [0.1, 0.9]]
    with pytest.raises(NetworkError, match="labelled"):
        network.add("c", ["Yes", "No"], row)
    with pytest.raises(NetworkError, match="has labels"):
        Variable("c", YES_NO, (), row)
    with pytest.raises(NetworkError, match="has labels"):
        network.fit(pd.DataFrame({"a": YES_NO}), prior={"a": row})


def test_a_crosstab_is_placed_by_its_labels():
    data = pd.DataFrame(np.random.default_rng(0).choice(YES_NO, (99, 3)), columns=list("abc"))
    network = BayesianNetwork().add("a", YES_NO).add("b", YES_NO)
    table = pd.crosstab([data.b, data.a], data.c, normalize="index")
    network.add("c", YES_NO, table, ["a", "b"])
    expected = (data.query("a == 'yes' and b == 'no'").c == "yes").mean()
    assert network["c"].table[0, 1, 0] == pytest.approx(expected)
    with pytest.raises(NetworkError, match="as its index"):
        network.add("d", YES_NO, pd.crosstab(data.c, data.a, normalize="index"), "a")


def test_a_set_is_refused_where_order_matters():
    network = single(YES_NO).add("b", YES_NO)
    with pytest.raises(TypeError, match="a set has none"):
        network.add("c", set(YES_NO), [0.1, 0.9])
    with pytest.raises(TypeError, match="a set has none"):
        network.add("c", YES_NO, parents={"a", "b"})
    with pytest.raises(TypeError, match="a set has none"):
        network.joint({"a", "b"})
    with pytest.raises(TypeError, match="list of names"):
        network.add("c", 2)
    assert network.query({"a", "b"}) == network.query()


@pytest.mark.parametrize("states", [["1.1", "1.10"], ["1", "01"]])
def test_a_number_that_could_be_two_states_is_refused(states):
    with pytest.raises(NetworkError, match="dtype=str"):
        single(states).probability(csv(*states))
    assert single(states).probability(csv(*states, dtype=str)).tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    ("states", "dtype"),
    [([0.1, 0.2], "float32"), ([0.1, 0.2], "Float32"), ([2**60, 2**60 + 1], "int64")],
)
def test_numbers_find_their_states(states, dtype):
    cases = pd.DataFrame({"a": states}, dtype=dtype)
    assert single(states).probability(cases).tolist() == [0.25, 0.75]


def test_a_range_is_not_a_number():
    with pytest.raises(NetworkError, match="no state 15"):
        single(["1_5", "6_20"]).probability({"a": 15})


def test_a_state_that_pandas_read_as_missing_is_noticed():
    network = single(["None", "Mild"])
    with pytest.raises(NetworkError, match="keep_default_na"):
        network.fit(csv(*["None", "Mild"] * 60, dtype="category"))
    for few in (csv("None"), csv("None", "Mild")):
        with pytest.raises(NetworkError, match="keep_default_na"):
            network.probability(few)
        assert network.probability(few.astype(object).fillna("")).iloc[0] == 1
    declared = pd.DataFrame({"a": pd.Categorical([None, "Mild"] * 60, ["None", "Mild"])})
    assert network.probability(declared).tolist()[:2] == [1, 0.75]


def test_the_joint_of_nothing_is_certain():
    assert single(YES_NO).joint([], csv("yes", "no")).to_numpy().tolist() == [[1], [1]]


@pytest.mark.parametrize("options", [{"index": True}, {"sep": ";", "index": False}])
def test_a_misread_file_gets_a_remedy(options):
    network = single(YES_NO).add("b", YES_NO)
    with pytest.raises(NetworkError, match="sep= and index_col="):
        network.fit(pd.read_csv(io.StringIO(network.sample(3, seed=0).to_csv(**options))))
