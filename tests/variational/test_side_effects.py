"""A compiled program is never called again, so whatever changes between calls must run on torch."""

import gc
import itertools
import random
import time
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

import inference

Y = 3 + torch.randn(40, generator=torch.Generator().manual_seed(0))
CALLS = 0


def shifted_by(shift):
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(z + shift(), 1.0).expand([40]).to_event(1), obs=Y)

    return model


def fit(model, guide=None, **options):
    return inference.fit(model, guide, **{"steps": 22, "seed": 0, "progress": False, **options})


def count_in_global():
    global CALLS
    CALLS += 1
    return CALLS > 1e6


def count_in_closure():
    calls = 0

    def shift():
        nonlocal calls
        calls += 1
        return calls > 1e6

    return shift


class Counter:
    __slots__ = ("calls",)
    shared = 0

    def __init__(self):
        self.calls = 0

    def in_slot(self):
        self.calls += 1
        return 0

    def in_class(self):
        Counter.shared += 1
        return 0


def count_in_attribute(state=SimpleNamespace(calls=0)):  # noqa: B008
    state.calls += 1
    return 0


def count_in_tensor(calls=torch.zeros(())):  # noqa: B008
    calls.data += 1
    return calls > 1e6


def count_in_module():
    module = pyro.nn.PyroModule[torch.nn.Identity]()
    module.calls = 0

    def shift():
        module.calls += 1
        return 0

    return shift


def rare(draw):
    return lambda: draw() < 1e-3


def second_plate():
    with pyro.plate("data", 40, subsample_size=20) as rows:
        pyro.sample("other", dist.Normal(0.0, 1.0), obs=Y[rows])
    with pyro.plate("more", 40, subsample_size=39) as rows:
        return 1e-9 * Y[rows].sum()


def given_rows(choose):
    def shift():
        with pyro.plate("more", 40, subsample=choose()) as rows:
            return 1e-9 * Y[rows].sum()

    return shift


@pytest.mark.parametrize(
    "shift",
    [
        count_in_global,
        count_in_closure(),
        Counter().in_slot,
        Counter().in_class,
        count_in_attribute,
        count_in_tensor,
        count_in_module(),
        lambda calls=itertools.count(): next(calls) > 1e6,  # noqa: B008
        lambda calls=[]: calls.append(0) or 0,
        rare(random.random),
        rare(np.random.rand),
        rare(random.Random(0).random),
        rare(np.random.default_rng(0).random),
        rare(lambda: np.random.default_rng().random()),
        rare(lambda: torch.rand(()).item()),
        lambda: 1e-6 * np.random.normal(),
        lambda: time.time() < 0,
        second_plate,
        given_rows(lambda: torch.randperm(40)[:39]),
        given_rows(lambda: torch.as_tensor(np.random.permutation(40)[:39])),
    ],
)
def test_a_program_that_changes_between_calls_runs_on_torch(shift):
    model = shifted_by(lambda: 1.0 * shift())
    assert fit(model, AutoNormal(model)).backend == "torch"


def test_state_that_is_only_read_is_compiled():
    state = SimpleNamespace(rng=np.random.default_rng(0), table=np.ones(3), gap=float("nan"))
    assert fit(shifted_by(lambda: state.table[0])).backend == "native"


def test_pyros_own_hooks_leave_summed_out_latents_compiled():
    def model():
        mean = pyro.sample("z", dist.Normal(0.0, 1.0)) + pyro.sample("k", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=Y[0])

    assert fit(model).backend == "native"


def pulled_to_three(x):
    pyro.factor("pull", -((x - 3) ** 2))


def clamped_data():
    x = pyro.param("x", torch.zeros(()))
    x.data.clamp_(max=1.0)
    pulled_to_three(x)


def clamped_without_gradient():
    x = pyro.param("x", torch.zeros(()))
    with torch.no_grad():
        x.clamp_(max=1.0)
    pulled_to_three(x)


def hooked_value():
    x = 1 * pyro.param("x", torch.zeros(()))
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * (x.detach() < 1))
    pulled_to_three(x)


def hooked_parameter():
    x = torch.nn.Parameter(torch.zeros(()))
    x.register_hook(lambda gradient: gradient * (x.detach() < 1))
    return lambda: pulled_to_three(pyro.param("x", x))


def aliased():
    x, twin = torch.nn.Parameter(torch.zeros(())), torch.nn.Parameter(torch.zeros(()))
    twin.data = x.data
    return lambda: pulled_to_three(pyro.param("x", x) + 2 * pyro.param("twin", twin))


def seen_through_numpy():
    x = torch.nn.Parameter(torch.zeros(()))
    view = x.detach().numpy()
    return lambda: pulled_to_three(pyro.param("x", x) + 5.0 * bool(view > 1))


def switched_by_a_branch():
    state = {"passed": False}

    def model():
        x = pyro.param("x", torch.zeros(()))
        if x > 1:
            state["passed"] = True
        pulled_to_three(x + 4 * state["passed"])

    return model


def made_in_a_branch():
    x = pyro.param("x", torch.zeros(()))
    pulled_to_three(x)
    if 1 < x < 1.2:
        pyro.factor("push", pyro.param("late", torch.zeros(())))


@pytest.mark.parametrize(
    "make",
    [
        lambda: clamped_data,
        lambda: clamped_without_gradient,
        lambda: hooked_value,
        lambda: made_in_a_branch,
        hooked_parameter,
        aliased,
        seen_through_numpy,
        switched_by_a_branch,
    ],
)
def test_effects_far_from_the_start_are_those_of_torch(make):
    found, expected = (
        fit(make(), lambda: None, steps=80, lr=0.05, callbacks=callbacks)
        for callbacks in ([], [lambda fit: None])
    )
    torch.testing.assert_close(found.params, expected.params, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(found.losses, expected.losses, rtol=1e-3, atol=1e-3)


def test_tied_and_frozen_weights_are_compiled():
    def run(callbacks):
        torch.manual_seed(0)
        net = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(3)))
        net[1].weight = net[0].weight
        net.eval()[2].requires_grad_(False)

        def model():
            pulled_to_three(pyro.module("net", net)(torch.ones(1)).sum())

        return fit(model, lambda: None, lr=0.05, callbacks=callbacks)

    with torch.random.fork_rng():
        found, expected = run([]), run([lambda fit: None])
    assert found.backend == "native"
    torch.testing.assert_close(found.params, expected.params, rtol=1e-4, atol=1e-5)


def test_a_captured_object_may_answer_to_every_name():
    class Settings:
        __slots__ = ()

        def __getattr__(self, name):
            return 2.0

    settings = Settings()

    def model():
        pyro.sample("z", dist.Normal(settings.mean, 1.0))

    assert inference.fit(model, None, steps=30, progress=False).backend == "native"


def test_a_collection_callback_that_reads_the_clock_does_not_stop_compilation():
    def model():
        pyro.sample("x", dist.Normal(0.0, 1.0))

    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.perf_counter())
    gc.set_threshold(20, 10**6, 10**6)
    try:
        assert inference.fit(model, steps=100, progress=False).backend == "native"
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()


def test_a_model_that_can_reach_numpys_masked_constant_compiles():
    missing = np.ma.masked

    def model(y=None):
        pyro.sample("x", dist.Normal(0.0, 1.0), obs=None if y is missing else y)

    assert inference.fit(model, steps=100, progress=False).backend == "native"
