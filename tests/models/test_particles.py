"""Random variables under Pyro's vectorised ELBO and Predictive."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal

from pyro_models import rv

X = torch.linspace(-1, 1, 15).reshape(5, 3)
Y, EXTRA = torch.linspace(0, 2, 5), torch.tensor([0.5, 1.0, 1.5, 2.0])


def model():
    mu = rv.Normal(0.0, 1.0, name="mu")
    scale = rv.Gamma(torch.tensor([2.0, 3.0, 4.0]), 2.0, name="scale")
    w = rv.Normal(mu, 1.0, sample_shape=[3], name="w")
    rv.Normal(w, scale, sample_shape=[2], name="v")
    rv.Dirichlet(scale + 1, sample_shape=[2], name="p")
    rv.Normal(mu, 2.0, value=EXTRA, name="extra")
    with pyro.plate("data", 5):
        z = rv.Normal(w * X, 1.0, name="z")
        rv.Normal(z.sum(-1), 1.0, value=Y, name="y")


def guide():
    rv.Normal(0.3, 0.5, name="mu")
    rv.Gamma(torch.tensor([4.0, 5.0, 6.0]), 3.0, name="scale")
    rv.Normal(torch.tensor([-1.0, 0.0, 1.0]), 0.5, name="w")
    rv.Normal(torch.zeros(2, 3), 0.5, name="v")
    rv.Dirichlet(torch.full((2, 3), 3.0), name="p")
    with pyro.plate("data", 5):
        rv.Normal(X, 0.5, name="z")


@pytest.mark.parametrize("particles", [2, 3, 4, 5, 7])  # all but the last is also an own size
def test_each_particle_scores_as_a_plain_run_does(particles):
    torch.manual_seed(0)
    objective = Trace_ELBO(particles, vectorize_particles=True)
    ((trace, _),) = objective._get_traces(model, guide, (), {})
    names = ["mu", "scale", "w", "v", "p", "z"]
    for index in range(particles):
        values = {name: trace.nodes[name]["value"][index].squeeze(0) for name in names}
        plain = poutine.trace(poutine.condition(model, values)).get_trace()
        plain.compute_log_prob()
        for name in [*names, "extra", "y"]:
            torch.testing.assert_close(
                trace.nodes[name]["log_prob"][index].sum(), plain.nodes[name]["log_prob"].sum()
            )


def test_parallel_predictive_keeps_each_draw_with_its_parents():
    torch.manual_seed(0)
    draws = Predictive(model, num_samples=4000, parallel=True)()
    assert draws["v"].shape == (4000, 1, 2, 3)
    noise = (draws["v"] - draws["w"][:, :, None]) / draws["scale"][:, :, None]
    for residual in (noise, draws["w"] - draws["mu"][..., None]):
        assert abs(residual.std() - 1) < 4 / (2 * residual.numel()) ** 0.5


@pytest.mark.parametrize("objective", [Trace_ELBO, TraceMeanField_ELBO])
def test_trains_and_predicts_with_an_autoguide(objective):
    automatic = AutoNormal(model)
    svi = pyro.infer.SVI(
        model, automatic, pyro.optim.Adam({"lr": 0.1}), objective(3, vectorize_particles=True)
    )
    torch.manual_seed(0)
    losses = [svi.step() for _ in range(30)]
    assert sum(losses[-5:]) < sum(losses[:5])
    draws = Predictive(model, guide=automatic, num_samples=3, parallel=True, return_sites=["z"])()
    assert draws["z"].shape == (3, 5, 3)


def test_an_axis_that_may_be_particles_is_refused_without_a_plain_run():
    def never_run():
        rv.Normal(torch.zeros(3), 1.0, name="w")

    objective = Trace_ELBO(3, max_plate_nesting=0, vectorize_particles=True)
    with pytest.raises(ValueError, match="Leave out max_plate_nesting"):
        objective.loss(never_run, never_run)


def test_a_mask_keeps_its_axes_out_of_the_event():
    kept = Y > 1
    with poutine.trace() as tracer, poutine.mask(mask=kept):
        rv.Normal(0.0, 1.0, value=Y, name="y")
    expected = dist.Normal(0.0, 1.0).log_prob(Y[kept]).sum()
    torch.testing.assert_close(tracer.trace.log_prob_sum(), expected)
