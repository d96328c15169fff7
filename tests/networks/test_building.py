"""Building a network in code, and saying what is known about it."""

import io

import numpy as np
import pandas as pd
import pytest

from pyro_models import BayesianNetwork
from pyro_models.bayesian_network import NetworkError, Variable


def weather():
    network = BayesianNetwork().add("rain", ["None", "some"], [0.8, 0.2])
    network.add("wind", [1, 2.5], [0.5, 0.5])
    rows = {("some", 2.5): [1, 0], ("None", 1): [0.1, 0.9], ("some", 1): [0.7, 0.3]}
    return network.add(
        "wet", ["true", "false"], {**rows, ("None", 2.5): [0.2, 0.8]}, ["rain", "wind"]
    )


def test_rows_are_placed_by_label():
    assert weather()["wet"].table[..., 0].tolist() == [[0.1, 0.2], [0.7, 1]]


@pytest.mark.parametrize("row", [[0.33] * 3, [0.333] * 3, [0.1428571] * 7, np.float32([0.1] * 10)])
def test_rounding_is_accepted_kept_and_divided_out(row):
    network = BayesianNetwork().add("a", range(len(row)), row)
    assert network["a"].table.tolist() == list(map(float, row))
    assert network.query()["a"]["0"] == pytest.approx(1 / len(row), rel=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("b", [0, 1], [0.5, 0.49]), "sums to 0.99, not 1"),
        (("b", [0, 1], [0.5, 0.4]), "sums to 0.9"),
        (("b", [0, 1], [0.123456, 0.877]), "sums to 1.000456"),
        (("b", [0, 1], [[1, 0], [1.5, -0.5]], "rain"), r"row \{'rain': 'some'\} of 'b'.*negative"),
        (("b", [0, 1], [np.nan, 1]), "not finite"),
        (("b", [0, 1, 2], np.full((3, 2), 1 / 3), "rain"), r"needs \(2, 3\)"),
        (("b", [0, 1], {"some": [1, 0]}, "rain"), "no row for.*None"),
        (("b", [0, 1], {"Some": [1, 0]}, "rain"), "not a state"),
        (("b", [0, 1], [[1, 0], [1]], "rain"), "rows of one length"),
        (("b", [0, 1], None, "rian"), "Did you mean 'rain'"),
        (("b", [0, "0"]), "listed twice"),
        (("b", []), "at least one state"),
        (("rain", [0, 1]), "already a variable"),
    ],
)
def test_a_bad_variable_is_refused_and_changes_nothing(arguments, message):
    network = weather()
    with pytest.raises(NetworkError, match=message):
        network.add(*arguments)
    assert network == weather()


def test_a_cycle_is_named():
    variables = [Variable(a, ["0", "1"], [b], np.eye(2)) for a, b in ("ab", "bc", "ca")]
    with pytest.raises(NetworkError, match="cycle: 'a' -> 'c' -> 'b' -> 'a'"):
        BayesianNetwork(variables)


def test_a_table_read_by_pandas_means_what_its_text_did():
    text = "wind,wet\n1,true\n,false\n2.5,\n"
    found = weather().query("rain", pd.read_csv(io.StringIO(text)))["rain"]
    cases = [{"wind": "1", "wet": "true"}, {"wet": "false"}, {"wind": "2.5"}]
    assert found.to_dict("records") == [weather().query("rain", case)["rain"] for case in cases]
    assert weather().query("rain", pd.DataFrame({"wet": []})).shape == (0, 2)
    assert (
        weather().query("rain", pd.DataFrame(index=[4, 5])).to_numpy().tolist() == [[0.8, 0.2]] * 2
    )


def test_a_state_that_pandas_read_as_missing_is_noticed():
    text = "rain,wind\n" + "None,1\nsome,1\n" * 50
    with pytest.raises(NetworkError, match="keep_default_na=False"):
        weather().query("wet", pd.read_csv(io.StringIO(text)))
    table = pd.read_csv(io.StringIO(text + ",1\n"), keep_default_na=False)
    assert weather().query("wet", table)["wet", "true"].tail(3).tolist() == pytest.approx(
        [0.1, 0.7, 0.22]
    )


@pytest.mark.parametrize(
    ("variables", "evidence", "message"),
    [
        ("Rain", None, "no variable 'Rain'. Did you mean 'rain'"),
        ("rain", {"wet": "yes"}, "'wet' has no state 'yes'. Choose from 'true', 'false'"),
        ("rain", {"wet": 0}, "no state 0"),
        ("rain", pd.DataFrame({"wind": [1, 3]}, ["a", "b"]), "Row b: 'wind' has no state 3"),
        ("rain", pd.DataFrame({"id": [1]}), "no variable 'id'"),
        (["rain", "rain"], None, "listed twice"),
    ],
)
def test_unknown_names_are_refused(variables, evidence, message):
    with pytest.raises(NetworkError, match=message):
        weather().query(variables, evidence)
