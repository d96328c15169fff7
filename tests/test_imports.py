"""What importing the packages may do, checked in a fresh process."""

import subprocess
import sys

PROGRAM = """
import sys, torch, pyro

def settings():
    return (
        torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist(),
        torch.distributions.Distribution._validate_args, pyro.settings.get(),
    )

before = settings()
import inference
inference.fit, inference.predict
assert "pyro_models" not in sys.modules
import pyro_models
assert not {"arviz", "gpytorch", "numba", "llvmlite"} & set(sys.modules)
inference.sample
assert settings() == before
"""


def test_importing_is_light_and_changes_nothing():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
