"""nutpie on PyMC models compiled with Numba, with its diagonal or its low-rank metric."""

import time

import nutpie
import pymc as pm

from benchmarks.engines import TARGET_ACCEPT, Plan, Run, Sampler
from benchmarks.posteriors import load_inputs
from benchmarks.posteriors.pymc_programs import MODELS

PACKAGES = ("nutpie", "pymc")
ADAPTATIONS = {"nutpie-diagonal": "diag", "nutpie-low-rank": "low_rank"}


def prepare(model: str, cores: int) -> Sampler:
    with pm.Model(check_bounds=False) as pymc_model:
        MODELS[model](**load_inputs(model))
    compiled = nutpie.compile_pymc_model(pymc_model)
    # Whatever is compiled on first use must not count as sampling.
    nutpie.sample(compiled, tune=3, draws=1, chains=1, maxdepth=1, seed=0, progress_bar=False)

    def sample(engine: str, plan: Plan, seed: int) -> Run:
        start = time.perf_counter()
        sampler = nutpie.sample(
            compiled,
            tune=plan.iterations,
            draws=plan.iterations,
            chains=plan.chains,
            cores=cores,
            seed=seed,
            target_accept=TARGET_ACCEPT,
            adaptation=ADAPTATIONS[engine],
            save_warmup=False,
            progress_bar=False,
            blocking=False,
        )
        # The public wait() also converts to ArviZ, which would count against small models.
        sampler._sampler.wait(None)
        seconds = time.perf_counter() - start
        result = sampler.wait()
        return Run(result.posterior.data_vars, seconds, int(result.sample_stats["diverging"].sum()))

    return sample
