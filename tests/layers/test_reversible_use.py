"""Reversible layers with other dtypes, contexts, subclasses and inference engines."""

import copy
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import transforms as T
from torch import nn

import inference
from pyro_models import layers, rv

NETWORKS = [
    layers.AffineCoupling,
    layers.SplineCoupling,
    layers.AffineAutoregressive,
    layers.SplineAutoregressive,
]


def normal(*shape):
    return dist.Normal(torch.zeros(shape), 1.0)


def shaken(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer


@pytest.mark.parametrize("kind", NETWORKS)
def test_inputs_of_any_dtype_give_the_same_result(kind):
    layer = shaken(kind(2, [4], context_features=1))
    wide = copy.deepcopy(layer).double()
    x, context = torch.randn(5, 2, dtype=torch.float64), torch.randn(5, 1, dtype=torch.float64)
    for method in ("forward", "reverse", "log_det_jacobian"):
        narrow, exact = getattr(layer, method), getattr(wide, method)
        torch.testing.assert_close(narrow(x, context), exact(x, context))
        assert torch.equal(exact(x.numpy(), context.numpy()), exact(x, context))
        expected = narrow(x.half().float(), context.float())
        torch.testing.assert_close(narrow(x.half(), context.float()), expected, atol=0.01, rtol=0)
    assert wide.distribution(normal(2), context.numpy()).sample().shape == (5, 2)


def test_an_empty_batch_has_no_scores_and_sets_nothing():
    for layer in (layers.AffineCoupling(2), layers.as_layer([layers.Exp(), layers.ActNorm(2)])):
        assert layer.distribution(normal(2)).log_prob(torch.ones(0, 2)).shape == (0,)
    assert not layer[1].initialized


def test_a_context_lines_up_with_the_layers_batch_axes():
    layer, context = shaken(layers.AffineCoupling(2, context_features=1)), torch.randn(3, 3, 1)
    y = torch.randn(3, 3, 2)
    rows = layer.distribution(normal(2), context).log_prob(y)
    grouped = layer.distribution(normal(3, 3, 2).to_event(2), context)
    torch.testing.assert_close(grouped.log_prob(y), rows.sum(-1))
    draws = dist.TransformedDistribution(normal(2).to_event(1), [layer.transform(context)]).sample()
    assert draws[..., 0].unique().numel() == 9
    assert layers.Exp().distribution(normal(5, 2), torch.ones(5, 3)).batch_shape == (5, 2)
    spline = layers.as_layer(T.conditional_spline(4, 2)).distribution(normal(4), torch.ones(5, 2))
    assert spline.log_prob(spline.sample()).shape == (5,)


class OwnExp(layers.Reversible):
    def forward(self, x):
        return x.exp()

    def reverse(self, y):
        return y.log()

    def log_det_jacobian(self, x):
        return x


def test_a_subclass_may_write_the_three_public_methods():
    for layer in (OwnExp(), layers.ReversibleSequential(OwnExp())):
        y = layer(rv.Normal(0.0, 1.0))
        torch.testing.assert_close(y.distribution.log_prob(y), dist.LogNormal(0, 1).log_prob(y))
        assert y.distribution.log_prob(-1.0) == -math.inf
        torch.testing.assert_close(layers.Reverse(layer).log_det_jacobian(y), -y.log())
    with pytest.raises(TypeError, match="must define forward_and_log_det"):

        class Doubled(layers.Exp):
            def forward(self, x):
                return 2 * x.exp()


@pytest.mark.parametrize(
    "build", [T.elu, lambda: T.StackTransform([T.ExpTransform(), T.TanhTransform()], -1)]
)
def test_transforms_that_misdescribe_themselves(build):
    layer, x = layers.as_layer(build()), torch.tensor([-0.5, 0.7])
    log_det = torch.autograd.functional.jacobian(layer, x).slogdet()[1]
    score = layer.distribution(normal(2).to_event(1)).log_prob(layer(x))
    torch.testing.assert_close(score, normal(2).log_prob(x).sum() - log_det)


def test_batch_norm_draws_have_their_own_jacobian_in_training():
    layer, x = layers.as_layer(T.batchnorm(2)), 5 * torch.randn(6, 2)
    slopes = torch.autograd.functional.jacobian(lambda x: layer(x).sum(), x)
    torch.testing.assert_close(layer.log_det_jacobian(x), slopes.log())


def test_pyros_random_permutation_is_saved():
    saved, loaded = (layers.as_layer(T.permute(9)) for _ in range(2))
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded(torch.arange(9)), saved(torch.arange(9)))


def test_a_distribution_inside_a_transform_is_trained_and_watched():
    scale = nn.Parameter(torch.tensor(2.0))
    layer = layers.as_layer(
        T.CumulativeDistributionTransform(dist.Normal(torch.tensor(0.0), scale))
    )
    flow = layer.distribution(normal())
    y = flow.rsample()
    with torch.no_grad():
        scale.mul_(2)
    torch.testing.assert_close(flow.log_prob(y), flow.log_prob(y.clone()))


def test_the_edges_of_a_bounded_layer():
    assert layers.Tanh().distribution(normal()).log_prob([-1.0, 1.0]).isfinite().all()
    for layer in (layers.Tanh(), layers.Sigmoid()):
        assert layer.reverse([-2.0, 2.0]).isnan().all()


def test_an_unreachable_value_leaves_the_gradient_of_the_others():
    layer = layers.as_layer([layers.Affine(2), layers.Exp(), layers.Affine(2)])
    flow, y = layer.distribution(normal(2)), torch.tensor([[0.5, 2.0], [-1.0, 3.0]])
    assert flow.log_prob(y)[1] == -math.inf
    both, alone = (
        torch.autograd.grad(flow.log_prob(rows)[0], list(layer.parameters())) for rows in (y, y[:1])
    )
    torch.testing.assert_close(both, alone)


def test_nuts_compiles_the_logarithm_of_a_variable_whose_bound_moves():
    def model():
        top = pyro.sample("top", dist.Uniform(1.0, 2.0))
        pyro.sample("z", layers.Reverse(layers.Exp()).distribution(dist.Uniform(0.0, top)))

    post = inference.sample(model, seed=0, progress=False).posterior
    assert post.attrs["backend"] == "native"
    assert post["z"].values.mean() == pytest.approx(2 * math.log(2) - 2, abs=5 / 1000**0.5)


def test_actnorm_waits_for_data():
    layer, data = layers.ActNorm(2), 100 + 10 * torch.randn(50, 2)
    flow = layer.distribution(normal(2))
    flow.sample([10]), flow.rsample([10]), flow.log_prob(torch.randn(10, 2).requires_grad_())
    flow.log_prob(data)
    torch.testing.assert_close(layer.loc.data, data.mean(0))


def test_nuts_leaves_a_prior_with_actnorm_as_it_is():
    layer = layers.as_layer([layers.ActNorm(2), layers.AffineAutoregressive(2, [4])])

    def model():
        with pyro.plate("rows", 3):
            pyro.sample("z", layer.distribution(normal(2)))

    post = inference.sample(model, seed=0, progress=False).posterior
    assert post.attrs["backend"] == "native" and not layer[0].loc.any()
    assert post["z"].values.std() == pytest.approx(1, abs=0.05)


def test_fit_trains_a_prior_with_actnorm():
    layer, data = layers.ActNorm(2), 3 + torch.randn(200, 2)

    def model(x):
        pyro.module("flow", layer)
        with pyro.plate("data", len(x)):
            z = pyro.sample("z", layer.distribution(normal(2)))
            pyro.sample("x", dist.Normal(z, 0.5).to_event(1), obs=x)

    inference.fit(model, None, data, steps=1000, seed=0, progress=False)
    torch.testing.assert_close(layer.loc.data, data.mean(0), atol=0.1, rtol=0)


def test_the_automatic_guide_follows_an_image_that_moves():
    def model():
        top = pyro.sample("top", dist.Uniform(1.0, 5.0))
        layer = layers.as_layer([layers.Sigmoid(), T.AffineTransform(0.0, top)])
        pyro.sample("z", layer.distribution(normal()))

    draws = inference.fit(model, steps=600, seed=0, progress=False).sample(draws=2000).posterior
    share = (draws["z"] / draws["top"]).values
    assert share.max() < 1 and share.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.Exp().reverse(rv.Uniform(-1.0, 1.0)), "within that domain"),
        (
            lambda: (
                layers.Exp().distribution(dist.Gamma(torch.ones(3), 1).to_event(1)).log_prob([2])
            ),
            r"events have shape \(3,\)",
        ),
        (
            lambda: layers.as_layer(T.AffineTransform(torch.zeros(3), 1.0))(rv.Normal(0.0, 1.0)),
            "one draw would be repeated",
        ),
        (
            lambda: layers.as_layer([layers.Affine(2), T.ExpTransform().inv]).distribution(
                normal(2)
            ),
            "any real value",
        ),
    ],
)
def test_what_would_have_a_wrong_density_is_refused(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize("registered", [True, False])
def test_a_fit_without_latents_predicts_as_many_draws_as_asked(registered):
    class Density(nn.Module):
        def __init__(self):
            super().__init__()
            self.flow = layers.ActNorm(1)

        def model(self, x):
            if registered:
                pyro.module("density", self)
            with pyro.plate("data", len(x)):
                pyro.sample("x", self.flow.distribution(dist.Normal(torch.zeros(1), 1.0)), obs=x)

    model, x = Density().model, torch.tensor([[8.0], [12.0]])
    post = inference.fit(model, None, x, steps=20, progress=False).sample(draws=400)
    drawn = inference.predict(model, post, x, seed=0).posterior_predictive["x"].values
    assert drawn.shape == (1, 400, 2, 1)
    assert drawn.mean() == pytest.approx(10, abs=4 * 2 / 800**0.5)


def test_a_discrete_flow_refuses_a_sequence_of_another_length():
    flow = layers.DiscreteBipartiteFlow(nn.Linear(2, 2), [1, 0, 1])
    with pytest.raises(ValueError, match=r"events have shape \(3, 2\)"):
        flow.distribution(layers.TrainableCategorical(3, 2)).log_prob(torch.eye(2)[:1])
