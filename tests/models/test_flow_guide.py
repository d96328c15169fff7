import copy
import math
import subprocess
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import inference
from inference.variational.checkpoint import Checkpoint
from inference.variational.training import Training
from pyro_models import FlowGuide, layers

EFFECTS = torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERRORS = torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])
QUIET = {"seed": 0, "progress": False}


def banana():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x**2, 0.5))


def eight_schools():
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", 8):
        pyro.sample(
            "y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), ERRORS), obs=EFFECTS
        )


def nested():
    pyro.sample("b", dist.Uniform(0.0, pyro.sample("a", dist.Uniform(1.0, 5.0))))


def hierarchy(y):
    tau = pyro.sample("tau", dist.HalfNormal(2.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, tau)), 1.0), obs=y)


def fitted(model, *args, flow=None, **options):
    return inference.fit(model, FlowGuide(model, flow), *args, **QUIET, **options)


def draws(fit, *args):
    posterior = fit.sample(*args, draws=4000, seed=0).posterior
    return {name: values.values[0] for name, values in posterior.items()}


def elbo(fit):
    return -fit.losses[-1000:].mean()


@pytest.mark.parametrize(("model", "gain"), [(banana, 0.4), (eight_schools, 1.5)])
def test_it_beats_the_mean_field_guide(model, gain):
    flow, plain = fitted(model), inference.fit(model, AutoNormal(model), **QUIET)
    assert flow.backend == "native" and flow.diagnose().settled
    assert elbo(flow) > elbo(plain) + gain
    ours, theirs = (
        np.median([fit.diagnose(draws=4000, seed=seed).khat for seed in range(5)])
        for fit in (flow, plain)
    )
    assert ours < theirs


@pytest.mark.parametrize("sizes", [(1,), (2, 3), (70,), (70, 2, 3)])
def test_the_density_is_that_of_the_change_of_variables(sizes):
    def model():
        for index, size in enumerate(sizes):
            pyro.sample(f"z{index}", dist.LogNormal(torch.zeros(size), 1.0).to_event(1))

    guide = FlowGuide(model).double()
    guide()
    with torch.no_grad():
        for parameter in guide.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)

    def run(noise):
        return poutine.condition(guide, {"_FlowGuide_noise": noise})()

    noise = torch.randn(sum(sizes), dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(lambda e: torch.cat([*run(e).values()]), noise)
    expected = stats.norm.logpdf(noise).sum() - jacobian.slogdet()[1].item()
    assert poutine.trace(run).get_trace(noise).log_prob_sum().item() == pytest.approx(expected)
    assert torch.allclose(guide.flow.reverse(guide.flow(noise)), noise)


def test_one_latent_gets_its_skew():
    fit = fitted(lambda: pyro.sample("z", dist.Exponential(1.0)))
    assert stats.kstest(draws(fit)["z"], "expon").statistic < 0.035  # a log-normal's is 0.07
    assert elbo(fit) > -0.03  # and its bound is -0.081


def test_simplexes_and_cholesky_factors():
    def model():
        pyro.sample("p", dist.Dirichlet(torch.tensor([1.0, 2.0, 5.0])))
        pyro.sample("L", dist.LKJCholesky(3, 2.0))

    fit = fitted(model)
    found = draws(fit)
    assert found["p"].mean(0) == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.015)
    assert found["L"][:, 1, 0].std() == pytest.approx(6**-0.5, abs=0.025)
    assert elbo(fit) == pytest.approx(0, abs=0.06)


def test_bounds_that_depend_on_a_latent():
    found = draws(fitted(nested))
    assert (found["b"] < found["a"]).all()
    assert found["b"].mean() == pytest.approx(1.5, abs=0.08)


def test_bounds_that_no_gradient_reveals():
    def model(high):
        a = pyro.sample("a", dist.Normal(0.5, 1.0))
        pyro.sample("b", dist.Uniform(0.0, torch.where(a > 0, 1.0, high)))

    guide = FlowGuide(model)
    for high in torch.tensor([5.0, 20.0]):
        found = draws(inference.fit(model, guide, high, steps=1500, **QUIET))
        fraction = found["b"] / np.where(found["a"] > 0, 1.0, high)
        assert fraction[found["a"] < 0].mean() == pytest.approx(0.5, abs=0.06)
        assert fraction.max() <= 1


def test_a_scale_in_the_model_does_not_weigh_the_guides_jacobian():
    def density(model):
        guide = FlowGuide(model)
        guide()
        noise = {"_FlowGuide_noise": torch.ones(2)}
        return poutine.trace(poutine.condition(guide, noise)).get_trace().log_prob_sum().item()

    assert density(poutine.scale(nested, 3.0)) == pytest.approx(density(nested))


def test_a_support_that_torch_overstates_is_narrowed():
    def model(*steps):
        pyro.sample("b", dist.TransformedDistribution(dist.Exponential(1.0), list(steps)))

    shift, log = dist.transforms.AffineTransform(1.0, 1.0), dist.transforms.ExpTransform().inv
    for steps, low in (([shift], 1), ([shift, log.inv], np.e), ([log, log.inv, shift], 1)):
        guide = FlowGuide(model)
        guide(*steps)
        guide.loc.data.fill_(-10.0)
        assert guide(*steps)["b"].item() == pytest.approx(low, abs=1e-3)
    assert FlowGuide(model)(log, shift)["b"].isfinite()


def test_angles_stay_within_one_turn():
    def model():
        pyro.sample("angle", dist.VonMises(torch.zeros(2), 0.2).to_event(1))

    fit = fitted(model, steps=2000)
    assert abs(draws(fit)["angle"]).max() < 3.1416
    assert elbo(fit) == pytest.approx(0, abs=0.08)


def test_point_masses_are_left_to_the_model():
    def model():
        twice = pyro.sample("twice", dist.Delta(2 * pyro.sample("a", dist.Normal(0.0, 1.0))))
        pyro.sample("y", dist.Normal(twice, 1.0), obs=torch.tensor(1.0))

    found = draws(fitted(model, steps=1500))["a"]
    assert (found.mean(), found.std()) == pytest.approx((0.4, 5**-0.5), abs=0.06)


def test_bounds_from_a_discrete_latent_are_refused():
    def model():
        pyro.sample("b", dist.Uniform(0.0, 1 + 4 * pyro.sample("k", dist.Bernoulli(0.5))))

    with pytest.raises(inference.ModelError, match="bounds of site 'b' depend on a discrete"):
        fitted(model)


def test_bounds_from_another_guides_latent_are_refused():
    def model():
        a, c = (pyro.sample(name, dist.Uniform(1.0, 5.0)) for name in "ac")
        pyro.sample("b", dist.Uniform(0.0, a + c))

    guide = inference.combine_guides(
        AutoNormal(poutine.block(model, expose=["c"])), FlowGuide(poutine.block(model, hide=["c"]))
    )
    with pytest.raises(inference.ModelError, match="bounds of site 'b'"):
        inference.fit(model, guide, **QUIET)


def test_latents_on_very_different_scales():
    def model():
        pyro.sample(
            "u", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1e7)), 1e4), obs=ERRORS[1] * 1e4
        )
        pyro.sample(
            "v", dist.Normal(pyro.sample("b", dist.Normal(0.0, 1.0)), 1e-3), obs=ERRORS[1] / 20
        )

    found = draws(fitted(model))
    for z in ((found["a"] - 1e5) / 1e4, (found["b"] - 0.5) / 1e-3):
        assert (z.mean(), z.std()) == pytest.approx((0, 1), abs=0.08)


def test_hundreds_of_latents_against_quadrature():
    y = 1.5 * torch.randn(200)
    tau = np.linspace(0.01, 3, 1000)
    weights = stats.norm.logpdf(y.numpy()[:, None], 0, np.hypot(tau, 1)).sum(0) - tau**2 / 8
    weights = np.exp(weights - weights.max())
    mean = np.average(tau, weights=weights)
    sd = np.average((tau - mean) ** 2, weights=weights) ** 0.5
    found = draws(fitted(hierarchy, y))["tau"]
    assert found.mean() == pytest.approx(mean, abs=sd / 4)
    assert found.std() == pytest.approx(sd, rel=0.2)


def test_discrete_latents_are_summed_out():
    def model(y):
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            high = pyro.sample("high", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(shift + 10 * high, 1.0), obs=y)

    y = torch.tensor([1.0, 11.0, 1.0])
    found = draws(fitted(model, y, steps=1500))
    assert (found["shift"].mean(), found["shift"].std()) == pytest.approx((0.75, 0.5), abs=0.08)
    assert found["high"].mean(0) == pytest.approx([0, 1, 0], abs=0.01)

    marked = config_enumerate(model)
    objective = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1)
    assert math.isfinite(SVI(marked, FlowGuide(marked), pyro.optim.Adam({}), objective).step(y))


def test_minibatches():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    y = torch.randn(1000) + 3
    z = (draws(fitted(model, y, batch_size=50))["mean"] - y.mean().item()) * 1000**0.5
    assert (z.mean(), z.std()) == pytest.approx((0, 1), abs=0.15)
    with pytest.raises(inference.ModelError, match="FlowGuide cannot draw site 'z'"):
        fitted(hierarchy, y, batch_size=50)


def test_a_plate_that_subsamples_local_latents_is_refused():
    def model():
        with pyro.plate("rows", 100, subsample_size=10):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    with pytest.raises(inference.ModelError, match="cannot draw site 'z'"):
        fitted(model)
    with pytest.raises(inference.ModelError, match="cannot draw site 'z'"):
        FlowGuide(model)()


def test_python_loops_over_a_plate():
    def model():
        for index in pyro.plate("steps", 3):
            pyro.sample(f"z{index}", dist.Normal(float(index), 1.0))

    found = draws(fitted(model, steps=2000))
    assert [found[f"z{index}"].mean() for index in range(3)] == pytest.approx([0, 1, 2], abs=0.12)


def test_combined_guides():
    y = 1.5 * torch.randn(100)
    guide = inference.combine_guides(
        FlowGuide(poutine.block(hierarchy, hide=["z"])),
        AutoNormal(poutine.block(hierarchy, hide=["tau"])),
    )
    found = draws(inference.fit(hierarchy, guide, y, batch_size=20, steps=3000, **QUIET))
    assert np.corrcoef(found["z"].mean(0), y)[0, 1] > 0.95

    def apart():
        pyro.sample("a", dist.Normal(-3.0, 1.0))
        pyro.sample("b", dist.Normal(3.0, 1.0))

    guide = inference.combine_guides(*(FlowGuide(poutine.block(apart, hide=[n])) for n in "ab"))
    found = draws(inference.fit(apart, guide, steps=2000, **QUIET))
    assert (found["a"].mean(), found["b"].mean()) == pytest.approx((-3, 3), abs=0.12)


@pytest.mark.parametrize("objective", [inference.ELBO, inference.IWAE])
def test_several_particles(objective):
    guide = FlowGuide(banana)
    fit = inference.fit(banana, guide, objective=objective(banana, guide, 4), steps=9000, **QUIET)
    assert -0.2 < elbo(fit) < 0.03  # the evidence is zero; a normal guide's ELBO is -0.57


@pytest.mark.parametrize(
    "flow",
    [
        lambda size: layers.Reverse(layers.SplineAutoregressive(size, [16])),
        lambda size: [layers.ActNorm(size), layers.AffineCoupling(size, [16])],
        lambda size: dist.transforms.affine_autoregressive(size, hidden_dims=[16]),
        lambda size: [dist.transforms.planar(size) for _ in range(2)],
    ],
)
def test_other_flows_train_and_draw(flow):
    given = layers.as_layer(flow(2))
    before = copy.deepcopy(given.state_dict())
    fit = fitted(banana, flow=given, steps=600)
    assert -1 < -fit.losses[-200:].mean() < 0
    assert any(not value.equal(before[name]) for name, value in given.state_dict().items())
    assert draws(fit)["x"].std() > 0.3 and math.isfinite(fit.diagnose().khat)


def test_a_zuko_flow(zuko):
    fit = fitted(banana, flow=lambda size: zuko.flows.MAF(size, transforms=1).transform, steps=4000)
    assert elbo(fit) > -0.4


@pytest.mark.parametrize(
    ("flow", "message"),
    [
        (layers.Exp(), "all real numbers"),
        ([layers.Sigmoid(), layers.Affine(2)], "all real numbers"),
        (layers.AffineCoupling(3), "2 latent numbers"),
    ],
)
def test_unsuitable_flows_are_refused(flow, message):
    guide = FlowGuide(banana, flow)
    for _ in range(2):
        with pytest.raises(inference.ModelError, match=message):
            inference.fit(banana, guide, **QUIET)


def test_stock_svi_keeps_two_guides_apart():
    pyro.clear_param_store()
    means = []
    for loc in (-2.0, 2.0):

        def model(loc=loc):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=torch.tensor(loc))

        guide = FlowGuide(model)
        objective = Trace_ELBO(16, max_plate_nesting=0, vectorize_particles=True)
        svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), objective)
        for _ in range(150):
            svi.step()
        means.append(Predictive(model, guide=guide, num_samples=2000, parallel=True))
    assert [m()["z"].mean().item() for m in means] == pytest.approx([-1, 1], abs=0.2)
    assert not pyro.get_param_store().keys()


@pytest.mark.parametrize("model", [eight_schools, nested])
def test_copies_and_state_dicts(model):
    guide = FlowGuide(model)
    inference.fit(model, guide, steps=100, **QUIET)
    twin, fresh = copy.deepcopy(guide), FlowGuide(model)
    fresh.load_state_dict(guide.state_dict())

    def draw(guide):
        guide()
        torch.manual_seed(1)
        return torch.cat([value.flatten() for value in guide().values()])

    before = draw(guide)
    assert draw(twin).equal(before) and draw(fresh).equal(before)
    inference.fit(model, twin, steps=50, **QUIET)
    assert draw(guide).equal(before) and not draw(twin).equal(before)
    assert draw(twin.double()).dtype == torch.float64
    other = FlowGuide(banana if model is eight_schools else eight_schools)
    other.load_state_dict(guide.state_dict())
    with pytest.raises(inference.ModelError, match="model that was fitted"):
        other()


def test_float64():
    fit = inference.fit(banana, FlowGuide(banana).double(), steps=50, **QUIET)
    assert draws(fit)["x"].dtype == np.float64


@pytest.mark.parametrize("last", [3, 12])  # before and after the flow starts to move
def test_an_interrupted_run_resumes(tmp_path, monkeypatch, last):
    has_settled = Training._has_settled

    def interrupt(self, step):
        if step >= last * 200:
            raise KeyboardInterrupt
        return has_settled(self, step)

    def run(**options):
        torch.manual_seed(0)
        return fitted(banana, **options).losses

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Training, "_has_settled", interrupt)
        patch.setattr(Checkpoint, "is_due", lambda *_: True)
        run(checkpoint=tmp_path / "run")
    assert np.array_equal(run(checkpoint=tmp_path / "run"), run())


PROGRAM = """
import sys, pyro, pyro.distributions as dist, torch, inference
from inference.variational.checkpoint import Checkpoint
from inference.variational.training import Training
from pyro_models import FlowGuide

def model():
    with pyro.plate("groups", 70):
        pyro.sample("z", dist.Gamma(2.0, 1.0))

def total(fit):
    with fit.scope():
        fit.guide()
        torch.manual_seed(0)
        return fit.guide()["z"].sum().item()

if __name__ == "__main__":
    print(total(inference.load(sys.argv[1], model, FlowGuide(model))))
"""


def test_a_fit_loads_in_a_fresh_process(tmp_path):
    names = {"__name__": "program"}
    exec(PROGRAM, names)
    fit = fitted(names["model"], steps=300)
    fit.save(tmp_path / "fit")
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "fit")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == names["total"](fit)
    loaded = inference.load(tmp_path / "fit", names["model"], FlowGuide(names["model"]))
    assert np.array_equal(draws(loaded)["z"], draws(fit)["z"])


def test_a_flow_with_a_random_order_loads_as_it_was_saved(tmp_path):
    def flow(size):
        return layers.Reverse(layers.AffineAutoregressive(size, [16], order=torch.randperm(size)))

    fit = inference.fit(eight_schools, FlowGuide(eight_schools, flow(10)), steps=300, **QUIET)
    fit.save(tmp_path / "fit")
    for given in (flow, flow(10)):
        loaded = inference.load(tmp_path / "fit", eight_schools, FlowGuide(eight_schools, given))
        assert np.array_equal(draws(loaded)["theta"], draws(fit)["theta"])
