"""Deciding how to answer: which order, in how many parts, and whether it fits in memory."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inference.memory import available_memory
from pyro_models.bayesian_network.evidence import MISSING, Evidence
from pyro_models.bayesian_network.exact import rows
from pyro_models.bayesian_network.exact.ordering import candidate_orders
from pyro_models.bayesian_network.exact.planning import TOO_LARGE, Plan
from pyro_models.bayesian_network.layout import Arrays, Layout
from pyro_models.bayesian_network.variables import NetworkError

# A try at a better order for a hundred tables takes about as long as this many products.
_WORK_PER_TRY = 2e5
_MOST_TRIES = 8
_PLANNING_COST = 200  # in products, for each table of a part and for the part itself
# Native calls are kept short, so that Ctrl-C is heard.
_ROWS_PER_CALL, _WORK_PER_CALL = 1024, 5e8
_BYTES_PER_LABELLED_ANSWER = 200
_SURELY_FITS = 1e8
_MOST_TO_NARROW_DOWN = 200


class _Job(NamedTuple):
    """The arguments that the native functions begin with."""

    net: Arrays
    question: int
    targets: np.ndarray
    columns: np.ndarray
    codes: np.ndarray
    cut: np.ndarray

    def plan(self, order: np.ndarray) -> Plan:
        """The plan for the first row."""
        return rows.plan_row(*self[:4], self.codes[0], self.cut, order)


class Exact:
    """Exact answers, a row for each row of evidence, with variables numbered as in ``layout``.

    One elimination order is found for the whole network, and serves every small question after
    pruning. A large question gets an order of its own.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        everything = np.arange(len(layout.names))
        nothing, uncut = everything[:0], np.zeros(len(everything), bool)
        job = _Job(layout.arrays, rows.MOST_PROBABLE, everything, nothing, nothing[None], uncut)
        plan = job.plan(everything[::-1].copy())
        orders = candidate_orders(plan, 0)
        for enough in (rows.TOO_SMALL_TO_REORDER, 10 * _WORK_PER_TRY):
            if plan.work > enough and _could_gain(plan):
                plan = min(plan, job.plan(next(orders)), key=_work)
        self.order = plan.order

    def marginals(self, evidence: Evidence, targets: Sequence[int]) -> np.ndarray:
        """The targets' marginals side by side."""
        width = sum(len(self.layout.states[target]) for target in targets)
        return self._possible(rows.MARGINALS, evidence, targets, width)

    def joint(self, evidence: Evidence, targets: Sequence[int]) -> np.ndarray:
        """The targets' joint distribution, flattened."""
        width = math.prod(len(self.layout.states[target]) for target in targets)
        _check_memory(width * _BYTES_PER_LABELLED_ANSWER, width, "The answer has")
        return self._possible(rows.JOINT, evidence, targets, width)

    def most_probable(self, evidence: Evidence) -> np.ndarray:
        """The likeliest state of every variable."""
        count = len(self.order)
        return self._possible(rows.MOST_PROBABLE, evidence, range(count), count).astype(np.int64)

    def log_probability(self, evidence: Evidence) -> np.ndarray:
        """``log P(evidence)``."""
        return self._answer(rows.PROBABILITY, evidence, (), 0)[1]

    def refuse_impossible(self, evidence: Evidence) -> None:
        """Raise if some row has probability zero."""
        self._possible(rows.PROBABILITY, evidence, (), 0)

    def _possible(
        self, question: int, evidence: Evidence, targets: Sequence[int], width: int
    ) -> np.ndarray:
        answers, logs = self._answer(question, evidence, targets, width)
        if _total(logs) == -math.inf:
            raise self._impossible(evidence, int(logs.argmin()))
        return answers

    def _answer(
        self,
        question: int,
        evidence: Evidence,
        targets: Sequence[int],
        width: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        net, codes, order = self.layout.arrays, evidence.codes, self.order
        _check_memory(16 * width * len(codes), width * len(codes), "The answer has")
        chosen = np.array(targets, np.int64)
        if question == rows.JOINT:
            others = np.ones(len(order), bool)
            others[chosen] = False
            order = np.concatenate([order[others[order]], chosen[::-1]])
        distinct, back = _distinct_rows(codes) if len(codes) > 1 else (codes, None)
        job = _Job(net, question, chosen, evidence.columns, distinct, evidence.cut)
        answers, logs = _run(job, order, width, _WORK_PER_TRY, _ROWS_PER_CALL)
        if math.isnan(_total(logs)):
            left = np.flatnonzero(np.isnan(logs))
            missing = job.codes[left] == MISSING
            for group in np.split(left, np.flatnonzero(np.diff(missing, axis=0).any(1)) + 1):
                part = job._replace(codes=job.codes[group])
                answers[group], logs[group] = _run_large(part, order, width)
        return (answers, logs) if back is None else (answers[back], logs[back])

    def _impossible(self, evidence: Evidence, row: int) -> NetworkError:
        """The error for a row of probability zero, naming no more cells than it takes."""
        layout, case = self.layout, evidence._replace(codes=evidence.codes[[row]])
        cells = case.codes[0]
        suspects = np.flatnonzero((cells != MISSING) & ~case.cut[case.columns])
        for cell in suspects if len(suspects) <= _MOST_TO_NARROW_DOWN else ():
            code, cells[cell] = cells[cell], MISSING
            try:
                is_needed = self.log_probability(case)[0] > -math.inf
            except NetworkError:  # less evidence can make a larger query
                is_needed = True
            cells[cell] = code if is_needed else MISSING
        known = case.named(layout).items()
        seen, forced = (
            {name: state for name, state in known if case.cut[layout.index[name]] == is_cut}
            for is_cut in (False, True)
        )
        place = "" if evidence.labels is None else f" in row {evidence.labels[row]}"
        return NetworkError(
            f"The evidence{place} is impossible: {seen!s:.2000} has probability zero"
            f"{f' under do={forced}' if forced else ''}. Correct the evidence or the tables."
        )


def _total(logs: np.ndarray) -> float:
    """For a single case, NumPy's sum would take a tenth of a small query's time."""
    return logs.item() if len(logs) == 1 else logs.sum()


def _distinct_rows(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, sorted by their missing cells and then their states, and the way back."""
    keys = np.hstack([codes == MISSING, codes, np.zeros((len(codes), 1), bool)], dtype=np.int32)
    as_bytes = np.ascontiguousarray(keys).view(f"V{4 * keys.shape[1]}").ravel()
    _, first, back = np.unique(as_bytes, return_index=True, return_inverse=True)
    return codes[first], back


def _run(
    job: _Job,
    order: np.ndarray,
    width: int,
    work_limit: float,
    rows_per_call: int,
) -> tuple[np.ndarray, np.ndarray]:
    answers, logs = np.zeros((len(job.codes), width)), np.empty(len(job.codes))
    if len(logs) <= rows_per_call:
        rows.answer_rows(*job, order, work_limit, answers, logs)
        return answers, logs
    for start in range(0, len(logs), rows_per_call):
        part = slice(start, start + rows_per_call)
        piece = job._replace(codes=job.codes[part])
        rows.answer_rows(*piece, order, work_limit, answers[part], logs[part])
    return answers, logs


def _run_large(job: _Job, order: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows with the same cells missing, whose work repays a search for a better plan."""
    plan = _improved(job, job.plan(order))
    if job.question == rows.MARGINALS and (parts := _cheaper_parts(job, plan)):
        return _marginals_in_parts(job, width, parts)
    return _run_checked(job, plan, width)


def _run_checked(job: _Job, plan: Plan, width: int) -> tuple[np.ndarray, np.ndarray]:
    bound = "at least " * (plan.work >= TOO_LARGE)
    _check_memory(_bytes(job, plan), _entries(plan), f"The exact answer needs tables of {bound}")
    return _run(job, plan.order, width, math.inf, math.ceil(_WORK_PER_CALL / (plan.work + 1)))


def _entries(plan: Plan) -> float:
    return max(plan.starts[-1], plan.work if plan.work >= TOO_LARGE else 0)


def _bytes(job: _Job, plan: Plan) -> float:
    return (16.0 if job.question == rows.MARGINALS else 8.0) * _entries(plan)


def _improved(job: _Job, plan: Plan) -> Plan:
    orders = candidate_orders(plan, len(job.targets) if job.question == rows.JOINT else 0)
    for tries in range(_MOST_TRIES):
        # Each further try gains less.
        price = 3**tries * _WORK_PER_TRY * max(len(plan.tables) / 100, 1)
        if plan.work * len(job.codes) < price or not _could_gain(plan):
            break
        plan = min(plan, job.plan(next(orders)), key=_work)
    return plan


def _could_gain(plan: Plan) -> bool:
    """No order does without copying and multiplying each table."""
    return plan.work > 3 * plan.starts[len(plan.tables) + 1]


def _work(plan: Plan) -> float:
    return plan.work


def _cheaper_parts(job: _Job, whole: Plan) -> list[tuple[np.ndarray, np.ndarray]]:
    """Groups of targets, with their orders, that are cheaper to answer apart; maybe none.

    Two children of the same parents join those parents only in a question about both.
    """
    waiting, parts, work = np.zeros(len(whole.order), bool), [], 0.0
    waiting[job.targets] = True
    for target in np.sort(job.targets)[::-1]:
        if not waiting[target]:
            continue
        part = job._replace(targets=np.array([target]))
        plan = _improved(part, part.plan(whole.order))
        if not _fits(_bytes(job, plan)):
            return []
        covered = np.union1d(plan.tables[waiting[plan.tables]], [target])
        waiting[covered] = False
        parts.append((covered, plan.order))
        work += plan.work + _PLANNING_COST * (len(plan.tables) + 200) / len(job.codes)
        if work >= whole.work and whole.work < TOO_LARGE:
            return []
    return parts if len(parts) > 1 else []


def _marginals_in_parts(
    job: _Job, width: int, parts: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    sizes = job.net.sizes
    bounds = itertools.pairwise([0, *sizes[job.targets].cumsum()])
    places = dict(zip(job.targets, itertools.starmap(np.arange, bounds), strict=True))
    answers = np.empty((len(job.codes), width))
    for targets, order in parts:
        columns = np.concatenate([places[target] for target in targets])
        part = job._replace(targets=targets)
        answers[:, columns], logs = _run_checked(part, part.plan(order), len(columns))
    return answers, logs


def _fits(needed: float) -> bool:
    return needed <= _SURELY_FITS or needed <= available_memory()


def _check_memory(needed: float, entries: float, subject: str) -> None:
    if not _fits(needed):
        gigabytes, available = min(needed, 1e300) / 1e9, available_memory()
        raise NetworkError(
            f"{subject.strip()} {min(entries, 1e300):.3g} numbers, or {gigabytes:.3g} GB, but "
            f"{available / 1e9:.3g} GB of memory is free. Ask about fewer variables, or estimate "
            "marginals with likelihood_weighting, which reports its error."
        )
