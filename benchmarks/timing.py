"""Processor time of rivals that take turns, so that they share any noise."""

import statistics
import time
from collections.abc import Callable, Mapping


def milliseconds(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int = 2,
    seconds: float = 0.0,
    clock: Callable[[], float] = time.process_time,
) -> dict[str, float]:
    """The median time of each, over at least `rounds` and `seconds`, after one untimed call."""
    for job in rivals.values():
        job()
    times: dict[str, list[float]] = {name: [] for name in rivals}
    spent = 0.0
    while rounds > 0 or spent < seconds:
        for name, job in rivals.items():
            start = clock()
            job()
            times[name].append(clock() - start)
            spent += times[name][-1]
        rounds -= 1
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}
