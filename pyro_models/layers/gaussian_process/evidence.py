"""Maximise an exact marginal likelihood by L-BFGS."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from inference.collector import load
from pyro_models.layers.gaussian_process import algebra

# Gives the noisy covariance (1 or units, rows, rows), the residuals (units, rows) and a penalty.
Problem = Callable[[], tuple[Tensor, Tensor, Tensor]]


def maximise_evidence(problem: Problem, parameters: list[nn.Parameter], steps: int) -> None:
    """Move ``parameters`` to the best point found, even if the search is interrupted."""
    if not parameters:
        return
    sizes = [parameter.numel() for parameter in parameters]
    best_point = _flatten(parameters)
    best_loss = first_loss = loss_and_gradient(problem, parameters)[0]

    @torch.no_grad()
    def assign(point: np.ndarray) -> None:
        for parameter, piece in zip(parameters, torch.from_numpy(point).split(sizes), strict=True):
            parameter.copy_(piece.view_as(parameter))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best_loss, best_point
        assign(point)
        try:
            loss, gradient = loss_and_gradient(problem, parameters)
        except (torch.linalg.LinAlgError, ValueError):
            loss, gradient = np.nan, point
        if not np.isfinite(loss) or not np.isfinite(gradient).all():
            # Infinity would end SciPy's line search; a poor finite value shortens the step.
            return first_loss + 1, np.zeros_like(point)
        if loss < best_loss:
            best_loss, best_point = loss, point.copy()
        return loss, gradient

    try:
        options = {"maxiter": steps, "maxcor": 30, "ftol": 1e-8}
        load("scipy.optimize").minimize(
            objective, best_point, jac=True, method="L-BFGS-B", options=options
        )
    finally:
        assign(best_point)


@torch.enable_grad()
def loss_and_gradient(problem: Problem, parameters: list[nn.Parameter]) -> tuple[float, np.ndarray]:
    """The negative log marginal likelihood plus the penalty, per value and up to a constant.

    With ``a = K^-1 r`` its gradient is ``a`` for the residuals and ``(K^-1 - a a^T) / 2`` for the
    covariance (Rasmussen and Williams 2006, eq. 5.9), which is far cheaper than differentiating
    the Cholesky factorisation.
    """
    covariance, residual, penalty = problem()
    with torch.no_grad():
        factor = torch.linalg.cholesky(covariance)
        sharing = len(residual) // len(factor)
        precision = torch.cholesky_inverse(factor)
        solved = algebra.project(residual, precision)
        half_log_det = factor.diagonal(dim1=-2, dim2=-1).log().sum()
        loss = algebra.whiten(factor, residual).square().sum() / 2 + sharing * half_log_det
        grouped = solved.reshape(len(factor), sharing, -1)
        slope = precision.baddbmm_(grouped.mT, grouped, beta=sharing / 2, alpha=-0.5)
    linearised = (slope * covariance).sum() + (solved * residual).sum() + penalty
    gradients = torch.autograd.grad(linearised, parameters, materialize_grads=True)
    return (loss + penalty).item() / residual.numel(), _flatten(gradients) / residual.numel()


def _flatten(tensors: list[nn.Parameter] | tuple[Tensor, ...]) -> np.ndarray:
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors]).cpu().numpy()
