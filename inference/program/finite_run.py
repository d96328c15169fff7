"""Run a model at trial points until its density is finite."""

import math

from inference.program.arguments import non_finite_entries
from inference.program.errors import ModelError, at_index, is_rejection
from inference.program.probe import WIDTHS, Known, Probe
from inference.program.run import Program


def find_finite_run(program: Program, known: Known) -> Probe:
    """The first run with a finite density, or failing that one with a density of zero."""
    fallback: Probe | None = None
    failure: Exception | None = None
    for attempt in range(len(WIDTHS)):
        probe = Probe(program, known, attempt)
        try:
            probe.run()
        except Exception as error:
            if isinstance(error, ZeroDivisionError) and str(error) == "size cannot be zero":
                raise ModelError(
                    "A plate has size zero, which Pyro does not allow. Check that the data is not "
                    "empty, or skip the plate when it is."
                ) from error
            if not is_rejection(error):
                raise
            failure = error
            continue
        if probe.not_finite is None:
            return probe
        name, index, log_prob = probe.not_finite
        culprit = non_finite_entries(program.args, program.kwargs)
        if log_prob == -math.inf and not culprit:
            fallback = probe
        failure = ModelError(
            f"Site {name!r} has a log-probability of {log_prob}{at_index(index)} at every point "
            f"tried. {culprit}Check the parameters of its distribution for missing, infinite or "
            "out-of-range values; rows with missing data can be dropped or masked."
        )
    if fallback is not None:
        return fallback
    if isinstance(failure, ModelError):
        raise failure
    raise ModelError(f"The model failed at each of {len(WIDTHS)} points: {failure}") from failure


def can_fill_nan(program: Program, known: Known, probe: Probe) -> bool:
    """Confirm that NaN covariates reach only masked terms: replacing them changes nothing."""
    filled = Probe(program, known, probe.attempt, fill_nan=True)
    filled.run()
    for name, log_prob in probe.log_probs.items():
        if not math.isclose(log_prob, filled.log_probs.get(name, math.nan), rel_tol=1e-5):
            culprit = non_finite_entries(program.args, program.kwargs)
            raise ModelError(
                f"Data holding NaN is combined with a latent before site {name!r}, which makes "
                f"its gradient NaN. {culprit}Replace the missing entries "
                "first, with torch.nan_to_num, and mask the terms that they reach."
            )
    return True
