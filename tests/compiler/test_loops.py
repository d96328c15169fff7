"""Python loops: right for any shape of loop, and of a size that does not grow with their length."""

import pytest
import torch
from torch.distributions import Normal

from inference.compiler.ir.graph import topological
from inference.compiler.optimize.roll import roll
from inference.compiler.record import record
from tests.compiler.oracle import check, mixed, points


def series(steps):
    return torch.arange(float(steps)).mul(0.7).sin()


def independent(q, steps):
    return torch.stack(
        [Normal(q[t % 5], q[6].exp()).log_prob(y) for t, y in enumerate(series(steps))]
    ).sum()


def running_total(q, steps):
    total, level = 0.0, q[0]
    for y in series(steps):
        total = total + Normal(level, q[1].exp()).log_prob(y)
        level = q[2].tanh() * level + q[3] * y
    return total


def in_place(q, steps):
    x = torch.zeros(steps, 2)
    x[0] = q[:2]
    for t in range(1, steps):
        x[t] = (q[2:6].reshape(2, 2) @ x[t - 1].clone()).tanh()
        x[t, 0] += q[6] * series(steps)[t]
    return mixed(x)


def seasonal(q, steps):
    values = list(q[:4])
    for y in series(steps):
        values.append(0.5 * q[4].tanh() * values[-1] + 0.4 * values[-4] + y)
    return mixed(torch.stack(values))


def nested(q, steps):
    forward, table = list(q[:2]), q[2:6].reshape(2, 2)
    for y in series(steps):
        forward = [
            torch.stack([forward[j] + table[j, k] for j in range(2)]).logsumexp(0) - (y - q[k]) ** 2
            for k in range(2)
        ]
    return forward[0] + forward[1]


def kalman(q, steps):
    mean, covariance, total = q[:2], torch.eye(2), 0.0
    move = q[2:6].reshape(2, 2).tanh() / 2
    for y in series(2 * steps).reshape(steps, 2):
        mean, covariance = move @ mean, move @ covariance @ move.T + torch.eye(2)
        spread = covariance + q[6].exp() * torch.eye(2)
        total = total + torch.distributions.MultivariateNormal(mean, spread).log_prob(y)
        gain = torch.linalg.solve(spread, covariance).T
        mean, covariance = mean + gain @ (y - mean), covariance - gain @ covariance
    return total


def recurrent_network(q, steps):
    weights = (q[:, None] * series(20)).T @ (q[:, None] + series(20)).cos() / 9
    hidden = torch.zeros(20)
    for y in series(steps):
        hidden = (weights @ hidden + y).tanh()
    return mixed(hidden)


def two_passes(q, steps):
    def smooth(values):
        result = [values[0]]
        for value in values[1:]:
            result.append(q[0].sigmoid() * result[-1] + value)
        return result

    return mixed(torch.stack(smooth(smooth(list(series(steps) * q[1]))[::-1])))


def branches_on_data(q, steps):
    level = q[0]
    for y in series(steps):
        level = level.sin() * q[1] if y > 0 else level + q[2] * y
    return level


def growing(q, steps):
    values = q[:1]
    for _ in range(steps):
        values = torch.cat([values, (values.mean(0, keepdim=True) * q[1]).cos()])
    return mixed(values)


REGULAR = [
    independent,
    running_total,
    in_place,
    seasonal,
    nested,
    kalman,
    recurrent_network,
    two_passes,
]


@pytest.mark.parametrize("steps", [9, 40])
@pytest.mark.parametrize("loop", [*REGULAR, branches_on_data, growing])
def test_value_and_gradient(loop, steps):
    check(lambda q: loop(q, steps), 7)


@pytest.mark.parametrize("loop", REGULAR)
def test_the_work_left_does_not_grow_with_the_loop(loop):
    def operations(steps):
        recording = record(lambda q: {"value": loop(q, steps)}, *points(7, 1))
        nodes = topological(roll([recording.outputs["value"]]))
        return sum(node.op not in ("take", "const") for node in nodes)

    assert operations(90) <= operations(30)


def test_a_long_irregular_loop_is_split_into_functions():
    signs = torch.randn(700)

    def loop(q):
        level = q[0]
        for sign in signs:
            level = (level * q[1]).sin() if sign > 0 else (level + q[2] * sign).tanh()
            level = level + q[0]
        return level

    check(loop, 3, spread=0.3)
