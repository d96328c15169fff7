"""NumPyro's NUTS in float64, with one XLA device for each chain."""

import functools
import time
from collections.abc import Callable
from typing import Any

import arviz
import jax
import numpyro
from numpyro.infer import MCMC, NUTS

from benchmarks.engines import DENSE_METRIC_MODELS, FULL_PLAN, TARGET_ACCEPT, Plan, Run, Sampler
from benchmarks.posteriors import load_inputs
from benchmarks.posteriors.numpyro_programs import MODELS

PACKAGES = ("numpyro", "jax")

numpyro.set_host_device_count(FULL_PLAN.chains)
numpyro.enable_x64()
numpyro.enable_validation(False)


def compile_chains(kernel: NUTS, chains: int, warmup: int, draws: int) -> Callable[[int], Any]:
    """A function from a seed to the draws and the divergence flags, each (chain, draw, ...).

    This is ``chain_method="parallel"``, compiled ahead of time: ``MCMC.run`` would compile
    again for each seed, and its sampling could not be timed apart.
    """

    def chain(key: jax.Array) -> Any:
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples(), mcmc.get_extra_fields()["diverging"]

    def keys(seed: int) -> jax.Array:
        return jax.random.split(jax.random.PRNGKey(seed), chains)

    compiled = jax.pmap(chain).lower(keys(0)).compile()
    return lambda seed: jax.block_until_ready(compiled(keys(seed)))


def prepare(model: str, cores: int) -> Sampler:
    conditioned = functools.partial(MODELS[model], **load_inputs(model))

    @functools.cache
    def compiled(plan: Plan) -> Callable[[int], Any]:
        dense = model in DENSE_METRIC_MODELS
        kernel = NUTS(conditioned, target_accept_prob=TARGET_ACCEPT, dense_mass=dense)
        return compile_chains(kernel, plan.chains, plan.iterations, plan.iterations)

    def sample(engine: str, plan: Plan, seed: int) -> Run:
        run_chains = compiled(plan)
        start = time.perf_counter()
        draws, diverging = run_chains(seed)
        seconds = time.perf_counter() - start
        draws, diverging = jax.device_get((draws, diverging))
        result = arviz.from_dict({"posterior": draws, "sample_stats": {"diverging": diverging}})
        return Run(result.posterior.data_vars, seconds, int(diverging.sum()))

    return sample
