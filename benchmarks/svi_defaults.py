"""Compare fits that choose their own guide, rate and length with the ten reference posteriors."""

import argparse
import time
from typing import NamedTuple

import numpy as np
import torch

import inference
from benchmarks.posteriors import NAMES
from benchmarks.posteriors.pyro_programs import PROGRAMS
from benchmarks.posteriors.references import load_reference, tabulate, variables
from benchmarks.svi import NEEDS_FLOAT64
from inference.variational import Fit

DRAWS = 4000


class Comparison(NamedTuple):
    """For each parameter: the mean's error in reference sds, and the ratio of the sds."""

    errors: np.ndarray
    ratios: np.ndarray


def default_fit(name: str, seed: int) -> Fit:
    program, default = PROGRAMS[name], torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if name == NEEDS_FLOAT64 else default)
    try:
        return inference.fit(program.model, None, *program.arguments(), seed=seed, progress=False)
    finally:
        torch.set_default_dtype(default)


def compare(name: str, fit: Fit) -> Comparison:
    reference = load_reference(name)
    posterior = fit.sample(draws=DRAWS, seed=0).posterior
    draws = PROGRAMS[name].to_reference({site: posterior[site].values for site in posterior})
    table = tabulate({site: draws[site] for site in variables(reference)}, reference)[0]
    mean, sd = (np.array([entry[key] for entry in reference.values()]) for key in ("mean", "sd"))
    return Comparison(abs(table.mean(0) - mean) / sd, table.std(0) / sd)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(f"Over {options.seeds} seeds and all parameters. Errors are in reference sds.\n")
    print("| Model | Steps | CPU seconds | Error of mean: median, worst | Ratio of sds |")
    print("| --- |" + " ---: |" * 4)
    for name in options.models:
        start = time.process_time()
        fits = [default_fit(name, seed) for seed in range(options.seeds)]
        seconds = (time.process_time() - start) / len(fits)
        steps = [len(fit.losses) for fit in fits]
        errors, ratios = np.concatenate([compare(name, fit) for fit in fits], -1)
        print(
            f"| {name} | {min(steps):,} to {max(steps):,} | {seconds:.1f} "
            f"| {np.median(errors):.2f}, {errors.max():.2f} "
            f"| {ratios.min():.2f} to {ratios.max():.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
