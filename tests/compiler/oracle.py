"""Compares compiled code with torch's value and autograd, at points it was not compiled at."""

import numpy as np
import torch

from inference.compiler import compile_density


def points(size, count, seed=0, spread=1.0):
    generator = torch.Generator().manual_seed(seed)
    return list(spread * torch.randn(count, size, dtype=torch.float64, generator=generator))


def by_torch(function, point):
    point = point.clone().requires_grad_()
    value = function(point)
    if not value.requires_grad:
        return value.item(), np.zeros(len(point))
    return value.item(), torch.autograd.grad(value, point, materialize_grads=True)[0].numpy()


def assert_matches(compiled, function, point, tolerance=1e-10):
    value, gradient = compiled.value_and_gradient(point.numpy())
    expected_value, expected_gradient = by_torch(function, point)
    assert np.isfinite(expected_value)
    assert np.isfinite(expected_gradient).all()
    np.testing.assert_allclose(value, expected_value, rtol=tolerance, atol=tolerance)
    scale = 1 + np.abs(expected_gradient).max()
    np.testing.assert_allclose(gradient, expected_gradient, rtol=0, atol=tolerance * scale)


def check(function, size, tolerance=1e-10, spread=1.0):
    first, *others = points(size, 3, spread=spread)
    compiled = compile_density(function, [first])
    for point in others:
        assert_matches(compiled, function, point, tolerance)
    return compiled


def mixed(result):
    """A scalar to which every element of a result contributes differently and not linearly."""
    if not isinstance(result, torch.Tensor):
        return sum(mixed(part) * (k + 1) for k, part in enumerate(result))
    weights = torch.arange(result.numel(), dtype=torch.float64).add(1).cos().reshape(result.shape)
    return (weights * result + 0.01 * result * result).sum()
