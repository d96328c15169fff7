"""CmdStan through CmdStanPy, with stanc's O1; ``benchmarks/Makefile`` sets the C++ flags."""

import logging
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import arviz
import cmdstanpy

from benchmarks import posteriors
from benchmarks.engines import DENSE_METRIC_MODELS, TARGET_ACCEPT, Plan, Run, Sampler

PACKAGES = ("cmdstanpy",)
PROGRAMS_DIRECTORY = Path(posteriors.__file__).parent / "stan"


def _stan_data(model: str) -> dict[str, Any]:
    """The inputs, with N and K from the shape of the one that has most axes."""
    data: dict[str, Any] = posteriors.load_inputs(model)
    sizes = dict(zip("NK", max((x.shape for x in data.values()), key=len), strict=False))
    if "county" in data:
        data["county"] = data["county"] + 1
        data["floor_measure"] = data.pop("floor")  # floor is a function in Stan
    return data | sizes


def _chain_seconds(console_file: str) -> float:
    return float(re.findall(r"(\S+) seconds \(Total\)", Path(console_file).read_text())[0])


def prepare(model: str, cores: int) -> Sampler:
    cmdstanpy.utils.get_logger().setLevel(logging.ERROR)
    # A copy in a new folder has no executable beside it, so it is always compiled.
    source = shutil.copy(PROGRAMS_DIRECTORY / f"{model}.stan", tempfile.mkdtemp())
    compiled = cmdstanpy.CmdStanModel(source, stanc_optimizations=True)
    data = _stan_data(model)

    def sample(engine: str, plan: Plan, seed: int) -> Run:
        fit = compiled.sample(
            data,
            chains=plan.chains,
            parallel_chains=cores,
            iter_warmup=plan.iterations,
            iter_sampling=plan.iterations,
            adapt_delta=TARGET_ACCEPT,
            metric="dense_e" if model in DENSE_METRIC_MODELS else "diag_e",
            seed=seed,
            refresh=plan.iterations,
            show_progress=False,
        )
        result = arviz.from_cmdstanpy(fit)
        # Stan's own clocks leave out starting processes and reading their CSV files.
        seconds = sum(map(_chain_seconds, fit.stdout_files)) / min(cores, plan.chains)
        return Run(result.posterior.data_vars, seconds, int(result.sample_stats["diverging"].sum()))

    return sample
