"""Compiled fits: right against closed forms, like torch's, and declined when they must be."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoMultivariateNormal, AutoNormal

import inference
from inference.variational.adam import Adam
from inference.variational.checkpoint import Checkpoint

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(400, 2, generator=GENERATOR) @ torch.tensor([[1.0, 0.6], [0.0, 0.8]])
Y = X @ torch.tensor([1.0, -2.0]) + torch.randn(400, generator=GENERATOR)
PRECISION = X.T @ X + torch.eye(2)
MEAN = torch.linalg.solve(PRECISION, X.T @ Y)
SD, MEAN_FIELD_SD = PRECISION.inverse().diag().sqrt(), PRECISION.diag().rsqrt()


def regression(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)


def by_hand(x, y):
    scale = pyro.param("scale", torch.full((2,), 0.1), constraint=constraints.positive)
    normal = dist.Normal(torch.zeros(2), 1.0).to_event(1)
    shift = dist.transforms.AffineTransform(pyro.param("loc", torch.zeros(2)), scale, event_dim=1)
    pyro.sample("w", dist.TransformedDistribution(normal, shift))


def fit(model, guide, *args, **options):
    return inference.fit(model, guide, *args, seed=0, progress=False, **options)


@pytest.mark.parametrize("batch_size", [None, 50])
@pytest.mark.parametrize(
    ("guide", "sd"),
    [
        (lambda: None, SD),
        (lambda: AutoMultivariateNormal(regression), SD),
        (lambda: AutoLowRankMultivariateNormal(regression, rank=1), SD),
        (lambda: AutoNormal(regression), MEAN_FIELD_SD),
        (lambda: by_hand, MEAN_FIELD_SD),
    ],
    ids=["automatic", "full", "low-rank", "mean-field", "by-hand"],
)
def test_closed_form(guide, sd, batch_size):
    result = fit(regression, guide(), X, Y, batch_size=batch_size)
    assert result.backend == "native"
    draws = result.sample(X, Y, draws=4000, seed=0).posterior["w"].values[0]
    # Over seeds, a fit's mean varies by 0.06 sd. Its sd varies by 3%, or 7% for the low-rank guide.
    np.testing.assert_allclose(draws.mean(0), MEAN, atol=0.25 * SD.max())
    np.testing.assert_allclose(
        draws.std(0), sd, rtol=0.21 if "LowRank" in str(type(result.guide)) else 0.09
    )


def test_local_latents_in_batches():
    def model(y):
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    result = fit(model, None, Y, batch_size=50, steps=20_000)
    assert result.backend == "native"
    draws = result.sample(Y, draws=2000, seed=0).posterior["z"].values[0]
    assert np.sqrt(np.mean((draws.mean(0) - Y.numpy() / 2) ** 2)) < 0.05
    assert draws.std(0).mean() == pytest.approx(0.5**0.5, rel=0.02)


@pytest.mark.parametrize("lr", [None, 0.03])
def test_without_noise_both_paths_take_the_same_steps(lr):
    def model(x, y):
        w = pyro.param("w", torch.zeros(2, dtype=torch.float64))
        pyro.sample("y", dist.Normal(x @ w * 0.01, 1.0).to_event(1), obs=y)

    native, plain = (
        fit(model, lambda x, y: None, X, Y, steps=130, lr=lr, callbacks=callbacks)
        for callbacks in ([], [lambda fit: None])
    )
    assert (native.backend, plain.backend) == ("native", "torch")
    np.testing.assert_allclose(native.losses, plain.losses, rtol=1e-6)
    torch.testing.assert_close(native.params["w"], plain.params["w"], rtol=1e-4, atol=0)


def test_the_recorded_form_of_adam_equals_the_fused_one():
    def run(scalar):
        generator = torch.Generator().manual_seed(0)
        loc, factor, other = (torch.zeros(s, dtype=torch.float64) for s in [(3,), (3, 3), (4,)])
        adam = Adam(None, set(), set(), 1)
        adam.whiten(loc, factor)
        adam.add([loc, factor, other])
        for step in range(90):
            noise = {p: torch.randn(p.shape, generator=generator) for p in (loc, factor, other)}
            adam.update({p: p - 5 + e for p, e in noise.items()}, scalar(min(1.0, 1.5 - step / 90)))
        return [loc, factor, other, *adam.state_dict()]

    recorded = run(lambda x: torch.tensor(x, dtype=torch.float64))
    torch.testing.assert_close(recorded, run(float), rtol=1e-4, atol=1e-6)


def test_a_seed_reproduces_the_fit():
    first, second = (fit(regression, None, X, Y, steps=1500, batch_size=64) for _ in range(2))
    np.testing.assert_array_equal(first.losses, second.losses)


def test_a_branch_on_a_draw_is_followed():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.factor("tilt", 3 * z if z > 0 else 3 * z + 0.0)

    # The posterior is N(3, 1), whichever branch a draw takes.
    result = fit(model, None, steps=1000)
    assert result.sample(draws=4000, seed=0).posterior["z"].mean() == pytest.approx(3, abs=0.2)


def test_a_loss_that_turns_nan_names_its_site():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.factor("edge", 20 * z + 0 * (15 - z).sqrt())

    with pytest.raises(inference.ModelError, match="'edge'") as caught:
        fit(model, AutoNormal(model), steps=5000, lr=0.05)
    result = caught.value.fit
    assert result.backend == "native"
    assert len(result.losses) > 100
    assert np.isfinite(result.losses).all()
    assert all(value.isfinite().all() for value in result.params.values())


def numpy_noise(x, y):
    regression(x, y + np.random.normal())


def gamma_guide(x, y):
    pyro.sample(
        "w", dist.Gamma(pyro.param("a", torch.ones(2), constraints.positive), 1.0).to_event(1)
    )


class Normalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(2)

    def forward(self, x, y):
        regression(self.norm(x), y)


@pytest.mark.parametrize(
    ("model", "guide", "options"),
    [
        (numpy_noise, by_hand, {}),
        (regression, gamma_guide, {}),
        (regression, by_hand, {"optimizer": torch.optim.SGD, "lr": 1e-4}),
        (regression, by_hand, {"callbacks": [lambda fit: None]}),
    ],
)
def test_what_cannot_be_compiled_runs_on_torch(model, guide, options):
    assert fit(model, guide, X, Y, steps=30, **options).backend == "torch"


def test_a_module_that_updates_its_buffers_runs_on_torch():
    model = Normalised()
    assert fit(model, by_hand, X, Y, steps=30).backend == "torch"
    assert model.norm.num_batches_tracked == 30


@pytest.mark.parametrize("guide", [AutoNormal, AutoMultivariateNormal])
def test_an_autoguide_starts_a_flat_prior(guide):
    def model(y):
        mean = pyro.sample("mean", dist.ImproperUniform(constraints.real, (), ()))
        pyro.sample("y", dist.Normal(mean, 1.0).expand(y.shape).to_event(1), obs=y)

    draws = fit(model, guide(model), Y).sample(Y, seed=0).posterior["mean"]
    assert draws.mean() == pytest.approx(Y.mean().item(), abs=0.25 / len(Y) ** 0.5)


def saturating(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Bernoulli(1 - torch.exp(-torch.exp(x @ w))), obs=y)


def test_a_fit_that_saturates_at_first_is_compiled_later_and_resumes(tmp_path, monkeypatch):
    data = saturating, None, 10 * X, (Y > 0).float()
    whole = inference.fit(*data, progress=False, seed=0)
    assert whole.backend == "native"
    assert inference.fit(*data, steps=150, progress=False, seed=0).backend == "torch"
    save = Checkpoint.save

    def save_and_stop(self, fit, state):
        if len(fit.losses) in (150, 400):
            save(self, fit, state)
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "is_due", lambda *_: True)
    monkeypatch.setattr(Checkpoint, "save", save_and_stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            inference.fit(*data, progress=False, seed=0, checkpoint=tmp_path / "run")
    again = inference.fit(*data, progress=False, seed=0, checkpoint=tmp_path / "run")
    assert again.backend == "native" and np.array_equal(again.losses, whole.losses)
