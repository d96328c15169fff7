"""Check that a layer may give each row its own draw of the weights.

That leaves an ELBO unbiased only if each term of the log density depends on one such draw. Shapes
cannot tell, so the first runs of a model differentiate a few terms of each later site.
"""

import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributions import Independent

from inference.variational.sites import Recorder

# Several, since an inactive unit can hide a dependence in one run.
CHECKED_RUNS = 3


class _Findings:
    """What is known of one layer, by the place in a model's code that declares its sites."""

    def __init__(self) -> None:
        self.runs: Counter[Hashable] = Counter()
        self.mixed: set[Hashable] = set()


_findings: weakref.WeakKeyDictionary[nn.Module, _Findings] = weakref.WeakKeyDictionary()


class RowCheck:
    """Follows one layer's outputs through one run of the model at ``place``."""

    def __init__(self, layer: nn.Module, place: Hashable) -> None:
        self.findings, self.place = _findings.setdefault(layer, _Findings()), place
        self.outputs: list[tuple[Hashable, GradientEdge]] = []

    @property
    def allowed(self) -> bool:
        """False once a term has depended on several rows, or while that cannot be checked."""
        checkable = torch.is_grad_enabled() or self.findings.runs[self.place] > 0
        return checkable and self.place not in self.findings.mixed

    def follow(self, output: Tensor, noise: Hashable) -> Tensor:
        """Outputs with equal ``noise`` use the same weights at the same index of the first axis."""
        if not torch.is_grad_enabled():
            return output
        if not self.outputs:
            if self.findings.runs[self.place] >= CHECKED_RUNS:
                return output
            self.findings.runs[self.place] += len(output) > 1
            self._watch_later_sites()
        if not output.requires_grad:  # a frozen layer can still bias the layers after it
            output = output.requires_grad_().clone()
        self.outputs.append((noise, get_gradient_edge(output)))
        return output

    def _watch_later_sites(self) -> None:
        # A handler of our own could not be removed when the model returns, so the check rides on
        # the object that records this one run.
        recorder: Any = next(
            (h for h in _PYRO_STACK if isinstance(h, Recorder | TraceMessenger)), None
        )
        if isinstance(recorder, Recorder):
            record = recorder._postprocess_message
            vars(recorder)["_postprocess_message"] = lambda msg: record(self._checked(msg))
        elif recorder is not None:
            add = recorder.trace.add_node
            recorder.trace.add_node = lambda name, /, **site: add(name, **self._checked(site))

    def _checked(self, site: Any) -> Any:
        if site.get("type") == "sample" and self.allowed and self._mixes_rows(site):
            self.findings.mixed.add(self.place)
        return site

    def _mixes_rows(self, site: dict[str, Any]) -> bool:
        distribution = site["fn"]
        while isinstance(distribution, Independent):
            distribution = distribution.base_dist
        terms = distribution.log_prob(site["value"]).flatten()
        if not terms.requires_grad or not len(terms):
            return False
        noises, edges = zip(*self.outputs, strict=True)
        for index in {0, len(terms) // 2, len(terms) - 1}:
            slopes = torch.autograd.grad(terms[index], edges, retain_graph=True, allow_unused=True)
            used = {
                (noise, row)
                for noise, slope in zip(noises, slopes, strict=True)
                if slope is not None
                for row in (slope.abs() > 0).nonzero()[:, 0].unique()[:2].tolist()
            }
            if len(used) > 1:
                return True
        return False
