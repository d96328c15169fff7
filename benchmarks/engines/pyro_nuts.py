"""Pyro's own NUTS with ``jit_compile=True``, one chain, on the same programs as ours."""

import time
from typing import Any

import pyro
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import init_to_uniform

from benchmarks.engines import TARGET_ACCEPT, Plan, Run, Sampler
from benchmarks.posteriors.pyro_programs import PROGRAMS

PACKAGES = ("pyro-ppl",)


def _initial_value(site: dict[str, Any]) -> torch.Tensor:
    # Pyro's default start draws from the prior first, which an improper one cannot do.
    if not isinstance(site["fn"], pyro.distributions.ImproperUniform):
        return init_to_uniform(site)
    return torch.distributions.biject_to(site["fn"].support)(4 * torch.rand(site["fn"].shape()) - 2)


def prepare(model: str, cores: int) -> Sampler:
    torch.set_default_dtype(torch.float64)
    pyro.enable_validation(False)
    program = PROGRAMS[model]
    arguments = program.arguments()

    def sample(engine: str, plan: Plan, seed: int) -> Run:
        pyro.set_rng_seed(seed)
        kernel = NUTS(
            program.model,
            jit_compile=True,
            ignore_jit_warnings=True,
            target_accept_prob=TARGET_ACCEPT,
            max_plate_nesting=2,
            init_strategy=_initial_value,
        )
        # The clock starts after the first iteration, by when tracing is over.
        ticks: list[float] = []
        mcmc = MCMC(
            kernel,
            num_samples=plan.iterations,
            warmup_steps=plan.iterations,
            disable_progbar=True,
            hook_fn=lambda *_: ticks.append(time.perf_counter()),
        )
        mcmc.run(*arguments)
        latents = mcmc.get_samples()
        traces: list[Any] = [
            pyro.poutine.trace(
                pyro.condition(program.model, {name: values[i] for name, values in latents.items()})
            ).get_trace(*arguments)
            for i in range(plan.iterations)
        ]
        draws = {
            name: torch.stack([trace.nodes[name]["value"] for trace in traces])[None].numpy()
            for name, site in traces[0].nodes.items()
            if name in latents or site.get("infer", {}).get("_deterministic")
        }
        divergences = len(mcmc.diagnostics()["divergences"]["chain 0"])
        return Run(program.to_reference(draws), ticks[-1] - ticks[0], divergences)

    return sample
