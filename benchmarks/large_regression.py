"""Time one gradient of a large logistic regression beside NumPyro's, and measure extra memory.

Each engine runs in a process of its own. Extra memory is the growth of that process's peak
resident size from holding the data to having compiled and evaluated the gradient.
"""

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import processes

Gradient = Callable[[np.ndarray], np.ndarray]

REPEATS = 30
# Sums of half a million float64 terms agree far better than this in any order.
TOLERANCE = 1e-8


def make_data(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows, columns))
    logits = x @ generator.normal(0, columns**-0.5, columns)
    return x, (generator.logistic(size=rows) < logits).astype(float)


def exact_gradient(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (y - 1 / (1 + np.exp(-(x @ weights)))) @ x - weights


def our_gradient(x: np.ndarray, y: np.ndarray) -> Gradient:
    import pyro
    import pyro.distributions as dist
    import torch

    from inference.compiler import compile_density
    from inference.program import Potential

    def model(x: torch.Tensor, y: torch.Tensor) -> None:
        weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)

    potential = Potential(model, (torch.from_numpy(x), torch.from_numpy(y)), {})
    points = torch.from_numpy(np.random.default_rng(1).normal(0, 0.3, (4, x.shape[1])))
    compiled = compile_density(potential.log_density, list(points))

    def gradient(weights: np.ndarray) -> np.ndarray:
        found = compiled.value_and_gradient(weights)
        if found is None:
            raise RuntimeError("The compiled density took a branch that the model does not have")
        return found[1]

    return gradient


def numpyro_gradient(x: np.ndarray, y: np.ndarray) -> Gradient:
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.util import log_density

    numpyro.enable_x64()
    numpyro.enable_validation(False)

    def model(x: jax.Array, y: jax.Array) -> None:
        weights = numpyro.sample("weights", dist.Normal().expand(x.shape[1:]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)

    def density(weights: jax.Array, data: tuple[jax.Array, jax.Array]) -> jax.Array:
        return log_density(model, data, {}, {"weights": weights})[0]

    compiled, data = jax.jit(jax.value_and_grad(density)), jax.device_put((x, y))
    return lambda weights: np.asarray(compiled(weights, data)[1])


ENGINES = {"ours": our_gradient, "numpyro": numpyro_gradient}


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(engine: str, rows: int, columns: int) -> dict[str, float]:
    points = np.random.default_rng(2).normal(0, 0.1, (REPEATS, columns))
    # A small problem first, so that loading libraries counts as neither time nor memory.
    ENGINES[engine](*make_data(1000, columns))(points[0])
    x, y = make_data(rows, columns)
    baseline, start = peak_bytes(), time.perf_counter()
    gradient = ENGINES[engine](x, y)
    first = np.array(gradient(points[0]))
    compile_seconds = time.perf_counter() - start
    seconds = []
    for point in points:
        start = time.perf_counter()
        gradient(point)
        seconds.append(time.perf_counter() - start)
    extra_bytes = peak_bytes() - baseline
    exact = exact_gradient(x, y, points[0])
    return {
        "milliseconds": 1000 * statistics.median(seconds),
        "compile_seconds": compile_seconds,
        "extra_memory": extra_bytes / (x.nbytes + y.nbytes),
        "error": float(abs(first - exact).max() / abs(exact).max()),
    }


def measure_in_new_process(engine: str, options: argparse.Namespace) -> dict[str, float]:
    log, size = options.output / f"{engine}.log", [options.rows, options.columns]
    return processes.measure_apart("benchmarks.large_regression", engine, size, options.peers, log)


def render(results: dict[str, dict[str, float]], options: argparse.Namespace) -> str:
    lines = [
        f"Logistic regression, {options.rows:,} x {options.columns}, float64, on "
        f"{options.cores} core(s); median of {REPEATS} evaluations of value and gradient.",
        "",
        "| Engine | Gradient (ms) | Compilation (s) | Extra memory / data | Relative error |",
        "| --- | ---: | ---: | ---: | ---: |",
        *(
            f"| {engine} | {r['milliseconds']:.3g} | {r['compile_seconds']:.2f} "
            f"| {r['extra_memory']:.2f} | {r['error']:.0e} |"
            for engine, r in results.items()
        ),
    ]
    if results.keys() == ENGINES.keys():
        speed = results["numpyro"]["milliseconds"] / results["ours"]["milliseconds"]
        memory = results["ours"]["extra_memory"]
        lines += [
            "",
            f"- Speed over NumPyro: {speed:.2f} (target ≥ 1: {'met' if speed >= 1 else 'missed'})",
            f"- Extra memory: {memory:.2f} (target ≤ 3: {'met' if memory <= 3 else 'missed'})",
        ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--columns", type=int, default=50)
    parser.add_argument("--cores", type=int, default=1, help="default: 1, as a chain has")
    parser.add_argument("--output", type=Path, default=processes.OUTPUT / "large_regression")
    processes.add_peers_option(parser)
    options = parser.parse_args()

    processes.limit_cores(options.cores)
    results = {engine: measure_in_new_process(engine, options) for engine in options.engines}
    text = render(results, options)
    (options.output / "report.md").write_text(text, encoding="utf-8")
    print(text)
    if wrong := [engine for engine, result in results.items() if not result["error"] < TOLERANCE]:
        sys.exit(f"The gradient differs from the closed form: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
