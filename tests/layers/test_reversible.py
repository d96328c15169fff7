"""Reversible layers against autograd, closed forms and quadrature."""

import copy
import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import inference
from pyro_models import layers, rv

BUILDERS = {
    "affine": lambda n, hidden, context: layers.Affine(n),
    "actnorm": lambda n, hidden, context: layers.ActNorm(n),
    "permute": lambda n, hidden, context: layers.Permute(torch.randperm(n)),
    "affine coupling": lambda n, hidden, context: layers.AffineCoupling(
        n, hidden, mask=torch.randperm(n) < n // 2, context_features=context
    ),
    "spline coupling": lambda n, hidden, context: layers.SplineCoupling(
        n, hidden, bound=2.0, context_features=context
    ),
    "affine autoregressive": lambda n, hidden, context: layers.AffineAutoregressive(
        n, hidden, order="right-to-left", context_features=context
    ),
    "spline autoregressive": lambda n, hidden, context: layers.SplineAutoregressive(
        n, hidden, order=torch.randperm(n), bins=5, bound=2.0, context_features=context
    ),
    "stack": lambda n, hidden, context: layers.ReversibleSequential(
        layers.Reverse(layers.AffineAutoregressive(n, hidden, context_features=context)),
        layers.Tanh(),
        layers.SplineCoupling(n, hidden),
        layers.Softplus(),
        layers.Reverse(layers.Exp()),
        layers.Sigmoid(),
    ),
}


def shaken(layer, size=0.3):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(size * torch.randn_like(parameter))
    return layer


def autograd_log_det(function, x):
    return torch.autograd.functional.jacobian(function, x).slogdet()[1]


@pytest.mark.parametrize("kind", BUILDERS)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**16),
    features=st.integers(2, 7),
    hidden=st.lists(st.integers(1, 9), max_size=2),
    context_features=st.sampled_from([0, 2]),
    reverse=st.booleans(),
)
def test_round_trips_and_jacobians(kind, seed, features, hidden, context_features, reverse):
    torch.manual_seed(seed)
    layer = shaken(BUILDERS[kind](features, hidden, context_features)).double()
    x = torch.randn(2, 3, features, dtype=torch.float64)
    context = torch.randn(3, 2, dtype=torch.float64) if context_features else None
    if reverse:
        layer, x = layers.Reverse(layer), layer(x, context).detach()
    y, log_det = layer.forward_and_log_det(x, context)
    back, reverse_log_det = layer.reverse_and_log_det(y, context)
    torch.testing.assert_close(back, x, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(reverse_log_det, -log_det, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(layer(x, context), y)
    torch.testing.assert_close(layer.reverse(y, context), back)
    assert layer.log_det_jacobian(x, context).shape == (2, 3)
    one = None if context is None else context[2]
    expected = autograd_log_det(lambda row: layer(row, one), x[1, 2])
    torch.testing.assert_close(log_det[1, 2], expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("kind", BUILDERS)
def test_copies_are_equal_and_independent(kind):
    torch.manual_seed(0)
    layer = shaken(BUILDERS[kind](4, [8], 0))
    y = layer(rv.Normal(torch.zeros(5, 4), 1.0))
    x = torch.randn(5, 4)
    restored = BUILDERS[kind](4, [8], 0)  # with other random orders and masks
    restored.load_state_dict(layer.state_dict())
    expected = layer(x)
    twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), restored]
    shaken(layer)
    for twin in twins:
        torch.testing.assert_close(twin(x), expected)
    assert torch.equal(copy.deepcopy(y), y)


@pytest.mark.parametrize("kind", BUILDERS)
def test_two_dimensional_densities_integrate_to_one(kind):
    torch.manual_seed(1)
    layer = shaken(BUILDERS[kind](2, [8], 0), 0.2).double()
    flow = layer.distribution(dist.Normal(torch.zeros(2, dtype=torch.float64), 1.0))
    draws = flow.sample([20_000])
    edges = [torch.linspace(*column.aminmax(), 500, dtype=torch.float64) for column in draws.T]
    grid = torch.cartesian_prod(*[(edge[1:] + edge[:-1]) / 2 for edge in edges])
    mass = flow.log_prob(grid).exp() * math.prod(edge[1] - edge[0] for edge in edges)
    assert mass.sum().item() == pytest.approx(1, abs=0.01)
    assert ((mass @ grid - draws.mean(0)).abs() < 5 * draws.std(0) / 20_000**0.5).all()


def test_a_normal_through_exp_is_log_normal():
    y = layers.Exp()(rv.Normal(0.3, 0.7, sample_shape=[4]))
    expected = scipy.stats.lognorm(0.7, scale=math.exp(0.3)).logpdf
    for value in (y, torch.tensor([0.1, 2.0, 30.0])):
        assert y.distribution.log_prob(value).tolist() == pytest.approx(expected(value), rel=1e-5)
    x = layers.Exp().reverse(y)
    assert x.distribution.log_prob(1.0).item() == pytest.approx(
        scipy.stats.norm(0.3, 0.7).logpdf(1.0)
    )
    assert type(layers.Exp()(torch.zeros(2))) is torch.Tensor
    with pytest.raises(ValueError, match="support"):
        y.distribution.log_prob(-1.0)


def test_values_that_a_flow_cannot_reach_have_no_density():
    layer = layers.as_layer([layers.Sigmoid(), dist.transforms.AffineTransform(0.0, 2.0)])
    scores = layer.distribution(dist.Normal(0.0, 50.0)).log_prob([-1.0, 1.0, 3.0, math.nan])
    middle = scipy.stats.norm(0, 50).logpdf(0) + math.log(2)
    assert scores.tolist() == pytest.approx([-math.inf, middle, -math.inf, math.nan], nan_ok=True)


def test_reverse_has_its_own_jacobian():
    x = torch.tensor([0.5, 4.0])
    torch.testing.assert_close(layers.Reverse(layers.Exp()).log_det_jacobian(x), -x.log())
    torch.testing.assert_close(layers.Reverse(layers.Reverse(layers.Exp())).log_det_jacobian(x), x)


def test_sample_axes_can_be_the_event():
    torch.manual_seed(0)
    layer = shaken(layers.AffineCoupling(3))
    y = layer(rv.Normal(0.0, 1.0, sample_shape=[5, 3]))
    assert (y.sample_shape, y.distribution.event_shape) == ((5,), (3,))
    x = layer.reverse(y.value)
    expected = dist.Normal(0.0, 1.0).log_prob(x).sum(-1) - layer.log_det_jacobian(x)
    torch.testing.assert_close(y.distribution.log_prob(y), expected)


def test_a_saturated_draw_is_scored_exactly():
    y = layers.Sigmoid()(rv.Normal(0.0, 10.0, value=30.0))
    expected = scipy.stats.norm(0, 10).logpdf(30) + 30
    assert y.distribution.log_prob(y).item() == pytest.approx(expected)


CHANGES = {
    "optimiser": lambda parameter: torch.optim.SGD([parameter], 0.5).step(),
    "data in place": lambda parameter: parameter.data.add_(0.5),
    "data replaced": lambda parameter: setattr(parameter, "data", parameter.data + 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("through", ["distribution", "transform"])
@pytest.mark.parametrize("source", ["ours", "pyro"])
def test_no_density_outlives_a_step(change, through, source):
    torch.manual_seed(0)
    pyros = dist.transforms.affine_autoregressive(2)
    layer = shaken(layers.AffineCoupling(2) if source == "ours" else layers.as_layer(pyros))
    base = dist.Normal(torch.zeros(2), 1.0).to_event(1)
    flow = layer.distribution(base)
    if through == "transform":
        flow = dist.TransformedDistribution(base, [layer.transform()])
    y = flow.rsample()
    before = flow.log_prob(y)
    before.backward()
    CHANGES[change](list(layer.parameters())[-1])
    fresh = copy.deepcopy(layer).distribution(base).log_prob(y.detach().clone())
    assert abs(fresh - before) > 1e-3
    torch.testing.assert_close(flow.log_prob(y), fresh)


def test_remembered_and_recomputed_scores_have_the_same_gradient():
    torch.manual_seed(0)
    layer = shaken(layers.Reverse(layers.SplineAutoregressive(3, [8]))).double()
    flow = layer.distribution(dist.Normal(torch.zeros(3, dtype=torch.float64), 1.0))
    y = flow.rsample([7])
    remembered, recomputed = (
        torch.autograd.grad(flow.log_prob(value).sum(), list(layer.parameters()), retain_graph=True)
        for value in (y, y.clone())
    )
    torch.testing.assert_close(remembered, recomputed)
    with torch.no_grad():
        fixed = flow.rsample()
    assert flow.log_prob(fixed).requires_grad


def test_spline_gradients_are_finite_at_the_edges_and_far_out():
    torch.manual_seed(0)
    layer = shaken(layers.SplineAutoregressive(1), 3.0)
    x = torch.tensor([-1e6, -5.0, -4.9999, 0.0, 4.9999, 5.0, 1e6])[:, None].requires_grad_()
    for move in (layer.forward_and_log_det, layer.reverse_and_log_det):
        y, log_det = move(x)
        assert y[[0, -1], 0].tolist() == [-1e6, 1e6] and (y.diff(dim=0) >= 0).all()
        gradients = torch.autograd.grad(
            y.sum() + log_det.sum(), [x, layer.network.output.bias], retain_graph=True
        )
        assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_actnorm_standardises_only_its_first_batch(direction):
    torch.manual_seed(0)
    layer, images = layers.ActNorm((3, 1, 1)), 5 + 4 * torch.randn(16, 3, 4, 2)
    images[:, 2] = 0.1
    move = getattr(layer, direction)
    spread, mean = torch.std_mean(move(images), (0, 2, 3), correction=0)
    torch.testing.assert_close(mean, torch.zeros(3), atol=1e-5, rtol=0)
    torch.testing.assert_close(spread, torch.tensor([1.0, 1.0, 0.0]))
    assert move(images + 4).mean() > 0.9
    expected = autograd_log_det(lambda row: layer(row.view(3, 4, 2)).flatten(), torch.zeros(24))
    torch.testing.assert_close(layer.log_det_jacobian(images), expected.expand(16))


def test_actnorm_keeps_parameters_that_were_trained_or_only_evaluated():
    layer, x = layers.ActNorm(2).eval(), torch.randn(9, 2) + 3
    assert torch.equal(layer(x), x) and not layer.initialized
    expected = shaken(layer)(x)
    assert torch.equal(layer.train()(x), expected)


@pytest.mark.parametrize("hidden", [[], [3], [32, 17]])
@pytest.mark.parametrize("order", ["left-to-right", "right-to-left", [2, 0, 3, 1]])
def test_made_sees_only_earlier_positions_and_generates_what_it_scores(hidden, order):
    torch.manual_seed(0)
    made = layers.MADE(4, 3, 2, hidden, order=order, activation=nn.Tanh, context_features=1)
    x, context = torch.randn(5, 4, 3), torch.randn(5, 1)
    jacobian = torch.autograd.functional.jacobian(lambda row: made(row, context[0]), x[0])
    seen = (jacobian.abs().sum((1, 3)) > 0)[made.order][:, made.order]
    assert not seen.triu().any()
    assert hidden == [3] or torch.equal(seen, torch.ones(4, 4).tril(-1).bool())
    outputs = {}

    def choose(position, output):
        outputs[position] = output
        return x[:, position]

    assert torch.equal(made.generate(choose, [5], context), x)
    assert list(outputs) == made.order
    torch.testing.assert_close(torch.stack([outputs[i] for i in range(4)], 1), made(x, context))


def test_a_flow_learns_a_density_through_fit():
    torch.manual_seed(0)
    first = 50 + 10 * torch.randn(2000)
    data = torch.stack([first, 0.3 * first + torch.randn(2000)], -1)
    layer = layers.ReversibleSequential(layers.AffineAutoregressive(2, []), layers.ActNorm(2))

    def model(x):
        pyro.module("flow", layer)
        with pyro.plate("data", len(x)):
            pyro.sample("x", layer.distribution(dist.Normal(torch.zeros(2), 1.0)), obs=x)

    inference.fit(model, None, data, steps=600, lr=0.02, progress=False)
    best = dist.MultivariateNormal(data.mean(0), data.T.cov(correction=0)).log_prob(data).mean()
    found = layer.distribution(dist.Normal(torch.zeros(2), 1.0)).log_prob(data).mean()
    assert found.item() == pytest.approx(best.item(), abs=0.01)


@pytest.mark.parametrize(
    ("flow", "mean"),
    [
        (lambda: layers.Exp().distribution(dist.Uniform(0.0, 1.0)), math.e - 1),
        (lambda: layers.Exp().distribution(dist.Normal(0.0, 0.5)), math.exp(0.125)),
        (
            lambda: layers.as_layer(
                [layers.Sigmoid(), dist.transforms.AffineTransform(3.0, -2.0)]
            ).distribution(dist.Normal(0.0, 1.0)),
            2.0,
        ),
    ],
)
def test_nuts_samples_a_flow_on_its_true_support(flow, mean):
    post = inference.sample(lambda: pyro.sample("z", flow()), seed=0, progress=False)
    draws = post.posterior["z"].values
    assert post.posterior.attrs["backend"] == "native"
    assert draws.mean() == pytest.approx(mean, abs=5 * draws.std() / 1000**0.5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.Exp()(rv.Poisson(3.0)), "continuous distribution"),
        (lambda: layers.Exp().reverse(rv.Normal(0.0, 1.0)), "any real value"),
        (lambda: layers.AffineCoupling(2)(rv.Normal(0.0, 1.0)), "mixes the last 1 axes"),
        (lambda: layers.AffineCoupling(2)(torch.zeros(3)), r"\(\.\.\., 2\); got \(3,\)"),
        (lambda: layers.Affine(3)(torch.zeros(4, 1)), "must match"),
        (lambda: layers.AffineCoupling(1), "autoregressive layer"),
        (lambda: layers.AffineCoupling(3, mask=[0, 1, 2]), "3 booleans"),
        (lambda: layers.SplineCoupling(2, context_features=3)(torch.zeros(2)), "needs a context"),
        (lambda: layers.SplineCoupling(2, bins=1), "at least 2 bins"),
        (lambda: layers.Permute([0, 0, 1]), "each position from 0 to 2"),
        (lambda: layers.MADE(3, 2, order="backwards"), "right-to-left"),
        (lambda: layers.MADE(3, 2, order=[1, 0]), "each position from 0 to 2"),
        (lambda: layers.ActNorm(1)(torch.tensor([[0.0], [math.nan]])), "not finite"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
