"""Starting points for chains, and spread-out points at which to check compiled code."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.mcmc.state import ChainState, initial_state, random_words
from inference.program import PYRO_LOCK, ModelError, Potential, is_rejection, seeded

Values = Mapping[str, Any]

_CHECK_POINTS = 4
_ATTEMPTS = 60
# Attempts are uniform within this radius in unconstrained space; None is a draw from the prior.
_RADII = (2.0, 2.0, None, 0.5, None, 0.1, None, 0.01, None, 0.001)
# Below this, rounding hides the changes in energy that tune the step size.
_USABLE_LOG_DENSITY = -1e12


def log_densities(potential: Potential, positions: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Torch's log density at each position; minus infinity where it or its gradient is invalid."""
    points = (torch.tensor(position, device=potential.device) for position in positions)
    return np.array([_score(potential, point)[0] for point in points])


def _score(potential: Potential, position: Tensor) -> tuple[float, Tensor]:
    value, gradient = potential.value_and_gradient(position)
    return value.item() if value.isfinite() and gradient.isfinite().all() else -math.inf, gradient


def _candidate(potential: Potential, radius: float | None, rng: np.random.Generator) -> Tensor:
    if radius is not None:
        return torch.tensor(rng.uniform(-radius, radius, potential.size), device=potential.device)
    try:
        with PYRO_LOCK, seeded(int(rng.integers(2**63))):
            return potential.draw_prior()
    except Exception as error:
        if not is_rejection(error):
            raise
        return _candidate(potential, 2.0, rng)


def _start(potential: Potential, given: Values, seed: np.random.SeedSequence) -> ChainState:
    search_seed, chain_seed = seed.spawn(2)
    rng = np.random.default_rng(search_seed)
    attempts = 1 if given.keys() >= potential.slices.keys() else _ATTEMPTS
    best, best_value, failure, first = None, -math.inf, None, None
    for radius in itertools.islice(itertools.cycle(_RADII), attempts):
        position = _candidate(potential, radius, rng)
        if given:
            try:
                position = potential.position(given, position)
            except (ValueError, torch.linalg.LinAlgError) as error:
                # A given value's support may depend on sites that this attempt drew.
                failure = error
                continue
        first = position if first is None else first
        value, gradient = _score(potential, position)
        if value > best_value:
            best, best_value = (position.cpu().numpy(), gradient.cpu().numpy()), value
        if value > _USABLE_LOG_DENSITY:
            break
    if best is not None:
        return initial_state(*best, random_words(chain_seed))
    if first is None:
        assert failure is not None
        raise failure
    tried = (
        "the given values" if attempts == 1 else f"{attempts} points near zero or from the prior"
    )
    raise ModelError(
        f"No starting point with a finite density and gradient was found among {tried}. "
        f"{potential.explain(first)} Give valid starting values with init={{...}}, or check that "
        "the priors allow the data."
    )


def starting_states(
    potential: Potential, init: Values | Sequence[Values] | None, chains: int, seed: int
) -> list[ChainState]:
    """A state for each chain, which depends on the seed and the chain's number alone."""
    per_chain = [init or {}] * chains if init is None or isinstance(init, Mapping) else init
    if not isinstance(per_chain, Sequence) or not all(isinstance(x, Mapping) for x in per_chain):
        raise ValueError("init must be a dict of values by site, or a list of one for each chain.")
    if len(per_chain) != chains:
        raise ValueError(f"init has {len(per_chain)} dicts, but there are {chains} chains.")
    seeds = np.random.SeedSequence(seed).spawn(chains)
    return [_start(potential, *pair) for pair in zip(per_chain, seeds, strict=True)]


def check_points(potential: Potential, states: Sequence[ChainState], seed: int) -> np.ndarray:
    """(point, size) positions of finite density: the starts, and points around the first.

    A start that shares an entry with another was given by the user. Such values are often round
    numbers, at which different formulas agree by accident, so they are moved.
    """
    rng = np.random.default_rng(seed)
    starts = np.array([state.position for state in states[:_CHECK_POINTS]])
    points = list(starts) if len(starts) > 1 and np.diff(starts, axis=0).all() else []
    radius = 2.0
    while len(points) < _CHECK_POINTS and radius > 1e-9:
        point = starts[0] + rng.uniform(-radius, radius, potential.size)
        if log_densities(potential, [point])[0] > -math.inf:
            points.append(point)
        else:
            radius /= 2
    # The compiler learns a Python branch only from a point that takes it.
    if potential.inspection.branches:
        others = [_candidate(potential, radius, rng).cpu().numpy() for radius in (2.0, None) * 16]
        points += itertools.compress(others, log_densities(potential, others) > -math.inf)
    return np.array(points or starts)
