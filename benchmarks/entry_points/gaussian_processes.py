"""Gaussian process layers beside GPyTorch's own models, which here solve exactly, as ours do."""

from collections.abc import Iterator

import gpytorch
import torch
from gpytorch import kernels, variational

from benchmarks.entry_points.case import Case
from benchmarks.entry_points.layers import backward
from pyro_models import layers

FEATURES, INDUCING = 5, 100


class Prior:
    def build(self) -> None:
        self.kernel = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=FEATURES))

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


class Exact(Prior, gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.build()


class Sparse(Prior, gpytorch.models.ApproximateGP):
    def __init__(self, points: torch.Tensor) -> None:
        posterior = variational.CholeskyVariationalDistribution(len(points))
        super().__init__(variational.VariationalStrategy(self, points, posterior))
        self.build()


def exact_gp(scale: int) -> Iterator[Case]:
    x, new = torch.randn(2, 15 * scale, FEATURES, dtype=torch.float64)
    y, size = x[:, :1].sin(), f"{len(x):,} rows"
    ours, theirs = layers.GaussianProcess(FEATURES).double(), Exact(x, y[:, 0]).double()
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(theirs.likelihood, theirs)

    @torch.no_grad()
    def predict() -> object:
        ours.condition(x, y)
        return ours.predict(new).stddev

    @torch.no_grad()
    def peer_predict() -> object:
        return theirs.train().eval()(new).stddev  # train() drops its factorisation

    with gpytorch.settings.fast_computations(False, False, False):
        mine = backward(ours.log_marginal_likelihood, x, y)
        peer = backward(lambda: evidence(theirs(x), y[:, 0]))
        yield Case("GaussianProcess, evidence", size, mine, "GPyTorch", peer)
        yield Case("GaussianProcess.predict", size, predict, "GPyTorch", peer_predict)


def sparse_gp(scale: int) -> Iterator[Case]:
    x, points = torch.randn(32 * scale, FEATURES), torch.randn(INDUCING, FEATURES)
    ours = layers.SparseGaussianProcess(FEATURES, 1, INDUCING, inducing_points=points)
    theirs, size = Sparse(points), f"{len(x):,} rows"

    def peer_loss() -> torch.Tensor:
        marginals = theirs(x)
        draw = marginals.mean + marginals.stddev * torch.randn(len(x))
        return draw.sum() + theirs.variational_strategy.kl_divergence()

    mine = backward(lambda: ours(x).sum() + layers.kl_divergence(ours))
    yield Case("SparseGaussianProcess, with KL", size, mine, "GPyTorch", backward(peer_loss))
    mine = torch.no_grad()(lambda: ours.eval().predict(x).stddev)
    peer = torch.no_grad()(lambda: theirs.eval()(x).stddev)
    yield Case("SparseGaussianProcess.predict", size, mine, "GPyTorch", peer)


GROUPS = exact_gp, sparse_gp
