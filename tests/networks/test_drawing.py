from xml.etree import ElementTree

import pytest

from pyro_models.bayesian_network import BayesianNetwork, NetworkError


def test_odd_names_stay_text_and_marks_show(tmp_path):
    odd = '$\\x$ <&"--\n'
    net = BayesianNetwork().add(odd, ["$", "b"], [0.25, 0.75]).add("c", ["x", "y"], parents=[odd])
    figure = net.draw(tmp_path / "a.svg", do={"c": "x"})
    ElementTree.parse(tmp_path / "a.svg")
    assert {'$\\x$ <&"--\\n', "0.25", "(do)"} <= {t.get_text() for t in figure.axes[0].texts}
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_large_network_is_refused():
    net = BayesianNetwork()
    for i in range(151):
        net.add(f"v{i}", ["a"])
    with pytest.raises(NetworkError, match="variables="):
        net.draw()


def test_arcs_of_different_variables_share_no_lane():
    net = BayesianNetwork().add("a", ["x"]).add("b", ["x"]).add("c", ["x"])
    net.add("d", ["x"], parents=["a", "b", "c"]).add("e", ["x"], parents=["a", "b", "c", "d"])
    lanes = {}
    for line in net.draw().axes[0].lines:
        lanes.setdefault(tuple(line.get_xydata()[0]), set()).add(line.get_color())
    assert len(lanes) == 4 + 3 and all(len(colours) == 1 for colours in lanes.values())


@pytest.mark.filterwarnings("error")
def test_characters_without_a_glyph_stay_apart(tmp_path):
    figure = BayesianNetwork().add("é", ["雨", "雪"]).draw(tmp_path / "a.png")
    assert {"é", "\\u96e8", "\\u96ea"} <= {t.get_text() for t in figure.axes[0].texts}


def test_long_states_are_shown_whole():
    state = "(-4273089916.333333--1234567.5]"
    texts = BayesianNetwork().add("a", [state]).draw().axes[0].texts
    assert state in "".join(text.get_text() for text in texts)
