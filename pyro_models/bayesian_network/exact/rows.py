"""Answering one kind of question for many rows of evidence, in one native call."""

import numpy as np

from pyro_models.bayesian_network.exact import passes
from pyro_models.bayesian_network.exact.loops import LOG_MAX, LOG_SUM, SUM
from pyro_models.bayesian_network.exact.passes import Workspace
from pyro_models.bayesian_network.exact.planning import Plan, make_plan
from pyro_models.bayesian_network.exact.pruning import native, needed_tables
from pyro_models.bayesian_network.layout import Arrays

MARGINALS, JOINT, PROBABILITY, MOST_PROBABLE = range(4)
TOO_SMALL_TO_REORDER = 5e3


@native
def plan_row(
    net: Arrays,
    question: int,
    targets: np.ndarray,
    columns: np.ndarray,
    row: np.ndarray,
    cut: np.ndarray,
    order: np.ndarray,
) -> Plan:
    """The plan for rows with the same cells missing. A joint's targets must end ``order``."""
    seen = np.zeros(len(order), np.bool_)
    for column in range(len(columns)):
        seen[columns[column]] = row[column] >= 0
    tables = needed_tables(net, seen, cut, targets, question in (MARGINALS, JOINT))
    return make_plan(net, tables, seen, order, len(targets) if question == JOINT else 0)


@native
def answer_rows(
    net: Arrays,
    question: int,
    targets: np.ndarray,
    columns: np.ndarray,
    codes: np.ndarray,
    cut: np.ndarray,
    order: np.ndarray,
    work_limit: float,
    answers: np.ndarray,
    logs: np.ndarray,
) -> None:
    """Fill in ``answers``, zero at first, and the log-probability of each row.

    Neighbouring rows with the same cells missing share a plan and every factor that they agree
    on. Where their work would pass ``work_limit``, the log is NaN and nothing is computed.
    """
    states, end = np.empty(len(order), np.int64), 0
    while end < len(codes):
        start, end = end, _end_of_pattern(codes, end)
        plan = plan_row(net, question, targets, columns, codes[start], cut, order)
        if plan.work > TOO_SMALL_TO_REORDER and plan.work * (end - start) > work_limit:
            logs[start:end] = np.nan
            continue
        space = passes.make_workspace(plan, question == MARGINALS)
        wanted = _wanted_factors(plan, targets)
        operation = LOG_MAX if question == MOST_PROBABLE else SUM
        for row in range(start, end):
            states[:] = -1
            for column in range(len(columns)):
                states[columns[column]] = codes[row, column]
            while not passes.upward(net, plan, space, states, operation):
                operation, space.slices[:] = LOG_SUM, -1
            logs[row] = _log_total(plan, space, operation)
            if logs[row] == -np.inf or question == PROBABILITY:
                continue
            if question == MARGINALS:
                passes.downward(plan, space, wanted, operation)
                _write_marginals(net, plan, space, states, targets, answers[row])
            elif question == JOINT:
                _write_joint(net, plan, space, states, targets, operation, logs[row], answers[row])
            else:
                passes.best_states(plan, space, states)
                for variable in range(len(states)):
                    answers[row, variable] = max(states[variable], 0)


@native
def _end_of_pattern(codes: np.ndarray, start: int) -> int:
    for row in range(start + 1, len(codes)):
        for column in range(codes.shape[1]):
            if (codes[row, column] < 0) != (codes[start, column] < 0):
                return row
    return len(codes)


@native
def _wanted_factors(plan: Plan, targets: np.ndarray) -> np.ndarray:
    """The targets' homes, and the factors between those and the root."""
    wanted = np.zeros(len(plan.widths), np.bool_)
    for target in targets:
        wanted[plan.homes[plan.positions[target]]] = True
    wanted[0] = False
    for factor in range(len(plan.tables) + 1, len(wanted)):
        wanted[factor] |= wanted[plan.operands[factor, 0]] or wanted[plan.operands[factor, 1]]
    return wanted


@native
def _log_total(plan: Plan, space: Workspace, operation: int) -> float:
    """The logarithm of the sum of the root factor, with all rescaling undone."""
    total = 0.0 if operation == SUM else -np.inf
    for value in space.values[plan.starts[-2] :]:
        total = total + value if operation == SUM else np.logaddexp(total, value)
    if operation != SUM:
        return total
    total = np.log(total)
    for scale in space.scales:
        if scale != 1:
            total -= np.log(scale)
    return total


@native
def _write_marginals(
    net: Arrays,
    plan: Plan,
    space: Workspace,
    states: np.ndarray,
    targets: np.ndarray,
    answer: np.ndarray,
) -> None:
    start = 0
    for target in targets:
        size = net.sizes[target]
        if states[target] >= 0 or size == 1:
            answer[start + max(states[target], 0)] = 1.0
        else:
            passes.read_marginal(plan, space, plan.positions[target], answer[start : start + size])
        start += size


@native
def _write_joint(
    net: Arrays,
    plan: Plan,
    space: Workspace,
    states: np.ndarray,
    targets: np.ndarray,
    operation: int,
    log_total: float,
    answer: np.ndarray,
) -> None:
    """The root factor holds the unseen targets, with the last changing fastest."""
    root, total = space.values[plan.starts[-2] :], 0.0
    for value in root:
        total += value
    for entry in range(len(root)):
        rest, place, stride = entry, 0, 1
        for target in targets[::-1]:
            state = states[target]
            if state < 0:
                rest, state = divmod(rest, net.sizes[target])
            place, stride = place + state * stride, stride * net.sizes[target]
        answer[place] = root[entry] / total if operation == SUM else np.exp(root[entry] - log_total)
