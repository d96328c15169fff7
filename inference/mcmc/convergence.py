"""Convergence checks after sampling, vectorised over parameters.

R-hat and bulk ESS are the rank-normalised, split-chain statistics of Vehtari et al. (2021),
arXiv 1903.08008, which ArviZ computes one parameter at a time.
"""

import math
from collections.abc import Mapping

import numpy as np
from scipy.special import ndtri

MIN_ESS_PER_CHAIN = 100
MIN_ENERGY_FRACTION = 0.2
MIN_DRAWS = 8

_CHUNK = 2**16  # numbers handled at a time, so that they stay in cache
_SITES_NAMED = 3


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior."""


def _normal_scores(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Normal quantiles of the ranks within each (chain, draw) block; ties share their mean rank."""
    flat = values.reshape(len(values), -1)
    order = np.argsort(flat, axis=1) + flat.shape[1] * np.arange(len(flat))[:, None]
    ordered = flat.take(order)
    is_first = np.ones(flat.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=is_first[:, 1:])
    firsts = np.flatnonzero(is_first)
    lengths = np.diff(firsts, append=flat.size)
    scores = np.empty(flat.size)
    scores[order.ravel()] = table[2 * (firsts % flat.shape[1]) + lengths - 1].repeat(lengths)
    return scores.reshape(values.shape)


def _variances(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance within chains, and the estimate that also counts differences between them."""
    count = scores.shape[2]
    within = scores.var(axis=2, ddof=1).mean(axis=1)
    return within, within * (count - 1) / count + scores.mean(axis=2).var(axis=1, ddof=1)


def _effective_size(scores: np.ndarray, within: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Sum autocorrelations over Geyer's initial positive, monotone sequence of pairs."""
    _, chains, count = scores.shape
    length = 1 << (2 * count - 1).bit_length()
    spectrum = np.fft.rfft(scores - scores.mean(axis=2, keepdims=True), length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = np.fft.irfft(power, length)[:, : (count - 1) // 2 * 2] / count
    correlation = 1 - (within[:, None] - covariance) / pooled[:, None]
    correlation[:, 0] = 1
    pairs = correlation[:, ::2] + correlation[:, 1::2]
    counted = np.logical_and.accumulate(pairs > 0, axis=1)
    counted[:, -1] = False
    following = correlation[np.arange(len(scores)), 2 * counted.sum(axis=1)]
    time = 2 * (np.minimum.accumulate(pairs, axis=1) * counted).sum(axis=1) - 1
    time += np.maximum(following, 0)
    return chains * count / np.maximum(time, 1 / np.log10(chains * count))


def rhat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and bulk ESS of (chain, draw, parameter) draws; NaN for a constant parameter."""
    chains, count, size = draws.shape
    half = count // 2
    pooled_count = 2 * chains * half
    table = ndtri((np.arange(2, 2 * pooled_count + 1) / 2 - 3 / 8) / (pooled_count + 1 / 4))
    rhat, ess = np.empty(size), np.empty(size)
    step = max(1, _CHUNK // pooled_count)
    with np.errstate(invalid="ignore", divide="ignore"):
        for start in range(0, size, step):
            part = slice(start, start + step)
            halves = np.concatenate([draws[:, :half, part], draws[:, -half:, part]])
            split = np.ascontiguousarray(halves.transpose(2, 0, 1))
            scores = _normal_scores(split, table)
            within, pooled = _variances(scores)
            ess[part] = np.where(pooled > 0, _effective_size(scores, within, pooled), np.nan)
            folded = np.abs(split - np.median(split, axis=(1, 2), keepdims=True))
            tail_within, tail_pooled = _variances(_normal_scores(folded, table))
            rhat[part] = np.sqrt(np.fmax(pooled / within, tail_pooled / tail_within))
    return rhat, ess


def _worst(badness: dict[str, np.ndarray], limit: float, style: str) -> str:
    """Name the worst element of each of the worst sites whose badness exceeds the limit."""
    found = []
    for name, values in badness.items():
        if (values > limit).any():
            index = np.unravel_index(np.nanargmax(values), values.shape)
            label = f"{name}[{', '.join(map(str, index))}]" if index else name
            found.append((values[index], f"{label} ({abs(values[index]):{style}})"))
    labels = [label for _, label in sorted(found, reverse=True)]
    others = len(labels) - _SITES_NAMED
    return ", ".join(labels[:_SITES_NAMED]) + (f" and {others} more sites" if others > 0 else "")


def _rhat_limit(parameters: int) -> float:
    """The usual 1.01, and more beyond 30 parameters: the largest of many grows by chance alone."""
    return round(1 + 0.01 * max(1.0, math.log(max(parameters, 1), 30)), 3)


def _mixing_problems(sites: Mapping[str, np.ndarray], chains: int, count: int) -> list[str]:
    if count < MIN_DRAWS:
        return [f"{count} draws a chain are too few to judge convergence. Take more draws."]
    rhats, negative_ess = {}, {}
    for name, values in sites.items():
        rhat, ess = rhat_and_ess(values.reshape(chains, count, -1))
        rhats[name], negative_ess[name] = (x.reshape(values.shape[2:]) for x in (rhat, -ess))
    problems = []
    limit = _rhat_limit(sum(rhat.size for rhat in rhats.values()))
    if worst := _worst(rhats, limit, ".3f"):
        problems.append(
            f"R-hat is above {limit} for {worst}: the chains disagree. Run longer; if that does "
            "not help, look for several modes or parameters that the data cannot tell apart."
        )
    least = MIN_ESS_PER_CHAIN * chains
    if worst := _worst(negative_ess, -least, ".0f"):
        problems.append(
            f"The effective sample size is below {least} for {worst}. Take more draws, or "
            "reparameterise these sites."
        )
    return problems


def convergence_problems(
    sites: Mapping[str, np.ndarray], statistics: Mapping[str, np.ndarray], max_depth: int
) -> list[str]:
    """One sentence of diagnosis and remedy for each problem. Arrays are (chain, draw, ...)."""
    energy = statistics["energy"]
    problems = _mixing_problems(sites, *energy.shape)
    if divergences := int(statistics["diverging"].sum()):
        problems.append(
            f"{divergences} of {energy.size} transitions diverged, so part of the posterior may be "
            "missed. Raise target_accept (say to 0.95), or write hierarchical sites in non-centred "
            "form (poutine.reparam with LocScaleReparam)."
        )
    saturated = int((statistics["tree_depth"] >= max_depth).sum())
    if saturated > 0.01 * energy.size:
        problems.append(
            f"{saturated} of {energy.size} transitions reached the tree depth limit, {max_depth}. "
            "Raise max_depth, or reparameterise."
        )
    if energy.shape[1] >= MIN_DRAWS:
        jumps = np.square(np.diff(energy)).mean(axis=1)
        if (jumps < MIN_ENERGY_FRACTION * energy.var(axis=1)).any():
            problems.append(
                f"The energy changes slowly (E-BFMI is below {MIN_ENERGY_FRACTION}), as in a "
                "funnel or heavy tails. Reparameterise, or use tighter priors on scales."
            )
    return problems
