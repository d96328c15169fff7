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
