"""``tape`` and ``condition``: Pyro's trace and condition handlers, with checks."""

from typing import Any

from pyro.poutine import Trace
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.util import site_is_subsample
from torch.distributions import Independent

from inference.options import suggestion
from pyro_models.rv.axes import check_value_shape
from pyro_models.rv.random_variable import RandomVariable
from pyro_models.rv.sites import WRAPPED_AXES, as_value


class Tape(dict[str, RandomVariable]):
    """Random variables by site name, in the order drawn.

    Attributes:
        trace: The Pyro trace underneath, which also holds each site's scale and mask.
    """

    trace: Trace


class tape(TraceMessenger):
    """Record every named random variable and ``pyro.sample`` site as a :class:`RandomVariable`.

    A recorded ``.distribution`` covers the whole site, with ``sample_shape`` and plates applied.

    >>> with tape() as sites:
    ...     model()
    >>> sites["w"].distribution.log_prob(sites["w"])
    """

    def __enter__(self) -> Tape:  # type: ignore[override]
        super().__enter__()
        self._sites = Tape()
        self._sites.trace = self.trace
        return self._sites

    def _pyro_post_sample(self, msg: Any) -> None:
        name, distribution = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            return  # a plate may be entered any number of times
        if name in self._sites:
            raise ValueError(
                f"Site {name!r} appears twice on one tape. Give each random variable its own "
                "name, and each run of a model its own tape."
            )
        super()._pyro_post_sample(msg)
        if msg["infer"].get(WRAPPED_AXES) and isinstance(distribution, Independent):
            distribution = distribution.base_dist.to_event(
                distribution.reinterpreted_batch_ndims - msg["infer"][WRAPPED_AXES]
            )
        self._sites[name] = RandomVariable.wrap(msg["value"], distribution, name)


class condition(ConditionMessenger):
    """Fix named sites to the given values, as a ``with`` block or around a model.

    A name that no site in the block has is refused on leaving it. As in Pyro, the outermost
    ``condition`` wins.

    >>> with condition(w=torch.ones(3)):
    ...     model()
    >>> observed_model = condition(x=data)(model)
    """

    data: dict[str, Any]

    def __init__(self, /, **values: Any) -> None:
        super().__init__(values)
        self._seen: set[str] = set()

    def __enter__(self) -> "condition":
        self._seen = set()
        return super().__enter__()

    def __exit__(self, exc_type: Any, exc_value: Any, traceback: Any) -> None:
        super().__exit__(exc_type, exc_value, traceback)
        missing = [name for name in self.data if name not in self._seen]
        if missing and exc_type is None:
            hint = suggestion(missing[0], sorted(self._seen)) or " No named site was drawn."
            raise ValueError(f"condition was given {missing[0]!r}, which is not a site.{hint}")

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        self._seen.add(name)
        if self.data.get(name) is not None:
            msg["value"], msg["is_observed"] = as_value(self.data[name], msg["fn"]), True
            check_value_shape(name, msg["fn"].shape(), msg["value"])
