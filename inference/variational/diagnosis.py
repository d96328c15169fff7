"""A verdict on a fit: whether its loss has settled, and how close its guide is."""

import math
from dataclasses import dataclass, field

import numpy as np

from inference.options import listed
from inference.results import load_arviz

# Thresholds for k-hat from Yao et al. 2018, "Yes, but did it work?".
GOOD, USABLE = 0.5, 0.7
# In nats: a normal guide with 2.1 times the posterior's sd.
LARGEST_KL = 1.0
FEWEST_STEPS, BLOCKS = 100, 10
# Smaller changes of the loss, in nats and as a part of it, leave a guide much as it was.
TOLERANCE, RELATIVE_TOLERANCE, NETWORK_TOLERANCE = 0.5, 1e-4, 2e-3
# Log weights that differ by less than this show their rounding and no tail.
CONSTANT_WEIGHTS = 0.01


@dataclass(frozen=True)
class Diagnosis:
    """What ``fit.diagnose()`` found. Printed, it is the verdict in words.

    Attributes:
        settled: Whether the loss had stopped changing.
        loss_change: The mean loss over the last tenth of the steps, less that of the tenth before.
        khat: The Pareto shape of the guide's importance weights, or the median of ``row_khats``.
            Below 0.5 is good, and above 0.7 unreliable. None if it does not exist.
        row_khats: That of each row examined, if every latent belongs to one row.
        findings: The same in sentences.
        advice: What to try next, most useful first; empty if nothing is wrong.
        kl: KL(guide || posterior) in nats, or the median over rows. It reveals a guide that is too
            wide, which k-hat passes. It is an underestimate when k-hat is high, and None without.
    """

    settled: bool
    loss_change: float
    khat: float | None
    row_khats: np.ndarray | None = field(compare=False)
    findings: tuple[str, ...]
    advice: tuple[str, ...]
    kl: float | None = None

    @property
    def ok(self) -> bool:
        """Whether the loss has settled, k-hat is at most 0.7, and ``kl`` is at most 1."""
        if self.khat is None or self.kl is None:
            return False
        return self.settled and self.khat <= USABLE and self.kl <= LARGEST_KL

    def __repr__(self) -> str:
        return "\n".join([*self.findings, *(f"Next: {step}" for step in self.advice)])


@dataclass
class Weights:
    """Log importance weights ``(draws, rows or 1)``, or the reason why there are none."""

    log_weights: np.ndarray | None = None
    by_row: bool = False
    missing: str = ""
    remedy: str = ""
    point_estimates: tuple[str, ...] = ()
    # How many numbers the guide draws for one weight, and whether they are known to be correlated.
    size: int = 0
    full_covariance: bool = False
    has_flow: bool = False


def diagnose(
    losses: np.ndarray, weights: Weights, has_network: bool = False, stopped_by_itself: bool = False
) -> Diagnosis:
    settled, change, finding, step = _judge_loss(losses, has_network)
    if stopped_by_itself and not settled:
        # Its last steps lower the rate, and with it the noise: a fall that is not progress.
        settled, finding, step = True, "The fit stopped by itself: more steps did not help.", ""
    findings, advice = [finding], [step]
    khat = khats = kl = None
    if weights.log_weights is None:
        findings.append(f"There is no Pareto k-hat: {weights.missing}.")
        advice.append(weights.remedy)
    else:
        khats = np.array([pareto_khat(column) for column in weights.log_weights.T])
        khat = float(np.median(khats))
        kl = float(np.median(_divergences(weights.log_weights)))
        findings.append(_describe(khat, khats, kl, weights))
        if weights.point_estimates:
            names = listed(weights.point_estimates)
            findings.append(f"That takes the point estimates of {names} as known.")
        if khat > USABLE:
            advice.append(_better_guide(weights))
        elif kl > LARGEST_KL:
            advice.append(
                "Fit with objective='elbo' and without steps or epochs, or use inference.sample."
            )
    by_row, steps = khats if weights.by_row else None, tuple(filter(None, advice))
    return Diagnosis(settled, change, khat, by_row, tuple(findings), steps, kl)


def _divergences(log_weights: np.ndarray) -> np.ndarray:
    """The log evidence by importance sampling, less the ELBO."""
    with np.errstate(invalid="ignore"):
        evidence = np.logaddexp.reduce(log_weights) - math.log(len(log_weights))
        return np.nan_to_num(evidence - log_weights.mean(0), nan=math.inf, posinf=math.inf)


def pareto_khat(log_weights: np.ndarray) -> float:
    """ArviZ's estimate of the shape of the weights' right tail (Vehtari et al. 2024)."""
    arviz = load_arviz()
    if not np.isfinite(log_weights.max()):
        return math.inf
    ordered = np.sort(log_weights)
    tail = ordered[-math.ceil(min(len(ordered) / 5, 3 * math.sqrt(len(ordered)))) - 1 :]
    # An exact guide has equal weights, and a discrete one only a few different ones.
    if tail[-1] - tail[0] < CONSTANT_WEIGHTS:
        return 0.0
    # ArviZ needs distinct values. Spreading ties this little leaves a real tail as it is.
    spread = ordered - ordered[-1] + np.linspace(-CONSTANT_WEIGHTS / 10, 0, len(ordered))
    with np.errstate(all="ignore"):
        if arviz.__version__.startswith("0."):
            khat = arviz.psislw(spread)[1]
        else:
            from arviz_stats.base import array_stats

            khat = array_stats.psislw(-spread)[1]  # it takes log-likelihoods, and negates them
    return float(np.nan_to_num(khat, nan=math.inf, posinf=math.inf))


def _judge_loss(losses: np.ndarray, has_network: bool) -> tuple[bool, float, str, str]:
    longer = "Leave out steps and epochs, so that the fit stops by itself, or give it more."
    if len(losses) < FEWEST_STEPS:
        finding = f"{len(losses)} steps are too few to tell whether the loss has settled."
        return False, math.nan, finding, longer
    span = len(losses) // (10 * BLOCKS) * BLOCKS
    before, last = losses[-2 * span :].reshape(2, BLOCKS, -1).mean(-1)
    change, level = float(last.mean() - before.mean()), float(last.mean())
    # Block means allow for correlation between steps; their trend is not noise.
    time = np.arange(BLOCKS)
    residuals = last - np.polyval(np.polyfit(time, last, 1), time)
    noise = residuals.std(ddof=2) * math.sqrt(2 / BLOCKS)
    relative = NETWORK_TOLERANCE if has_network else RELATIVE_TOLERANCE
    if abs(change) <= 3 * noise + max(TOLERANCE, relative * abs(level)):
        return True, change, f"The loss has settled at {level:.6g}, give or take {noise:.2g}.", ""
    moved = f"by {abs(change):.3g} over the last {span:,} steps, to {level:.6g}"
    if change < 0:
        return False, change, f"The loss has not settled: it fell {moved}.", longer
    return (
        False,
        change,
        f"The loss has not settled: it rose {moved}.",
        "Lower lr, or leave it out.",
    )


def _describe(khat: float, khats: np.ndarray, kl: float, weights: Weights) -> str:
    if khat <= USABLE and kl > LARGEST_KL:
        meaning = f"the guide covers the posterior but is too wide, with a KL of {kl:.2g} nats"
    elif khat <= GOOD:
        meaning = "the guide is close to the posterior"
    elif khat <= USABLE:
        meaning = "the guide is usable, though its tails are too light"
    else:
        meaning = "the guide misses part of the posterior, so do not trust its spreads and tails"
    if not weights.by_row:
        return f"Pareto k-hat is {khat:.2f}: {meaning}."
    return (
        f"Pareto k-hat is {khat:.2f} for the median of {len(khats)} rows, and above {USABLE} for "
        f"{(khats > USABLE).mean():.0%} of them: for a typical row, {meaning}."
    )


def _better_guide(weights: Weights) -> str:
    if weights.by_row:
        return (
            "Train with objective='iwae', which widens the guide, or make the guide more flexible."
        )
    if weights.size > 1000:
        return (
            f"Hardly any guide passes for {weights.size:,} numbers at once. Judge predictions on "
            "held-out data, or use inference.sample."
        )
    if weights.has_flow:
        return "Use inference.sample, or try objective='iwae', which widens the guide."
    if weights.full_covariance or weights.size == 1:
        return "Use inference.sample, or try objective='iwae' or a flow such as FlowGuide."
    return (
        "Use inference.sample, or a guide with correlations, such as AutoMultivariateNormal or "
        "AutoLowRankMultivariateNormal."
    )
