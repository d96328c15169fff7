"""NUTS one transition at a time, on any differentiable log density."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to
from torch.distributions.constraints import Constraint, real

from inference.mcmc.density import Density
from inference.mcmc.layout import STATISTICS
from inference.mcmc.state import ChainState, Metric, Settings, initial_state, random_words
from inference.mcmc.threads import drive
from inference.options import check_count
from inference.program import ModelError, check_names, is_rejection

if TYPE_CHECKING:
    from inference.mcmc.chain import Chain


class State(NamedTuple):
    """Where a chain is. Replace `values` to move it, as in a Gibbs sweep.

    Attributes:
        values: Float64 tensors by name, on their natural scale.
        log_prob: The target at `values`.
        random: The state of the chain's random stream.
    """

    values: dict[str, Tensor]
    log_prob: float
    random: np.ndarray


class Info(NamedTuple):
    """What one transition did; the names are those of ArviZ's `sample_stats`.

    Unlike a state's `log_prob`, `lp` includes the log-Jacobian of the constraints.
    """

    lp: float
    energy: float
    energy_error: float
    acceptance_rate: float
    step_size: float
    tree_depth: int
    n_steps: int
    diverging: bool


class _Target:
    """A density of named, constrained values as a function of one unconstrained vector."""

    def __init__(
        self,
        log_prob: Callable[..., Tensor],
        constraints: Mapping[str, Constraint],
        values: Mapping[str, Tensor],
    ) -> None:
        self.log_prob = log_prob
        self.supports = {name: constraints.get(name, real) for name in values}
        self.transforms = {name: biject_to(support) for name, support in self.supports.items()}
        self.shapes = {name: self.transforms[name].inv(x).shape for name, x in values.items()}
        self.device = next(iter(values.values())).device

    def position(self, values: Mapping[str, Tensor]) -> Tensor:
        if values.keys() != self.shapes.keys():
            raise ModelError(f"The state has {list(values)}, but init had {list(self.shapes)}.")
        pieces = []
        for name, shape in self.shapes.items():
            piece = self.transforms[name].inv(values[name])
            if piece.shape != shape:
                raise ModelError(f"The shape of {name!r} has changed since init. Call init again.")
            if not (self.supports[name].check(values[name]).all() and piece.isfinite().all()):
                raise ModelError(
                    f"The value of {name!r} is not inside its constraint, {self.supports[name]}. "
                    "Give values on the natural scale, away from the boundary."
                )
            pieces.append(piece.reshape(-1))
        return torch.cat(pieces)

    def constrain(self, position: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The values and the log-Jacobian."""
        values, jacobian = {}, position.new_zeros(())
        pieces = position.split([shape.numel() for shape in self.shapes.values()])
        for (name, transform), flat in zip(self.transforms.items(), pieces, strict=True):
            piece = flat.reshape(self.shapes[name])
            values[name] = transform(piece)
            jacobian = jacobian + transform.log_abs_det_jacobian(piece, values[name]).sum()
        return values, jacobian

    @torch.enable_grad()
    def value_and_gradient(self, position: Tensor) -> tuple[Tensor, Tensor]:
        position = position.detach().requires_grad_()
        values, jacobian = self.constrain(position)
        try:
            log_prob = torch.as_tensor(self.log_prob(**values))
        except Exception as error:
            if not is_rejection(error):
                raise
            log_prob = position.new_full((), -math.inf)
        if log_prob.numel() != 1:
            raise ModelError(
                f"The target returned shape {tuple(log_prob.shape)}, not a scalar. Sum its terms."
            )
        total = log_prob.sum() + jacobian
        if not total.isfinite():
            return total.detach(), torch.zeros_like(position)
        if not log_prob.requires_grad:
            raise ModelError(
                "The target has no gradient. Compute it from its arguments with torch, without "
                ".item(), .detach() or NumPy."
            )
        return total.detach(), torch.autograd.grad(total, position)[0]


def _as_doubles(values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: torch.as_tensor(x, dtype=torch.float64).detach() for name, x in values.items()}


class NUTS:
    """The transition of `sample`, for a loop of your own.

    Torch evaluates the target afresh at every step, so the target may change between steps.
    The kernel holds the tuning of one chain, and `init` resets it.

    Args:
        target_log_prob_fn: Takes float64 tensors by keyword, on their natural scale, and returns
            a scalar. The kernel adds the Jacobian of the constraints.
        step_size: A fixed step size, used with the identity metric. By default the step size
            and the metric are tuned.
        constraints: The support of each value that is not real.
        warmup: How many first steps tune the kernel; their draws must be dropped. By default 0
            with a `step_size` and 200 without.
        target_accept, max_depth: As for `sample`.

    Example:
        >>> kernel = NUTS(lambda x: -x.sum(), step_size=0.5, constraints={"x": positive})
        >>> state = kernel.init({"x": torch.ones(3)}, seed=0)
        >>> state, info = kernel.step(state)
    """

    def __init__(
        self,
        target_log_prob_fn: Callable[..., Tensor],
        step_size: float | None = None,
        constraints: Mapping[str, Constraint] | None = None,
        *,
        warmup: int | None = None,
        target_accept: float = 0.8,
        max_depth: int = 10,
    ) -> None:
        if step_size is not None and not 0 < step_size < math.inf:
            raise ValueError(f"step_size must be positive and finite, but is {step_size!r}.")
        if warmup is None:
            warmup = 200 if step_size is None else 0
        self.warmup = warmup
        self._settings = Settings(warmup, target_accept, max_depth)
        self._log_prob, self._step_size = target_log_prob_fn, step_size
        self._constraints = dict(constraints or {})
        self._started: tuple[_Target, Density, Chain] | None = None

    def init(self, values: Mapping[str, Any], seed: int | None = None) -> State:
        """The state at `values`. By default the seed is drawn from torch's global generator."""
        from inference.mcmc.chain import Chain

        if not values:
            raise ValueError("values is empty. Give a starting value for each variable.")
        check_names(self._constraints, values, "constraints")
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        seed = check_count("seed", seed, 0)
        values = _as_doubles(values)
        target = _Target(self._log_prob, self._constraints, values)
        position = target.position(values)
        lp, gradient = target.value_and_gradient(position)
        if not (lp.isfinite() and gradient.isfinite().all()):
            raise ModelError(
                f"The target ({lp.item()}) or its gradient is not finite at the starting values. "
                "Start elsewhere, and name each bounded variable in constraints={...}."
            )
        if not torch.isclose(target.value_and_gradient(position)[0], lp, rtol=1e-10, atol=1e-10):
            raise ModelError(
                "The target differs between two calls at the same values, so it draws noise. "
                "Put modules with dropout in eval mode, and pass any noise as a value."
            )
        point, words = position.cpu().numpy(), random_words(seed)
        if self._step_size is None:
            start = initial_state(point, gradient.cpu().numpy(), words)
        else:
            start = ChainState(point, words, Metric.diagonal(np.ones(len(point))), self._step_size)
        density = Density(target.value_and_gradient, len(point), target.device)
        self._started = target, density, Chain(density, start, self._settings, draws=1)
        return State(values, (lp - target.constrain(position)[1]).item(), words)

    def step(self, state: State) -> tuple[State, Info]:
        """Make one transition from `state`. Feed the new state into the next call."""
        if self._started is None:
            raise RuntimeError("Call init before step.")
        target, density, chain = self._started
        chain.plan_step(target.position(_as_doubles(state.values)).cpu().numpy(), state.random)
        drive(density, [chain], threads=1)
        after = chain.state()
        columns = zip(STATISTICS.values(), chain.first_statistics(), strict=True)
        info = Info(*(dtype(value).item() for dtype, value in columns))
        if not math.isfinite(info.lp):
            raise ModelError(f"The target is {info.lp} at this state, so no step can leave it.")
        values, jacobian = target.constrain(torch.tensor(after.position, device=target.device))
        return State(values, info.lp - jacobian.item(), after.random), info
