"""The public networks against a plain contraction of their tables."""

from pathlib import Path

import numpy as np
import opt_einsum
import pytest

from pyro_models import BayesianNetwork

DATA = Path(__file__).parents[3] / "shared" / "data"
PUBLIC = sorted([*DATA.glob("bif/*"), *DATA.glob("xmlbif/*")])
# With little evidence, a greedy path through these is too large.
WIDE = ("barley", "diabetes", "link", "mildew", "munin")


def factors(network, names, known):
    """The tables of ``names``, cut down to the ``known`` states, with the axes that are left."""
    for name in names:
        family, table = (*network[name].parents, name), network[name].table
        place = [network[m].states.index(known[m]) if m in known else slice(None) for m in family]
        table = table / table.sum(-1, keepdims=True)
        yield table[tuple(place)], [member for member in family if member not in known]


def contracted(network, targets, evidence, do):
    """``P(targets, evidence | do)``, in long floats to keep it from underflowing."""
    ancestors, waiting = {}, [*targets, *evidence]
    while waiting:
        if (name := waiting.pop()) not in ancestors and name not in do:
            ancestors[name] = None
            waiting += network[name].parents
    constant, operands = np.longdouble(1), []
    for table, axes in factors(network, ancestors, evidence | do):
        if axes:
            operands += table.astype(np.longdouble), axes
        else:
            constant *= table
    return constant * opt_einsum.contract(*operands, targets, optimize="greedy")


def log_score(network, states, do):
    return sum(np.log(p) for p, _ in factors(network, set(network) - set(do), states))


@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: path.name)
def test_answers_match_a_plain_contraction(path):
    network = BayesianNetwork.read(path)
    forced, *names = np.random.default_rng(0).permutation(network.variables).tolist()
    do, targets, others = {forced: network[forced].states[-1]}, names[:2], names[2:]
    case = network.sample(1, do, seed=0).iloc[0].to_dict()
    half = len(network) // 2
    for count in [half] if path.name.startswith(WIDE) else [2, half]:
        evidence = {name: case[name] for name in others[:count]}
        table = contracted(network, targets, evidence, do)
        joint = (table / table.sum()).astype(float)
        assert list(network.joint(targets, evidence, do).values()) == pytest.approx(joint.ravel())
        assert network.log_probability(evidence, do) == pytest.approx(float(np.log(table.sum())))
        marginal = network.query(None, evidence, do)[targets[0]]
        assert list(marginal.values()) == pytest.approx(joint.sum(1))

        best = network.most_probable(evidence, do)
        assert (evidence | do).items() <= best.items()
        assert log_score(network, best, do) >= log_score(network, case, do) - 1e-9
        # Given the rest of the best explanation, no other states of the targets do better.
        rest = {name: best[name] for name in others}
        table = contracted(network, targets, rest, do)
        assert log_score(network, best, do) == pytest.approx(float(np.log(table.max())))
