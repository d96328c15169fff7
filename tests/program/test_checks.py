import collections
import dataclasses
import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import sparse

from inference.program import ModelError, Potential, inspect_model, prepare_arguments, seeded

X = np.array([0.0, 1.0, 2.0, 3.0])
ONE = torch.tensor([0.7], dtype=torch.float64)


def regression(x, y, mask=True):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(x)), poutine.mask(mask=mask):
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", slope * x), 1.0), obs=y)


def unplated(x, y):
    pyro.sample("y", dist.Normal(pyro.sample("slope", dist.Normal(0.0, 1.0)) * x, 1.0), obs=y)


def observing(make):
    def model(x, y):
        pyro.sample("y", make(pyro.sample("a", dist.Normal(0.0, 1.0)), x), obs=y)

    return model


def assert_same_density(first, second):
    torch.testing.assert_close(first.value_and_gradient(ONE), second.value_and_gradient(ONE))


@pytest.mark.parametrize("model", [regression, unplated])
@pytest.mark.parametrize(("x", "y"), [(X, X[:, None]), (X[:, None], X), (X, X[:3])])
def test_shapes_that_would_broadcast_are_refused(model, x, y):
    with pytest.raises(ModelError, match=r"'y' observes a value of shape \(.*shape \(4,"):
        Potential(model, (x, y))


def test_mask_that_would_broadcast_is_refused():
    with pytest.raises(ModelError, match=r"mask of shape \(4, 1\)"):
        Potential(regression, (X, X, X[:, None] > 0))


def test_misspelt_condition_is_refused_outside_and_inside():
    def inside(x, y):
        with poutine.condition(data={"slop": 1.0}):
            regression(x, y)

    for model in (pyro.condition(regression, {"slop": 1.0}), inside):
        with pytest.raises(ModelError, match=r"'slop' in condition.*Did you mean 'slope'"):
            Potential(model, (X, X))
    with poutine.condition(data={"slope": 1.0}), pytest.raises(ModelError, match="Wrap the model"):
        Potential(regression, (X, X))
    assert Potential(pyro.condition(regression, {"slope": 1.0}), (X, X)).size == 0


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_non_finite_data_is_refused_with_site_and_index(bad):
    broken = np.where(X == 2, bad, X)
    with pytest.raises(ModelError, match=rf"'y' observes {bad} at index \[2\]"):
        Potential(regression, (X, broken))
    with pytest.raises(ModelError, match=r"'y'.* at index \[2\].*argument 1"):
        Potential(regression, (broken, X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a, x: dist.Poisson(a.exp()), "support of Poisson"),
        (lambda a, x: dist.Bernoulli(logits=a), "binarise"),
        (lambda a, x: dist.Binomial(x + 1, logits=a), "support of Binomial"),
        (lambda a, x: dist.Categorical(logits=a * x), "support of Categorical"),
    ],
)
def test_data_outside_the_support_is_refused(make, message):
    with pytest.raises(ModelError, match=rf"observes 1.5 at index \[1\].*{message}"):
        Potential(observing(make), (X, np.array([1, 1.5, 0, 0])))


def test_masked_nan_has_no_effect():
    keep = X != 2
    holed, clean = np.where(keep, X, np.nan), Potential(regression, (X[keep], X[keep]))
    assert_same_density(Potential(regression, (X, holed, keep)), clean)
    both = Potential(regression, (holed, holed, keep))
    assert_same_density(both, clean)
    np.testing.assert_allclose(both.site_values(ONE)["mean"], 0.7 * holed)
    own_mask = observing(lambda a, x: dist.Normal(a * x, 1.0).mask(~x.isnan()).to_event(1))
    assert_same_density(Potential(own_mask, (holed, holed)), clean)
    counts = observing(lambda a, x: dist.Poisson(a.exp()).mask(x >= 0))
    assert_same_density(
        Potential(counts, ([1, -1, 3] * np.ones(3),) * 2), Potential(counts, (X[1::2],) * 2)
    )


def test_repaired_model_is_right_under_plain_pyro():
    holed = np.where(X == 2, np.nan, X)
    args, _ = prepare_arguments((holed, holed, X != 2), None, torch.float32)
    model = inspect_model(regression, args).repairs(regression)
    slope = torch.tensor(0.5, requires_grad=True)
    poutine.trace(pyro.condition(model, {"slope": slope})).get_trace(
        *args
    ).log_prob_sum().backward()
    assert slope.grad.item() == pytest.approx(-0.5 + 0.5 * (1 + 9))
    args, _ = prepare_arguments((X, X), None, torch.float32)
    assert inspect_model(regression, args).repairs(regression) is regression


LIKELIHOODS = {
    "integer location": lambda a, x: dist.Normal(x, 1.5 + a * a),
    "integer location, number scale": lambda a, x: dist.Normal(x, 1.5),
    "product": lambda a, x: dist.Bernoulli(logits=x[:, None] @ a[None]),
    "complement": lambda a, x: dist.Poisson((a * (1 - x)).exp()),
    "mean": lambda a, x: dist.Normal(a * x.mean(), x.std()),
    "sum": lambda a, x: dist.Normal(a * (x + x), 1.0),
    "filled": lambda a, x: dist.Normal(a, torch.full_like(x, 1.5) + x.new_tensor(0.5)),
    "cast": lambda a, x: dist.Normal(a.type_as(x), 1.0),
}


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.int64, np.float32])
@pytest.mark.parametrize("case", LIKELIHOODS)
def test_any_dtype_gives_the_result_of_clean_floats(case, dtype):
    x, y, model = np.array([0.0, 1, 1, 0]), np.array([1.0, 1, 0, 0]), observing(LIKELIHOODS[case])
    assert_same_density(
        Potential(model, (x.astype(dtype), y.astype(dtype))), Potential(model, (x, y))
    )


@pytest.mark.parametrize(
    "build", [torch.tensor, torch.as_tensor, lambda values: torch.ones(1).new_tensor(values)]
)
def test_tensor_of_latents_keeps_its_gradient(build):
    repaired = observing(lambda a, x: dist.Normal(build([a, 2 * a, 1, a**2]), 1.0))
    stacked = observing(lambda a, x: dist.Normal(torch.stack([a, 2 * a, a**0, a**2]), 1.0))
    assert_same_density(Potential(repaired, (X, X)), Potential(stacked, (X, X)))


def write_to_integers(a):
    buffer = torch.zeros_like(torch.arange(4))
    buffer[0] = a
    return buffer


def write_to_data(a):
    buffer = torch.zeros(())
    buffer.data.copy_(a)
    return buffer


def set_data(a):
    buffer = torch.zeros(())
    buffer.data = a
    return buffer


ESCAPES = [
    *(float, math.exp, np.exp, write_to_integers, write_to_data, set_data),
    lambda a: (2 * a).item(),
    lambda a: a.tolist(),
    lambda a: a.detach().numpy().item(),
    lambda a: a.data,
    lambda a: torch.Tensor([a, a, a, a]),
    lambda a: a.reshape(1, 1).T.real.sum().item(),
]


@pytest.mark.parametrize("escape", ESCAPES)
def test_float_escapes_are_refused_with_their_line(escape):
    with pytest.raises(ModelError, match=r"test_checks.py, line \d+"):
        Potential(observing(lambda a, x: dist.Normal(escape(a), 1.0)), (X, X))


def test_escape_in_a_branch_not_inspected_is_refused_when_reached():
    model = observing(lambda a, x: dist.Normal(a if a < 5 else math.exp(a), 1.0))
    with pytest.raises(ModelError, match="leaves torch"):
        Potential(model, (X, X)).value_and_gradient(ONE + 5)


PRIVATE = np.random.default_rng(0)


@pytest.mark.parametrize(
    "noise",
    [torch.nn.Dropout(0.5), lambda x: x + np.random.rand(), lambda x: x + PRIVATE.random()],
)
def test_noise_outside_any_site_is_refused(noise):
    with pytest.raises(ModelError, match="noise outside any site"):
        Potential(observing(lambda a, x: dist.Normal(a * noise(x), 1.0)), (X, X))


def test_subsampling_and_repeated_names_are_refused():
    def subsampled():
        with pyro.plate("data", 10, subsample_size=3):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    with pytest.raises(ModelError, match="subsamples 3 of 10"):
        Potential(subsampled)
    with pytest.raises(ModelError, match="two sites named 'slope'"):
        Potential(lambda: [regression(torch.ones(1), None) for _ in range(2)])


def test_missing_category_is_refused():
    groups = pd.Series(["a", None, "b", "a"], dtype="category")
    model = observing(lambda a, g: dist.Normal(torch.stack([a, -a])[g], 1.0))
    with pytest.raises(ModelError, match="missing at row 1"):
        Potential(model, (groups, X))
    with pytest.raises(ModelError, match=r"holds -1 at index \[1\]"):
        Potential(model, (groups.cat.codes, X))
    assert Potential(regression, (groups.cat.codes, X)).size == 1


def test_arguments_of_every_form():
    @dataclasses.dataclass(frozen=True)
    class Table:
        x: object

    pair, matrix = collections.namedtuple("Pair", "x n"), sparse.eye(2)
    frame = pd.DataFrame({"a": [1, 2], "b": [True, False], "c": pd.array([1, None], "Int64")})
    given = (X, {"k": [pair(X[::-1], 3)]}, Table(X.astype(">f4")), matrix, frame)
    args, kwargs = prepare_arguments(given, {"y": pd.Series(X), "s": "text"}, torch.float64)
    assert np.shares_memory(args[0].numpy(), X)
    assert args[1]["k"][0].x.tolist() == [3, 2, 1, 0]
    assert args[2].x.dtype == torch.float64
    assert args[3] is matrix
    np.testing.assert_array_equal(args[4], [[1, 1, 1], [2, 0, np.nan]])
    assert (kwargs["y"].tolist(), kwargs["s"]) == (X.tolist(), "text")
    with pytest.raises(ModelError, match="argument 1 have dtype"):
        prepare_arguments((pd.Series(["a"]),), None, torch.float64)


def test_seeding_repeats_and_restores():
    state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    draws = []
    for seed in (1, 1, 2):
        with seeded(seed):
            draws.append((torch.rand(1).item(), np.random.rand()))
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(state, torch.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()
