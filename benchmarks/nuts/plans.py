"""Which engines there are, and how far a run is shortened when it is too slow."""

from benchmarks.engines import FULL_PLAN, Plan

OURS = "ours"
PYRO = "pyro"
# Engines that share a module share one compilation.
MODULES = {
    OURS: "ours",
    "numpyro": "numpyro_nuts",
    "nutpie-diagonal": "nutpie_nuts",
    "nutpie-low-rank": "nutpie_nuts",
    "stan": "stan_nuts",
    PYRO: "pyro_nuts",
}
PEERS = tuple(engine for engine in MODULES if engine not in (OURS, PYRO))
PYRO_MODELS = ("eight_schools", "diamonds", "gauss_mix", "radon", "wells", "irt")

# Below 100, warm-up leaves a step size so poor that the time says nothing about a full run.
SHORT_ITERATIONS = (1000, 300, 100)
# These pairs are slow at full length, so they start short instead of waiting for the cap.
FIRST_ITERATIONS = {
    ("nutpie-diagonal", "diamonds"): 300,
    ("stan", "radon"): 300,
    (PYRO, "diamonds"): 100,
    (PYRO, "radon"): 100,
    (PYRO, "irt"): 300,
}


def plans_to_try(engine: str, model: str, cores: int, capped: bool) -> list[Plan]:
    """Plans, longest first. The first to end within the cap is scored; the last has no cap."""
    if engine == PYRO:
        ladder = [Plan(1, iterations) for iterations in SHORT_ITERATIONS]
    else:
        chains = min(cores, FULL_PLAN.chains)
        short = [Plan(chains, iterations) for iterations in SHORT_ITERATIONS]
        ladder = list(dict.fromkeys([FULL_PLAN, *short]))
    if engine == OURS or not capped:
        return ladder[:1]
    longest = FIRST_ITERATIONS.get((engine, model), FULL_PLAN.iterations)
    return [plan for plan in ladder if plan.iterations <= longest]


def time_scale(plan: Plan, cores: int) -> float:
    """How many times longer the full plan would take, if chains shared the cores perfectly."""

    def length(plan: Plan) -> float:
        return plan.iterations * max(plan.chains / cores, 1)

    return length(FULL_PLAN) / length(plan)
