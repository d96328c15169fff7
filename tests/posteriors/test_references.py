"""Ordinary Pyro programs run natively and agree with their reference posteriors."""

import numpy as np
import pytest

import inference
from benchmarks import posteriors
from benchmarks.posteriors import references
from benchmarks.posteriors.pyro_programs import PROGRAMS

pytestmark = pytest.mark.skipif(not posteriors.available(), reason="the posteriors are absent")


@pytest.mark.parametrize("name", PROGRAMS)
def test_native_draws_match_the_reference(name):
    program = PROGRAMS[name]
    result = inference.sample(
        program.model, *program.arguments(), draws=2000, seed=1, progress=False
    )
    assert result.posterior.attrs["backend"] == "native"

    reference = references.load_reference(program.posterior)
    table = references.tabulate(program.to_reference(result.posterior.data_vars), reference)
    # Chains that hardly mix have errors so wide that any answer would pass.
    assert np.min(references.effective_sizes(table)) > 100
    agreement = references.compare(table, reference)
    assert agreement.matches, agreement.worst
