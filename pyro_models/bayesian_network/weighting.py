"""Approximate marginals, with their errors, by likelihood weighting.

Fung and Chang (1989), Weighing and integrating evidence for stochastic simulation in Bayesian
networks. Drawing from the tables alone would miss a rare cause that explains the evidence, and
nothing in the weights would show it. So half of the draws come from tables that lean towards the
evidence, and all are weighted against the mixture: Hesterberg (1995), Weighted average importance
sampling and defensive mixture distributions. No weight is then more than twice the plain one.
"""

import math
from dataclasses import dataclass

import numpy as np

from inference import jit
from inference.options import check_count
from pyro_models.bayesian_network.evidence import MISSING, Evidence
from pyro_models.bayesian_network.exact.pruning import with_ancestors
from pyro_models.bayesian_network.layout import Arrays, Layout
from pyro_models.bayesian_network.lookahead import leaning_tables
from pyro_models.bayesian_network.sampling import (
    BLOCK,
    blocks,
    draw_states,
    find_rows,
    fixed_states,
    thresholds,
)
from pyro_models.bayesian_network.variables import NetworkError

MIN_DRAWS = 100
MIN_EFFECTIVE_DRAWS = 50


@dataclass(frozen=True)
class Estimate:
    """What likelihood weighting found.

    Attributes:
        marginals, standard_errors: ``{variable: {state: number}}``.
        effective_draws: ``sum(w)^2 / sum(w^2)`` over the weights.
        log_probability, log_probability_error: ``log P(evidence)`` and its standard error.
    """

    marginals: dict[str, dict[str, float]]
    standard_errors: dict[str, dict[str, float]]
    effective_draws: float
    log_probability: float
    log_probability_error: float


class _Sums:
    """Running sums of the weights and their squares, relative to the largest weight so far."""

    def __init__(self, targets: list[int], widest: int) -> None:
        self.targets = np.array(targets, np.int64)
        self.log_largest = -math.inf
        self.overall, self.by_state = np.zeros(2), np.zeros((len(targets), widest, 2))

    def add(self, codes: np.ndarray, log_weights: np.ndarray) -> None:
        if (largest := log_weights.max()) > self.log_largest:
            shrink = math.exp(self.log_largest - largest) ** np.array([1, 2])
            self.overall *= shrink
            self.by_state *= shrink
            self.log_largest = float(largest)
        if largest > -math.inf:
            weights = np.exp(log_weights - self.log_largest)
            self.overall += weights.sum(), weights @ weights
            _tally(self.by_state, self.targets, codes, weights)


def likelihood_weighting(
    layout: Layout, targets: list[int], known: Evidence, draws: int, seed: int | None
) -> Estimate:
    if known.labels is not None:
        raise TypeError("likelihood_weighting takes one case, as a dict. Call it for each row.")
    draws = check_count("draws", draws, MIN_DRAWS)
    arrays, fixed, rng = layout.arrays, fixed_states(known), np.random.default_rng(seed)
    observed = (fixed != MISSING) & ~known.cut
    wanted = observed.copy()
    wanted[targets] = True
    weighted = with_ancestors(arrays, observed, known.cut)
    tables, order = arrays.tables, np.flatnonzero(with_ancestors(arrays, wanted, known.cut))
    leaning = leaning_tables(arrays, np.flatnonzero(weighted), fixed) if observed.any() else tables
    limits = np.concatenate([thresholds(arrays, tables), thresholds(arrays, leaning)])
    with np.errstate(divide="ignore", invalid="ignore"):
        log_tables, log_leans = np.log(tables), np.log(leaning / tables)
    codes = np.repeat(fixed.astype(np.int32)[:, None], BLOCK, axis=1)
    sums = _Sums(targets, arrays.sizes.max(initial=1))
    for _, count in blocks(draws):
        log_likelihood, log_lean = _draw_block(
            arrays, limits, log_tables, log_leans, order, weighted, fixed, codes, count, rng
        )
        sums.add(codes, log_likelihood - (np.logaddexp(0, log_lean) - math.log(2)))
    return _estimate(layout, sums, fixed, draws, _effective_draws(layout, sums, known, draws))


def _effective_draws(layout: Layout, sums: _Sums, known: Evidence, draws: int) -> float:
    """The effective number of draws, if it is enough to trust their errors."""
    total, squares = sums.overall
    if total > 0 and total**2 / squares >= MIN_EFFECTIVE_DRAWS:
        return float(total**2 / squares)
    case = f"{known.named(layout)!r:.200}"
    if total == 0:
        raise NetworkError(
            f"None of {draws:,} draws allows the evidence {case}: it is impossible, or too rare "
            "for them. Check it, take more draws, or use query."
        )
    raise NetworkError(
        f"The weights have collapsed under the evidence {case}: {draws:,} draws count as "
        f"{total**2 / squares:.1f}, and {MIN_EFFECTIVE_DRAWS} are needed. Take more draws, or use "
        "query."
    )


def _estimate(
    layout: Layout, sums: _Sums, fixed: np.ndarray, draws: int, effective: float
) -> Estimate:
    total, squares = sums.overall
    shares, state_squares = sums.by_state[..., 0], sums.by_state[..., 1]
    means = shares / shares.sum(1, keepdims=True)
    spread = state_squares * (1 - means) ** 2 + np.maximum(squares - state_squares, 0) * means**2
    # The delta method gives zero for a state that was never drawn, so allow for one more draw
    # that is as heavy as the heaviest, or twice as heavy as a typical one.
    errors = np.hypot(np.sqrt(spread) / total, max(1 / total, 2 / effective))
    errors[fixed[sums.targets] != MISSING] = 0
    marginals, standard_errors = (
        {
            layout.names[v]: dict(zip(layout.states[v], row, strict=False))
            for v, row in zip(sums.targets, numbers.tolist(), strict=True)
        }
        for numbers in (means, errors)
    )
    log_probability = sums.log_largest + math.log(total / draws)
    error = math.sqrt(max(1 / effective - 1 / draws, 0))
    return Estimate(marginals, standard_errors, effective, log_probability, error)


@jit.cached()
def _draw_block(
    arrays: Arrays,
    limits: np.ndarray,
    log_tables: np.ndarray,
    log_leans: np.ndarray,
    order: np.ndarray,
    weighted: np.ndarray,
    fixed: np.ndarray,
    codes: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Fill ``codes``, and return each draw's log likelihood and its log of leaning over plain."""
    log_likelihood, log_lean = np.zeros(count), np.zeros(count)
    source = (rng.random(count) < 0.5) * len(log_tables)  # which half of limits a draw reads
    for v in order:
        rows, states = source.copy(), codes[v]
        find_rows(arrays, v, codes, rows)
        if fixed[v] == MISSING:
            draw_states(limits, rows, arrays.sizes[v], states, rng)
        if weighted[v]:
            sums, terms = log_likelihood, log_tables
            if fixed[v] == MISSING:
                sums, terms = log_lean, log_leans
            for draw in range(count):
                sums[draw] += terms[rows[draw] - source[draw] + states[draw]]
    return log_likelihood, log_lean


@jit.cached()
def _tally(sums: np.ndarray, targets: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> None:
    for place, v in enumerate(targets):
        for draw, weight in enumerate(weights):
            sums[place, codes[v, draw], 0] += weight
            sums[place, codes[v, draw], 1] += weight * weight
