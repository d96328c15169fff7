"""Compute reference moments for the posteriors that posteriordb gives none for.

Run it with the peers' Python: ``.venv-peers/py/bin/python -m benchmarks.make_references``.
"""

import argparse
import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import NUTS
from numpyro.infer.reparam import LocScaleReparam

from benchmarks.engines.numpyro_nuts import compile_chains
from benchmarks.posteriors import load_inputs, references
from benchmarks.posteriors.numpyro_programs import MODELS

CHAINS = 4
WARMUP = 500
SEED = 2024


def _radon_centred(county: np.ndarray, floor: np.ndarray, y: np.ndarray) -> None:
    """The radon posterior from each (county, floor) cell's statistics, with centred intercepts."""
    cells, cell, counts = np.unique(
        np.stack([county, floor]), axis=1, return_inverse=True, return_counts=True
    )
    means = np.bincount(cell, y) / counts
    within = np.sum((y - means[cell]) ** 2)
    cell_county, counties = cells[0].astype(int), int(county.max()) + 1
    mu_a = numpyro.sample("mu_a", dist.Normal(0, 10))
    mu_b = numpyro.sample("mu_b", dist.Normal(0, 10))
    sigma_a = numpyro.sample("sigma_a", dist.HalfNormal(1))
    sigma_b = numpyro.sample("sigma_b", dist.HalfNormal(1))
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    a = numpyro.sample("a", dist.Normal(mu_a, sigma_a).expand([counties]))
    with numpyro.handlers.reparam(config={"b": LocScaleReparam(centered=0)}):
        b = numpyro.sample("b", dist.Normal(mu_b, sigma_b).expand([counties]))
    squares = within + (counts * (means - a[cell_county] - cells[1] * b[cell_county]) ** 2).sum()
    numpyro.factor("y", -len(y) * jax.numpy.log(sigma_y) - squares / (2 * sigma_y**2))


def _irt_non_centred(y: np.ndarray) -> None:
    """The irt posterior without the funnels between the scales and their effects."""
    items, people = y.shape
    sigma_theta = numpyro.sample("sigma_theta", dist.HalfCauchy(2))
    sigma_a = numpyro.sample("sigma_a", dist.HalfCauchy(2))
    sigma_b = numpyro.sample("sigma_b", dist.HalfCauchy(2))
    mu_b = numpyro.sample("mu_b", dist.Normal(0, 5))
    theta = sigma_theta * numpyro.sample("theta_offset", dist.Normal().expand([people]))
    a = jax.numpy.exp(sigma_a * numpyro.sample("a_offset", dist.Normal().expand([items])))
    b = numpyro.sample("b", dist.Normal(mu_b, sigma_b).expand([items]))
    numpyro.deterministic("theta", theta)
    numpyro.deterministic("a", a)
    numpyro.sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)


class Recipe(NamedTuple):
    """A form of the model that mixes well, the variables to keep and the draws a chain."""

    model: Callable[..., None]
    variables: list[str]
    draws: int


RECIPES = {
    "radon": Recipe(
        _radon_centred, ["mu_a", "mu_b", "sigma_a", "sigma_b", "sigma_y", "a", "b"], 8000
    ),
    "wells": Recipe(MODELS["wells"], ["alpha", "beta"], 8000),
    "irt": Recipe(
        _irt_non_centred, ["sigma_theta", "sigma_a", "sigma_b", "mu_b", "theta", "a", "b"], 6000
    ),
}


def make_reference(name: str) -> None:
    recipe = RECIPES[name]
    kernel = NUTS(functools.partial(recipe.model, **load_inputs(name)), target_accept_prob=0.9)
    draws, diverging = jax.device_get(compile_chains(kernel, CHAINS, WARMUP, recipe.draws)(SEED))
    columns = references.columns(draws, recipe.variables)
    table = np.stack(list(columns.values()), axis=-1)
    moments = references.moments(table)._asdict()
    about = {
        "format": references.FORMAT_VERSION,
        "source": f"benchmarks.make_references, NumPyro {numpyro.__version__}, seed {SEED}",
        "draws": CHAINS * recipe.draws,
        "divergences": int(diverging.sum()),
        "least_bulk_ess": round(float(references.effective_sizes(table).min())),
    }
    reference = {
        label: {field: float(f"{values[i]:.6g}") for field, values in moments.items()}
        for i, label in enumerate(columns)
    }
    # One parameter a line keeps the file short and its changes readable.
    text = json.dumps(about | {"reference": reference}).replace("}, ", "},\n")
    references.COMPUTED_DIRECTORY.mkdir(exist_ok=True)
    (references.COMPUTED_DIRECTORY / f"{name}.json").write_text(text + "\n")
    print(name, about)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=list(RECIPES))
    for name in parser.parse_args().models:
        make_reference(name)


if __name__ == "__main__":
    main()
