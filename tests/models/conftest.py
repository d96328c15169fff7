import pyro
import pytest


@pytest.fixture(autouse=True)
def fresh_pyro():
    pyro.set_rng_seed(0)
    yield
    pyro.clear_param_store()
