"""Seeded random programs against torch."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from inference.compiler import compile_density, compile_function
from inference.compiler.emit import machine
from tests.compiler.oracle import assert_matches, by_torch, mixed, points

SIZES = [1, 2, 3, 5, 8, 13, 33, 70]
UNARY = [
    torch.tanh,
    torch.sin,
    torch.neg,
    torch.sigmoid,
    torch.square,
    F.softplus,
    F.logsigmoid,
    lambda x: x.sin().exp(),
    lambda x: (1 + x * x).log(),
    lambda x: (1 + x.abs()).sqrt(),
    lambda x: (2 + x.tanh()).lgamma(),
    lambda x: x.clamp(-0.71, 0.93),
    lambda x: 0.3 * x + 1,
]
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.logaddexp,
    lambda a, b: a / (1 + b * b),
    lambda a, b: (a - b) ** 2,
    lambda a, b: torch.where(a > 0.123, b, a),
]
ALONG = [
    lambda x, d: x.sum(d),
    lambda x, d: x.mean(d, keepdim=True),
    lambda x, d: x.logsumexp(d, keepdim=True),
    lambda x, d: x.amax(d),
    lambda x, d: x.softmax(d),
    lambda x, d: x.cumsum(d) / 3,
    lambda x, d: x.flip(d),
    lambda x, d: x.transpose(d, -1),
    lambda x, d: x.select(d, -1),
    lambda x, d: x.unsqueeze(d),
    lambda x, d: x.narrow(d, x.shape[d] // 2, (x.shape[d] + 1) // 2),
]


def random_step(rng, values):
    """One operation on earlier values, as a function that can be run again."""
    i = rng.choice([len(values) - 1, rng.randrange(len(values))])
    x, j = values[i], rng.randrange(len(values))
    kind = rng.choice(["unary", "binary", "binary", "data", "along", "along", "index", "other"])
    binary, unary = rng.choice(BINARY), rng.choice(UNARY)
    if kind == "binary":
        return lambda v: binary(v[i], v[j])
    if kind == "data":
        shape = [rng.choice([1, size]) if size > 1 else rng.choice(SIZES) for size in (1, *x.shape)]
        data = torch.randn(shape[rng.randrange(2) :]).round(decimals=rng.choice([0, 6]))
        return lambda v: binary(v[i], data)
    if kind == "unary" or not x.dim():
        return lambda v: unary(v[i])
    dim = rng.randrange(x.dim())
    if kind == "along":
        along = rng.choice(ALONG)
        return lambda v: along(v[i], dim)
    index = torch.randint(x.shape[dim], (rng.choice(SIZES),))
    if kind == "index":
        return lambda v: v[i].index_select(dim, index)
    matrix = torch.randn(x.shape[-1], rng.choice(SIZES)) / 3
    steps = rng.choice([3, 12])

    def write(v):
        result = v[i].clone()
        result.select(dim, 0).copy_(unary(v[i].select(dim, -1)))
        return result

    def loop(v):
        states = [v[i], unary(v[i])]
        for step in range(steps):
            states.append(binary(states[-1], states[-2] * 0.1 * step).tanh())
        return states[-1] if steps > 3 and dim else torch.stack(states).mean(0)

    return rng.choice(
        [
            write,
            loop,
            lambda v: v[i] @ matrix,
            lambda v: v[i].reshape(-1),
            lambda v: torch.cat([v[i], unary(v[i])], dim),
            lambda v: torch.stack([v[i], unary(v[i])], dim),
        ]
    )


def random_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    a, b = rng.choice(SIZES), rng.choice(SIZES[:6])
    size, steps = a * b + a + b + 1, []

    def inputs(q):
        matrix, column, row, scalar = q.split([a * b, a, b, 1])
        return [scalar[0], row, column[:, None], matrix.reshape(a, b)]

    values = inputs(torch.randn(size))
    while len(steps) < 14:
        step = random_step(rng, values)
        try:
            value = step(values)
        except RuntimeError:  # The shapes do not broadcast.
            continue
        if value.numel() <= 3000 and value.dim() <= 4:
            steps.append(step)
            values.append(value)

    def program(q):
        values = inputs(q)
        for step in steps:
            values.append(step(values))
        return values[-4:]

    return program, size


@pytest.mark.parametrize("seed", range(60))
def test_value_and_gradient(seed):
    program, size = random_program(seed)

    def density(q):
        first, *others = program(q)
        return mixed(first) + sum(value.sum() for value in others)

    first, ordinary, extreme = points(size, 3, seed)
    compiled = compile_density(density, [first])
    assert_matches(compiled, density, ordinary, 1e-9)
    # Saturated functions make ties, where gradients are a convention, so only values compare.
    expected, _ = by_torch(density, 40 * extreme)
    found, _ = compiled.value_and_gradient(40 * extreme.numpy())
    np.testing.assert_allclose(found, expected, 1e-7)


@pytest.mark.parametrize("seed", range(60, 90))
def test_nan_infinities_and_extremes_go_where_torch_sends_them(seed):
    program, size = random_program(seed)

    def outputs(q):
        return {str(k): value for k, value in enumerate(program(q))}

    draws = torch.stack(points(size, 8, seed))
    for draw, odd in zip(draws[1:], [np.nan, np.inf, -np.inf, 0.0, 1e-310, 800], strict=False):
        draw[torch.randint(size, (2,))] = odd
    found = compile_function(outputs, draws[0]).map(draws)
    for k, draw in enumerate(draws):
        for name, expected in outputs(draw).items():
            # BLAS may turn an infinity into NaN, so the two count as one.
            ours, theirs = (
                np.where(np.isfinite(x), x, np.nan) for x in (found[name][k], expected.numpy())
            )
            np.testing.assert_allclose(ours, theirs, 1e-7, 1e-7)


@pytest.mark.parametrize("lanes", [2, 4, 8])
@pytest.mark.parametrize("seed", range(90, 96))
def test_every_register_width(seed, lanes, monkeypatch):
    monkeypatch.setattr(machine, "simd_lanes", lambda: lanes)
    test_value_and_gradient(seed)
