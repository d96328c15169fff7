import importlib
from pathlib import Path

import pytest
from torch.distributions import Distribution


@pytest.fixture(scope="session")
def zuko():
    """zuko, without its import's switching off of torch's argument checks."""
    saved = {name: vars(Distribution)[name] for name in ("_validate_args", "arg_constraints")}
    import zuko

    for name, value in saved.items():
        setattr(Distribution, name, value)
    return zuko


@pytest.fixture
def example(monkeypatch, tmp_path):
    """Imports a script of examples/ by name. The test runs in an empty folder."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module
