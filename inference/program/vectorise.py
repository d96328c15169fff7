"""Apply a function of one draw to many draws."""

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from pyro.distributions.hmm import HiddenMarkovModel
from torch import Tensor
from torch.distributions import Beta, Dirichlet
from torch.overrides import TorchFunctionMode

from inference.program.callers import calling_frame, module_of
from inference.program.errors import ModelError
from inference.program.log_space import SAMPLERS
from inference.program.sites import unwrap

_CHUNK_BYTES = 2**26
_IN_PLACE_SAMPLERS = {"normal_", "uniform_", "exponential_", "cauchy_", "bernoulli_"}


class _BatchedNoise(TorchFunctionMode):
    """Distributions fill a fresh tensor with noise; under vmap it needs the axis of draws."""

    def __init__(self, zero: Tensor) -> None:
        super().__init__()
        self.zero = zero

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _IN_PLACE_SAMPLERS and module_of(
            calling_frame()
        ).startswith(("torch.distributions", "pyro.distributions")):
            args = (args[0] + self.zero.to(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def draw(fn: Any, shape: tuple[int, ...]) -> Tensor:
    """Independent draws from `fn` that fill `shape`, in a way that vmap can batch."""
    base = unwrap(fn)
    if isinstance(base, HiddenMarkovModel) and base.duration is None:
        # It scores series of any length, but must be told how long a one to draw.
        base = copy.copy(base)
        base._event_shape = torch.Size(shape[len(shape) - len(base.event_shape) :])
        base._duration = base._event_shape[0]
    if base.batch_shape + base.event_shape != shape:
        base = base.expand(torch.Size(shape[: len(shape) - len(base.event_shape)]))
    # Their own samplers have no batching rule, and underflow at small concentrations.
    if (sampler := getattr(type(base), "rsample", None)) in (Dirichlet.rsample, Beta.rsample):
        return SAMPLERS[sampler](base)
    return base.sample()


def chunk_size(bytes_per_draw: int, sites: int = 0) -> int:
    """How many draws to work on at a time."""
    # Each chunk costs one Python run, so a model with many sites is given more memory.
    budget = min(_CHUNK_BYTES * (1 + sites // 100), 8 * _CHUNK_BYTES)
    return max(1, budget // max(bytes_per_draw, 2**14))


def draws_with_torch_alone(draw: Callable[[], dict[str, Tensor]]) -> bool:
    """Noise from elsewhere, such as NumPy's, would be shared by a whole chunk of draws."""
    with torch.random.fork_rng(devices=()):
        first = draw()
    second = draw()
    return all(torch.equal(first[name], second[name]) for name in first)


def map_draws(
    function: Callable[..., dict[str, Tensor]],
    arrays: Sequence[np.ndarray | Tensor],
    *,
    bytes_per_draw: int = 0,
    sites: int = 0,
    count: int | None = None,
    random: bool = False,
    vectorise: bool = True,
) -> dict[str, np.ndarray]:
    """Stack `function(*rows)` over the leading axis of `arrays`, a chunk at a time.

    Chunks run under `torch.func.vmap`, which gives what a loop would or raises; then the loop
    takes over. Unless the function is `random`, the two are also compared on one draw.

    Args:
        bytes_per_draw: Working memory of one call, which sets the size of a chunk.
        sites: Number of sample statements in one call.
        count: Number of draws; needed only if `arrays` is empty.
        random: Whether the function draws from torch's generator; use `draw` for that.
        vectorise: False if the function has side effects that each draw must repeat.
    """
    count = len(arrays[0]) if count is None else count
    results: dict[str, np.ndarray] = {}

    def store(rows: int | slice, values: dict[str, Tensor], leading: int) -> None:
        if results and values.keys() != results.keys():
            name = min(values.keys() ^ results.keys())
            raise ModelError(f"Site {name!r} exists in some draws only. Move it out of its branch.")
        for name, value in values.items():
            array = value.detach().cpu().numpy()
            if name not in results:
                results[name] = np.empty((count, *array.shape[leading:]), array.dtype)
            if not np.can_cast(array.dtype, results[name].dtype):
                # One branch may give an integer where another gives a fraction.
                results[name] = results[name].astype(np.result_type(array, results[name]))
            if array.shape[leading:] != results[name].shape[1:]:
                raise ModelError(f"Site {name!r} changes shape between draws. Pad it to one shape.")
            results[name][rows] = array

    def rows_of(rows: int | slice) -> list[Tensor]:
        return [a[rows] if isinstance(a, Tensor) else torch.tensor(a[rows]) for a in arrays]

    def one_draw(zero: Tensor, *row: Tensor) -> dict[str, Tensor]:
        with _BatchedNoise(zero) if random else nullcontext():
            return function(*row)

    batched = torch.func.vmap(one_draw, randomness="different" if random else "error")
    with torch.no_grad():
        step, done = chunk_size(bytes_per_draw, sites), 0
        while vectorise and step > 1 and count - done > 1:
            rows = slice(done, min(done + step, count))
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    values = batched(torch.zeros(rows.stop - done), *rows_of(rows))
            except Exception:
                break  # If the model is at fault, the loop raises the error in its plain form.
            if done == 0 and not random and not _agree(values, function(*rows_of(rows.stop - 1))):
                break
            store(rows, values, 1)
            done = rows.stop
        for row in range(done, count):
            store(row, function(*rows_of(row)), 0)
    return results


def _agree(batch: dict[str, Tensor], last: dict[str, Tensor]) -> bool:
    return batch.keys() == last.keys() and all(
        batch[name].shape[1:] == value.shape
        and torch.allclose(batch[name][-1], value, rtol=1e-4, atol=1e-6, equal_nan=True)
        for name, value in last.items()
    )
