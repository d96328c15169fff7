"""``inference.sample`` on the ordinary Pyro programs."""

import inference
from benchmarks.engines import TARGET_ACCEPT, Plan, Run, Sampler
from benchmarks.posteriors.pyro_programs import PROGRAMS

PACKAGES = ("pyro-models", "torch")


def prepare(model: str, cores: int) -> Sampler:
    program = PROGRAMS[model]
    arguments = program.arguments()

    def sample(engine: str, plan: Plan, seed: int) -> Run:
        result = inference.sample(
            program.model,
            *arguments,
            draws=plan.iterations,
            warmup=plan.iterations,
            chains=plan.chains,
            cores=cores,
            target_accept=TARGET_ACCEPT,
            seed=seed,
            progress=False,
        )
        attributes = result.posterior.attrs
        return Run(
            program.to_reference(result.posterior.data_vars),
            float(attributes["sampling_time"]),
            int(result.sample_stats["diverging"].sum()),
            "" if attributes["backend"] == "native" else "ran on torch, not natively",
        )

    return sample
