"""Sample each model of the gallery briefly and report the share that runs natively."""

import argparse
import time
import warnings

import inference
from inference.mcmc.density import FallbackWarning

from . import EXAMPLES, Example

# A probe finds the backend. Only native code is quick enough for the longer, timed run.
PROBE = {"warmup": 5, "draws": 5, "max_depth": 2}
TIMED = {"warmup": 100, "draws": 100, "max_depth": 6}
ROW = "{:<23}{:<8}{:>10}{:>11}{:>13}{:>8}  {}"


def measure(example: Example) -> tuple[str, str, str, str, str]:
    """Backend, compile seconds, sampling seconds, microseconds a gradient and fallback reason."""

    def run(lengths):
        arguments = example.arguments()
        return inference.sample(
            example.model, *arguments, chains=1, seed=0, progress=False, **lengths
        )

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = run(PROBE)
        compile_time = result.posterior.attrs["compile_time"]
        if result.posterior.attrs["backend"] == "native":
            result = run(TIMED)
    attrs = result.posterior.attrs
    gradients = attrs["warmup_gradients"] + int(result.sample_stats["n_steps"].sum())
    reasons = {str(w.message) for w in caught if issubclass(w.category, FallbackWarning)}
    return (
        attrs["backend"],
        f"{compile_time:.2f}",
        f"{attrs['sampling_time']:.3f}",
        f"{1e6 * attrs['sampling_time'] / gradients:.1f}",
        " ".join(reasons),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gallery", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(EXAMPLES)}")
    names = parser.parse_args().names or list(EXAMPLES)
    if unknown := sorted(set(names) - set(EXAMPLES)):
        parser.error(f"no model named {', '.join(unknown)}; --help lists them")

    print(
        ROW.format("model", "backend", "compile s", "sampling s", "us/gradient", "all s", "reason")
    )
    native = 0
    for name in names:
        start = time.perf_counter()
        try:
            *cells, reason = measure(EXAMPLES[name])
        except Exception as error:  # A refusal or crash is a row, and counts against the share.
            cells, reason = ["error", "-", "-", "-"], f"{type(error).__name__}: {error}"
        native += cells[0] == "native"
        total = f"{time.perf_counter() - start:.1f}"
        print(ROW.format(name, *cells, total, " ".join(reason.split())), flush=True)
    print(f"Native: {native} of {len(names)} ({native / len(names):.0%})")


if __name__ == "__main__":
    main()
