import copy
import math

import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn.functional import one_hot

from pyro_models import layers, rv
from pyro_models.layers.discrete import modular


class Recurrent(nn.Module):
    def __init__(self, size, width, shift=True, backwards=False):
        super().__init__()
        self.gru, self.output = nn.GRU(size, 8, batch_first=True), nn.Linear(8, width)
        self.shift, self.backwards = shift, backwards

    def forward(self, x):
        x = x.flip(1) if self.backwards else x
        x = nn.functional.pad(x, (0, 0, 1, -1)) if self.shift else x
        output = self.output(self.gru(x)[0])
        return output.flip(1) if self.backwards else output


def dense(length, size, width):
    linear = nn.Linear(length * size, length * width)
    return nn.Sequential(nn.Flatten(), linear, nn.Unflatten(1, (length, width)))


def scrambled(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def stack(size, width):
    autoregressive = layers.DiscreteAutoregressiveFlow
    return scrambled(
        layers.ReversibleSequential(
            autoregressive(layers.MADE(3, size, width, [12, 12])),
            autoregressive(layers.MADE(3, size, width, [], order=[1, 2, 0])),
            layers.DiscreteBipartiteFlow(dense(3, size, width), [1, 0, 1]),
            layers.Reverse(autoregressive(layers.MADE(3, size, width, [8], order="right-to-left"))),
            autoregressive(Recurrent(size, width, backwards=True), order="right-to-left"),
        )
    )


def space(length, size):
    return one_hot(torch.cartesian_prod(*[torch.arange(size)] * length), size).float()


@pytest.mark.parametrize("size", [2, 5, 6, 9])
@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("grad", [False, True])
def test_flows_permute_the_space(size, factor, grad):
    flow, x = stack(size, factor * size), space(3, size)
    base = scrambled(layers.TrainableCategorical(3, size))
    with torch.set_grad_enabled(grad):
        y = flow(x)
        assert not torch.equal(y, x) and torch.equal(y.unique(dim=0), x.unique(dim=0))
        assert torch.equal(flow.reverse(y), x)
        assert flow.distribution(base).log_prob(x).exp().sum().item() == pytest.approx(1, abs=1e-5)
        assert torch.equal(flow[0].log_det_jacobian(x), torch.zeros(len(x)))


@pytest.mark.parametrize("size", [3, 4])
def test_samples_follow_the_probabilities(size):
    base = dist.OneHotCategorical(logits=0.5 * torch.randn(3, size))
    distribution = stack(size, 2 * size).distribution(base)
    draws = distribution.sample((20_000,)).argmax(-1) @ torch.tensor([size**2, size, 1])
    expected = distribution.log_prob(space(3, size)).detach().double().softmax(0) * len(draws)
    assert stats.chisquare(draws.bincount(minlength=size**3), expected).pvalue > 1e-3


@pytest.mark.parametrize("size", [5, 12])
@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_gathers_match_the_dense_multilinear_map(size, direction):
    scales = [scale for scale in range(size) if math.gcd(scale, size) == 1]
    table = torch.zeros(size, len(scales), size, size, dtype=torch.float64)
    for location in range(size):
        for index, scale in enumerate(scales):
            for x in range(size):
                table[location, index, x, (location + scale * x) % size] = 1
    table = table if direction == "forward" else table.transpose(2, 3)
    codes = torch.randint(size, (30, 1))
    values = one_hot(codes[:, 0], size).double().requires_grad_()
    outputs = torch.randn(30, 2 * size, dtype=torch.float64, requires_grad=True)
    bonus = modular.UNIT_SCALE_BONUS * (torch.tensor(scales) == 1)
    choices = [
        one_hot(logits.argmax(-1), logits.shape[-1]) + modular.straight_through(logits, 0.1)
        for logits in (outputs[:, :size], outputs[:, size:][:, scales] + bonus)
    ]
    expected = torch.einsum("nl,ns,nx,lsxy->ny", *choices, values, table)
    actual = getattr(modular.ModularAffine(size, "cpu"), direction)(values, codes, outputs, 0.1)
    assert torch.equal(actual, expected)
    weights = torch.randn_like(actual)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (values, outputs), weights) for y in (actual, expected))
    )


def test_a_large_vocabulary_saves_no_square_tensor():
    size, sizes = 10_000, []
    flow = layers.DiscreteAutoregressiveFlow(layers.MADE(2, size, 2 * size, [2]))
    base = scrambled(layers.TrainableCategorical(2, size))
    x = base.sample((3,))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        z = flow.reverse(x)
        base.log_prob(z)
    assert max(sizes) <= 2 * x.numel() and torch.equal(flow(z), x)


def test_scoring_takes_one_pass():
    network, calls = layers.MADE(6, 4, hidden_dims=[8]), []
    network.register_forward_hook(lambda *_: calls.append(1))
    flow = layers.DiscreteAutoregressiveFlow(network)
    flow.distribution(layers.TrainableCategorical(6, 4)).log_prob(space(6, 4)[:5])
    assert len(calls) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda logits: dist.OneHotCategorical(logits=logits),
        lambda logits: dist.OneHotCategorical(logits.softmax(-1)).to_event(1).expand([27]),
        lambda logits: torch.distributions.OneHotCategoricalStraightThrough(logits=logits),
        lambda logits: rv.OneHotCategorical(logits=logits),
    ],
)
def test_stock_bases_pass_the_gradient(make):
    flow, x, logits = stack(3, 6), space(3, 3), torch.randn(3, 3).log_softmax(-1)
    base, weights = make(logits), torch.rand(27)
    pushed = flow(base).distribution if torch.is_tensor(base) else flow.distribution(base)
    actual, expected = pushed.log_prob(x), (flow.reverse(x) * logits).sum((-2, -1))
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(y, list(flow.parameters()), weights) for y in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert all(any(g.any() for g in gradients[0][i : i + 6]) for i in range(0, 18, 6))


def test_the_temperature_changes_the_gradient_and_no_value():
    network, x = scrambled(layers.MADE(3, 3, hidden_dims=[8])), space(3, 3)
    cold, warm = (layers.DiscreteAutoregressiveFlow(network, t).reverse(x) for t in (0.1, 1.0))
    assert torch.equal(cold, warm)
    weights, parameter = torch.randn(x.shape), next(network.parameters())
    steep, flat = (torch.autograd.grad(y, parameter, weights)[0].norm() for y in (cold, warm))
    assert steep > 3 * flat > 0


def test_a_stock_base_may_score_by_hand_but_not_train():
    flow, x, base = stack(3, 6), space(3, 3), dist.OneHotCategorical(logits=torch.randn(3, 3))
    with pytest.raises(ValueError, match="learn nothing"):
        base.log_prob(flow.reverse(x))
    with torch.no_grad():
        scores = base.log_prob(flow.reverse(x)).sum(-1)
    torch.testing.assert_close(scores, flow.distribution(base).log_prob(x))


def test_an_output_can_be_saved_and_loaded(tmp_path):
    y = stack(3, 3).reverse(space(3, 3))
    torch.save(y, tmp_path / "y.pt")
    assert torch.equal(torch.load(tmp_path / "y.pt", weights_only=True), y)


def test_a_variable_goes_through_flows_one_by_one():
    flow, base = stack(3, 3), rv.OneHotCategorical(logits=torch.randn(3, 3), sample_shape=[4])
    y = flow[1](flow[0](base))
    torch.testing.assert_close(y.distribution.log_prob(y), base.distribution.log_prob(base).sum(-1))


def test_impossible_classes_score_minus_infinity_with_finite_slopes():
    base = layers.DifferentiableOneHotCategorical(logits=torch.tensor([0.0, -math.inf]))
    value = torch.eye(2, requires_grad=True)
    assert base.log_prob(value).tolist() == [0, -math.inf]
    assert torch.autograd.grad(base.log_prob(value)[0], value)[0].isfinite().all()


@pytest.mark.parametrize(
    "base",
    [
        dist.Categorical(torch.ones(3, 3, 3)),
        dist.Normal(torch.zeros(3, 3), 1.0),
        dist.OneHotCategorical(torch.ones(3, 3)).mask(True),
    ],
)
def test_other_bases_are_refused(base):
    with pytest.raises(ValueError, match="TrainableCategorical"):
        stack(3, 3).distribution(base)


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([0, 1, 2]),
        torch.tensor([[0, 1, 2]] * 3),
        torch.zeros(2, 3, 3),
        torch.full((2, 3, 3), 1 / 3),
        torch.full((3, 3), math.nan),
        torch.tensor([[1.0, 1.0, -1.0]] * 3),
        torch.eye(4)[:3],
    ],
)
def test_values_that_are_not_one_hot_are_refused(values):
    flow = stack(3, 3)
    for call in (flow, flow.reverse, flow[2], layers.TrainableCategorical(3, 3).log_prob):
        with pytest.raises((ValueError, RuntimeError), match="one_hot"):
            call(values)


@pytest.mark.parametrize(
    "network", [dense(4, 3, 3), Recurrent(3, 3, shift=False), Recurrent(3, 3, backwards=True)]
)
@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_a_network_that_looks_ahead_is_refused(network, direction):
    with pytest.raises(ValueError, match="not autoregressive"):
        getattr(layers.DiscreteAutoregressiveFlow(network), direction)(space(4, 3))


def test_a_leak_that_training_opens_is_refused():
    network, x = dense(4, 3, 3), space(4, 3)
    nn.init.zeros_(network[1].weight)
    flow = layers.DiscreteAutoregressiveFlow(network)
    flow.reverse(x)
    network[1].weight.data[6, 7] = 1.0
    with pytest.raises(ValueError, match="position 2"):
        flow.reverse(x)


def test_bad_arguments_are_refused():
    made = layers.MADE(3, 4)
    with pytest.raises(ValueError, match="temperature"):
        layers.DiscreteAutoregressiveFlow(made, temperature=0)
    with pytest.raises(ValueError, match="MADE's own"):
        layers.DiscreteAutoregressiveFlow(made, order="right-to-left")
    with pytest.raises(ValueError, match="out_features=4"):
        layers.DiscreteAutoregressiveFlow(layers.MADE(3, 4, 5))
    with pytest.raises(ValueError, match="mask"):
        layers.DiscreteBipartiteFlow(made, [0, 2, 1])
    with pytest.raises(ValueError, match="must return"):
        layers.DiscreteBipartiteFlow(dense(3, 4, 5), [0, 1, 0])(space(3, 4))


def test_copies_dtypes_and_batch_shapes():
    flow, x = stack(4, 8), space(3, 4)
    y = flow(x)
    double = copy.deepcopy(flow).double()
    assert double(x).dtype == torch.float64 and torch.equal(double(x).float(), y)
    assert torch.equal(flow(x.long().view(4, 16, 3, 4)), y.view(4, 16, 3, 4))
    assert torch.equal(flow(x[7]), y[7]) and flow(x[:0]).shape == (0, 3, 4)


def test_each_context_has_its_own_normalised_distribution():
    flow = scrambled(
        layers.DiscreteAutoregressiveFlow(layers.MADE(2, 3, 6, [8], context_features=2))
    )
    context, x = torch.randn(5, 2), space(2, 3)[:, None]
    distribution = flow.distribution(scrambled(layers.TrainableCategorical(2, 3)), context)
    probabilities = distribution.log_prob(x).exp()
    torch.testing.assert_close(probabilities.sum(0), torch.ones(5))
    assert probabilities.std(1).max() > 0.01
    assert torch.equal(flow.reverse(flow(x, context), context), x.expand(9, 5, 2, 3))


def test_dropout_is_no_leak_and_the_check_draws_no_noise():
    flow = layers.DiscreteAutoregressiveFlow(nn.Sequential(Recurrent(3, 3), nn.Dropout(0.5)))
    flow.reverse(space(4, 3))
    assert flow.network.training
    fresh, state = layers.DiscreteAutoregressiveFlow(Recurrent(3, 3)), torch.get_rng_state()
    fresh.reverse(space(4, 3))
    assert torch.equal(state, torch.get_rng_state())


def test_a_kept_distribution_follows_the_weights():
    flow, base, x = stack(3, 3), layers.TrainableCategorical(3, 3), space(3, 3)
    kept = flow.distribution(base)
    kept.log_prob(x)
    scrambled(flow), scrambled(base)
    torch.testing.assert_close(kept.log_prob(x), base.log_prob(flow.reverse(x)))
    assert kept.expand([2]).sample([5]).shape == (5, 2, 3, 3)


@pytest.mark.parametrize("noise", [nn.Dropout(0.5), nn.BatchNorm1d(3)])
def test_flows_in_training_mode_are_bijections(noise):
    flow = layers.ReversibleSequential(
        layers.DiscreteBipartiteFlow(nn.Sequential(dense(3, 4, 4), noise), [1, 0, 1]),
        layers.DiscreteAutoregressiveFlow(nn.Sequential(Recurrent(4, 4), noise)),
        layers.DiscreteAutoregressiveFlow(layers.MADE(3, 4, 4, [16], activation=nn.RReLU)),
    )
    flow, x = scrambled(flow), space(3, 4)
    assert torch.equal(torch.cat([flow.reverse(part) for part in flow(x).split(2)]), x)
    assert all(module.training for module in flow.modules())


def test_a_masked_class_hides_no_leak():
    network = dense(4, 3, 3)
    network[1].bias.data[::3] = -1e9
    with pytest.raises(ValueError, match="not autoregressive"):
        layers.DiscreteAutoregressiveFlow(network).reverse(space(4, 3))


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("logit", [math.nan, -math.inf])
def test_logits_that_are_not_finite_are_refused(direction, logit):
    flow = layers.DiscreteAutoregressiveFlow(layers.MADE(3, 4))
    flow.network.output.bias.data[5] = logit
    with pytest.raises(ValueError, match="NaN or infinite"):
        getattr(flow, direction)(space(3, 4))


def test_a_base_of_another_length_and_a_bare_recurrent_layer_are_refused():
    flow, base = stack(4, 4), dist.OneHotCategorical(torch.ones(1, 4))
    for layer in flow[0], flow[2], flow[3]:
        with pytest.raises(ValueError, match=r"got shape \(1, 4\)"):
            layer.distribution(base)
    with pytest.raises(TypeError, match="not a tuple"):
        layers.DiscreteAutoregressiveFlow(nn.GRU(4, 4, batch_first=True))(space(3, 4))


@pytest.mark.parametrize(("length", "size"), [(1, 1), (1, 4), (3, 1)])
@pytest.mark.parametrize("hidden", [[], [2]])
def test_the_smallest_spaces(length, size, hidden):
    flow = scrambled(layers.DiscreteAutoregressiveFlow(layers.MADE(length, size, 2 * size, hidden)))
    base = scrambled(layers.TrainableCategorical(length, size))
    x = space(length, size).view(-1, length, size)
    assert flow.distribution(base).log_prob(x).exp().sum().item() == pytest.approx(1, abs=1e-5)
    assert torch.equal(flow.reverse(flow(x)), x)
