"""One run of a model at a trial point, which checks and describes each site."""

import math
from collections.abc import Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.util import broadcast_shape
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from inference.program.arguments import map_arguments, non_finite_entries
from inference.program.checks import (
    check_observed_shape,
    check_observed_values,
    check_weight_shapes,
)
from inference.program.dependence import CONTINUOUS, DISCRETE, LATENT, NEGATIVE_DATA, PARAMETER
from inference.program.errors import ModelError, check_names, first_index
from inference.program.mixtures import allow_partial_support
from inference.program.repair_mode import RepairMode
from inference.program.run import Program, Run, is_owned_by_module
from inference.program.scopes import seeded
from inference.program.sites import (
    Kind,
    Message,
    Site,
    entry_mask,
    is_plate,
    name_axes,
    scorable_value,
    unwrap,
    value_shape,
    weigh,
)
from inference.program.transforms import bijection, unconstrained_shape

# Of the box round zero in unconstrained space, or None for a draw from the prior. The narrow ones
# are for covariates so large that a rate overflows elsewhere.
WIDTHS = (1.0, None, 3.0, None, 5.0, None, 7.0, None, 1e-3, 1e-6)


class Known:
    """What the caller supplied for every attempt."""

    def __init__(
        self, params: Mapping[str, Tensor] | None, values: Mapping[str, Tensor], check_data: bool
    ) -> None:
        self.from_store = params is None
        with torch.no_grad():
            self.params = dict(pyro.get_param_store().items() if params is None else params)
        self.values, self.check_data = values, check_data


class Probe(Run):
    """A run that checks each site, at the point that `attempt` picks from `WIDTHS`."""

    # The point is arbitrary, so a constraint that fails here need not be the model's fault.
    validate = False
    mode: RepairMode

    def __init__(self, program: Program, known: Known, attempt: int, fill_nan: bool = False):
        super().__init__(program)
        self.known, self.attempt = known, attempt
        self.mode = RepairMode(self.dtype, fill_nan or not known.check_data, find_nan=True)
        self.sources = self.mode.dependence.of
        self.sites: dict[str, Site] = {}
        self.log_probs: dict[str, float] = {}
        self.unconstrained_shapes: dict[str, tuple[int, ...]] = {}
        self.free_params: dict[str, None] = {}
        self.not_finite: tuple[str, tuple[int, ...], float] | None = None
        self.repaired_values = self.repaired_in_sites = False
        self.random_plates: set[str] = set()
        self.conditions: dict[Any, list[str]] = {}
        self.device: torch.device | None = None

    def run(self) -> None:
        map_arguments(self._note_argument, self.program.args, self.program.kwargs)
        with seeded(self.attempt), torch.no_grad():
            super().run()
        for handler, names in self.conditions.items():
            check_names(
                handler.data,
                names,
                "condition" if isinstance(handler, ConditionMessenger) else "do",
            )

    def _note_argument(self, value: Any, _label: str) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self.device = self.device or value.device
            if value.dtype == torch.int64 and value.numel() and value.min() < 0:
                self.mode.dependence.mark(value, NEGATIVE_DATA)
        return value

    def _pyro_param(self, msg: Message) -> None:
        name, owned = msg["name"], is_owned_by_module(msg)
        if not owned:
            self.free_params[name] = None
        # A module's own weights outrank whatever an earlier model left under the same name.
        if name in self.known.params and not (owned and self.known.from_store):
            self.program.params.setdefault(name, self.known.params[name].detach())
        if name not in self.program.params and len(msg["args"]) == 1 and not owned:
            raise ModelError(f"Parameter {name!r} has no value. Give pyro.param an initial value.")
        super()._pyro_param(msg)

    def _pyro_sample(self, msg: Message) -> None:
        if is_plate(msg):
            plate = msg["fn"]
            if msg["value"] is None and (plate.subsample_size or plate.size) < plate.size:
                self.random_plates.add(msg["name"])
            return
        name = msg["name"]
        if name in self.sites:
            raise ModelError(
                f"The model has two sites named {name!r}. Give each its own name, such as "
                f"f'{name}_{{i}}' in a loop."
            )
        if not hasattr(msg["fn"], "log_prob") or not hasattr(msg["fn"], "batch_shape"):
            raise ModelError(f"Site {name!r} needs a distribution from pyro.distributions.")
        for handler in _PYRO_STACK:
            if isinstance(handler, ConditionMessenger | DoMessenger) and isinstance(
                handler.data, Mapping
            ):
                self.conditions.setdefault(handler, []).append(name)
        fn, given, used_before, self.mode.used = msg["fn"], msg["value"], self.mode.used, False
        super()._pyro_sample(msg)
        if self.sites[name].kind != "observed":
            self.mode.dependence.report(msg["value"])
        self.repaired_values |= given is not None and given is not msg["value"]
        self.repaired_values |= fn is not msg["fn"]
        self.repaired_in_sites |= self.mode.used
        self.mode.used |= used_before

    def latent(self, msg: Message) -> Tensor:
        fn, shape = msg["fn"], value_shape(msg)
        if not callable(fn):
            raise ModelError(
                f"Site {msg['name']!r} uses torch.distributions, which plates cannot broadcast. "
                "Use the class of the same name in pyro.distributions."
            )
        value = self._choose(msg, shape).detach().clone()
        if value.is_floating_point():
            value = value.to(self.dtype)
        # Marked before it is scored, since a transform may cache what it computes from the value.
        self.mode.dependence.mark(value, DISCRETE if self.is_discrete(msg) else CONTINUOUS)
        try:
            log_prob = fn.log_prob(value)
        except NotImplementedError:  # a flow without an inverse scores only its own draws
            if not fn.has_rsample:
                raise
            value = fn.rsample()
            log_prob = fn.log_prob(value)
            self.mode.dependence.mark(value, CONTINUOUS)
        self._record(msg, "latent", value, log_prob)
        return value

    def _choose(self, msg: Message, shape: torch.Size) -> Tensor:
        fn, name = msg["fn"], msg["name"]
        try:
            transform = None if self.is_discrete(msg) else bijection(fn)
        except NotImplementedError:
            transform = None
        if transform is not None:
            self.unconstrained_shapes[name] = unconstrained_shape(transform, shape)
        given = self.known.values.get(name)
        if given is not None and given.shape == shape:
            return given
        width = WIDTHS[self.attempt]
        if transform is None or width is None:
            try:
                return fn.sample(*msg["args"], **msg["kwargs"])
            except RuntimeError as error:
                if transform is None:
                    culprit = non_finite_entries(self.program.args, self.program.kwargs)
                    raise ModelError(
                        f"Site {name!r} cannot be sampled: {error}. {culprit}Check the "
                        "parameters of its distribution."
                    ) from error
        parameters = (item for item in vars(unwrap(fn)).values() if isinstance(item, Tensor))
        device = next((item.device for item in parameters), self.device)
        noise = torch.rand(self.unconstrained_shapes[name], device=device) - 0.5
        return transform(noise * (width or 1))

    def observed(self, msg: Message) -> None:
        fn, value = msg["fn"], msg["value"]
        if isinstance(unwrap(fn), dist.Delta) and self.sources(value) & LATENT:
            # Some reparameterisers report the original site as an observed Delta.
            self._record(msg, "deterministic", value, fn.log_prob(value))
        elif not self.known.check_data:
            self._record(msg, "observed", value, None)
        else:
            check_observed_shape(msg)
            full_shape = broadcast_shape(value.shape, fn.batch_shape + fn.event_shape)
            check_weight_shapes(msg, full_shape[: len(full_shape) - len(fn.event_shape)])
            check_observed_values(msg, self.mode.dependence)
            scorable = scorable_value(msg, self.dtype)
            self.repaired_values |= scorable is not value
            self._record(msg, "observed", value, allow_partial_support(fn).log_prob(scorable))

    def factor(self, msg: Message) -> None:
        log_prob = msg["fn"].log_prob(msg["value"])
        if msg["name"] in self.sites:
            self._score(msg, log_prob)
        else:
            self._record(msg, "factor", log_prob, log_prob)

    def deterministic(self, msg: Message) -> None:
        self._record(msg, "deterministic", msg["value"], None)

    def _score(self, msg: Message, log_prob: Tensor) -> None:
        check_weight_shapes(msg, tuple(log_prob.shape))
        log_prob = weigh(msg, log_prob)
        total = self.log_probs[msg["name"]] = float(log_prob.sum())
        if not math.isfinite(total) and self.known.check_data:
            bad = log_prob.isnan() if log_prob.isnan().any() else ~log_prob.isfinite()
            # NaN is the graver fault, so it takes the place of an earlier minus infinity.
            if self.not_finite is None or (self.not_finite[2] == -math.inf and math.isnan(total)):
                self.not_finite = msg["name"], first_index(bad) if bad.any() else (), total

    def _record(self, msg: Message, kind: Kind, value: Tensor, log_prob: Tensor | None) -> None:
        fn, name, shape = msg["fn"], msg["name"], tuple(value.shape)
        if kind != "observed":
            value = value.clone()  # The model may go on to write to its own.
        plates = tuple(frame for frame in msg["cond_indep_stack"] if frame.vectorized)
        event_dim = 0 if kind == "factor" else len(fn.event_shape)
        if kind == "deterministic" and event_dim == len(shape):
            # pyro.deterministic calls every axis an event axis unless it is told otherwise.
            event_dim = max(0, len(shape) + min((plate.dim for plate in plates), default=0))
        if log_prob is not None:
            self._score(msg, log_prob)
        batch_shape = tuple(fn.batch_shape if log_prob is None else log_prob.shape)
        discrete = kind in ("latent", "observed") and self.is_discrete(msg)
        conditioned = any(name in handler.data for handler in self.conditions)
        influences = self.sources(value) | self.mode.dependence.branched_on
        self.sites[name] = Site(
            name=name,
            kind=kind,
            shape=shape,
            dims=name_axes(name, shape, plates, event_dim),
            plates=tuple(msg["cond_indep_stack"]),
            batch_shape=batch_shape,
            discrete=discrete,
            enumerable=discrete and fn.has_enumerate_support,
            value=value.detach(),
            varies=kind == "latent" or bool(self.sources(value) & LATENT),
            follows_discrete=discrete if kind == "latent" else bool(influences & DISCRETE),
            pinned=kind == "observed" and conditioned and self._is_root(msg),
            kept=None if log_prob is None else self._kept(msg, batch_shape),
        )

    def _is_root(self, msg: Message) -> bool:
        try:
            draw = msg["fn"].sample()
        except NotImplementedError:
            return True
        return not self.sources(msg["fn"].log_prob(draw)) & (LATENT | PARAMETER)

    def _kept(self, msg: Message, batch_shape: tuple[int, ...]) -> Tensor | None:
        mask = entry_mask(msg)
        if mask is True or (isinstance(mask, Tensor) and self.sources(mask) & LATENT):
            return None
        mask, event_shape = torch.as_tensor(mask), tuple(msg["fn"].event_shape)
        for _ in range(min(len(event_shape), mask.dim())):
            mask = mask.any(-1)
        return (
            None
            if mask.all()
            else mask.reshape(mask.shape[-len(batch_shape) :] if batch_shape else ()).expand(
                batch_shape
            )
        )
