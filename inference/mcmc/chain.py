"""One chain: the memory that the native sampler works in, and a snapshot of its state."""

import threading

import numpy as np

from inference.compiler.emit.buffers import aligned_zeros
from inference.mcmc import layout
from inference.mcmc.density import Density
from inference.mcmc.kernel import advance
from inference.mcmc.metric import fit_space_size
from inference.mcmc.simd import LANES
from inference.mcmc.state import ChainState, Metric, Run, Settings

_MAX_SUBSPACE = 512
_MAX_HISTORY = 1024
_HISTORY_DOUBLES = 2**22  # a window of draws holds at most about this many numbers


def _carve(sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """Aligned arrays of the given sizes, cut from one allocation."""
    lengths = [-(-size // LANES) * LANES for size in sizes.values()]
    memory, arrays, start = aligned_zeros(sum(lengths)), {}, 0
    for (name, size), length in zip(sizes.items(), lengths, strict=True):
        arrays[name] = memory[start : start + size]
        start += length
    return arrays


class Chain:
    """Continues from `state`, with room for `draws` draws after any warm-up that is left."""

    def __init__(self, density: Density, state: ChainState, settings: Settings, draws: int) -> None:
        size = self._size = density.size
        width = self._width = -(-size // LANES) * LANES
        self._density = density  # owns the machine code
        self._start = state
        self._running = threading.Lock()  # Ctrl-C can strike before a thread is known to its pool
        warming = state.iteration < settings.warmup
        capacity = min(max(_HISTORY_DOUBLES // width, 32), 3 * settings.warmup, _MAX_HISTORY)
        max_subspace = min(size, _MAX_SUBSPACE, max(LANES, _HISTORY_DOUBLES // width))
        rank = max(max_subspace, len(state.metric.weights))
        self._arrays = arrays = _carve(
            {
                "record": layout.CHAIN.itemsize // 8,
                "value": 1,
                "points": 2 * layout.POINT_SLOTS * width,
                "vectors": 4 * width,
                "ones": width,
                "scale": width,
                "momenta": 4 * (settings.max_depth + 1) * width,
                "weights": rank + layout.DIRECTION_BLOCK,
                "basis": (rank + layout.DIRECTION_BLOCK) * width,
                "history": warming * 2 * capacity * width,
                "fit_space": warming * fit_space_size(width, capacity, max_subspace),
            }
        )
        self._records = arrays.pop("record").view(layout.CHAIN)
        arrays["workspace"] = density.new_workspace()
        arrays["draws"] = np.empty((draws, size))
        arrays["statistics"] = np.empty((draws, layout.STATISTIC_COUNT))

        metric = state.metric
        arrays["ones"][:] = 1.0
        arrays["scale"][:size] = metric.scale
        arrays["weights"][: len(metric.weights)] = metric.weights
        arrays["basis"].reshape(-1, width)[: len(metric.basis), :size] = metric.basis
        first_stored = max(state.iteration, settings.warmup)
        self._until = first_stored + draws
        self._record = self._records[0]
        for name, value in {
            **{name: array.ctypes.data for name, array in arrays.items()},
            "density": density.address,
            "fallback": density.fallback_address,
            "gradient_cost": density.cost,
            "size": size,
            "caution": 1.0,
            "width": width,
            "max_depth": settings.max_depth,
            "warmup": settings.warmup,
            "target_accept": settings.target_accept,
            "capacity": capacity,
            "max_subspace": max_subspace,
            "first_stored": first_stored,
            "iteration": state.iteration,
            "warmup_steps": state.warmup_steps,
            "step_size": state.step_size,
            "metric": layout.METRIC_NAMES.index(metric.kind),
            "rank": len(metric.weights),
        }.items():
            self._record[name] = value
        self._move_to(state.position, state.random)

    def run(self) -> None:
        """Iterate until the draws are made or the chain is stopped. Frees the GIL."""
        with self._running:
            advance(self._records, self._until)

    def plan_step(self, position: np.ndarray, random: np.ndarray) -> None:
        """Make the next `run` one transition from here, stored as the first draw. Tuning stays."""
        self._move_to(position, random)
        self._record["stop"] = 0
        self._record["first_stored"], self._until = self.iteration, self.iteration + 1

    def first_statistics(self) -> np.ndarray:
        return self._arrays["statistics"][0]

    def stop(self) -> None:
        """Make `run` return after its current gradient. Any thread may call this."""
        self._record["stop"] = 1

    @property
    def iteration(self) -> int:
        return int(self._record["iteration"])

    def state(self) -> ChainState:
        record, arrays, size = self._record, self._arrays, self._size
        rank = int(record["rank"])
        rows = size if record["metric"] == layout.DENSE else rank
        metric = Metric(
            kind=layout.METRIC_NAMES[record["metric"]],
            scale=arrays["scale"][:size].copy(),
            basis=arrays["basis"].reshape(-1, self._width)[:rows, :size].copy(),
            weights=arrays["weights"][:rank].copy(),
        )
        return ChainState(
            position=self._position().copy(),
            random=np.array([record[name] for name in layout.RANDOM_WORDS], np.uint64),
            metric=metric,
            step_size=float(record["step_size"]),
            iteration=self.iteration,
            warmup_steps=int(record["warmup_steps"]),
        )

    def result(self) -> Run:
        """The finished draws. An unfinished warm-up is dropped: it will repeat exactly."""
        with self._running:
            count = max(0, self.iteration - int(self._record["first_stored"]))
            state = self.state() if self.iteration >= self._record["warmup"] else self._start
        return Run(state, self._arrays["draws"][:count], self._arrays["statistics"][:count])

    def _position(self) -> np.ndarray:
        start = 2 * int(self._record["slot"]) * self._width
        return self._arrays["points"][start : start + self._size]

    def _move_to(self, position: np.ndarray, random: np.ndarray) -> None:
        self._position()[:] = position
        for name, word in zip(layout.RANDOM_WORDS, random, strict=True):
            self._record[name] = word
