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
