"""Tells a model whether its run only feeds an estimate of the ELBO.

The ELBO is a sum of expectations, one for each row, so a layer may give each row its own draw of
the weights. Importance weights, Markov chains and predictions need the one draw that was traced.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from pyro.infer import Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO

# Exact types: some of their subclasses weight the draws.
_PLAIN_OBJECTIVES = (Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO)
_declared: ContextVar[bool | None] = ContextVar("estimating_elbo", default=None)


@contextmanager
def elbo_scope(active: bool = True) -> Iterator[None]:
    """Declare that runs within it do, or do not, feed a plain ELBO and nothing else."""
    token = _declared.set(active)
    try:
        yield
    finally:
        _declared.reset(token)


def estimating_elbo() -> bool:
    """False unless :func:`elbo_scope` says so, or one of Pyro's plain ELBOs is the caller."""
    if (declared := _declared.get()) is not None:
        return declared
    # Pyro's objectives put no handler of their own on the stack, so only the caller tells.
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_get_trace":
            return type(frame.f_locals.get("self")) in _PLAIN_OBJECTIVES
        frame = frame.f_back
    return False
