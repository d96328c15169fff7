"""Layers that stand where those of ``torch.nn`` would, and that run inside Pyro programs."""

from typing import TYPE_CHECKING, Any

from inference import collector
from pyro_models.layers.annealing import KLAnnealing
from pyro_models.layers.base import BayesianLayer, Draw
from pyro_models.layers.bayesian.conversion import bayesianize
from pyro_models.layers.bayesian.convolution import (
    Conv1dFlipout,
    Conv1dReparameterization,
    Conv2dFlipout,
    Conv2dReparameterization,
    Conv3dFlipout,
    Conv3dReparameterization,
    ConvTranspose2dFlipout,
    ConvTranspose2dReparameterization,
)
from pyro_models.layers.bayesian.embedding import EmbeddingReparameterization
from pyro_models.layers.bayesian.initializers import (
    TrainableDeterministic,
    TrainableGlorotNormal,
    TrainableHeNormal,
    TrainableNormal,
)
from pyro_models.layers.bayesian.linear import (
    LinearFlipout,
    LinearLocalReparameterization,
    LinearReparameterization,
)
from pyro_models.layers.bayesian.priors import HorseshoePrior, NormalPrior, ScaleMixturePrior
from pyro_models.layers.discrete import (
    DifferentiableOneHotCategorical,
    DiscreteAutoregressiveFlow,
    DiscreteBipartiteFlow,
    TrainableCategorical,
)
from pyro_models.layers.programs import kl_divergence, sample_posterior, sample_prior
from pyro_models.layers.reversible.autoregressive import AffineAutoregressive, SplineAutoregressive
from pyro_models.layers.reversible.base import Reversible
from pyro_models.layers.reversible.containers import Reverse, ReversibleSequential, as_layer
from pyro_models.layers.reversible.coupling import AffineCoupling, SplineCoupling
from pyro_models.layers.reversible.distribution import FlowDistribution
from pyro_models.layers.reversible.elementwise import ActNorm, Affine, Exp, Sigmoid, Softplus, Tanh
from pyro_models.layers.reversible.made import MADE
from pyro_models.layers.reversible.permutation import Permute
from pyro_models.layers.stochastic import (
    Bernoulli,
    Categorical,
    MixtureLogistic,
    Normal,
    Poisson,
    StochasticOutput,
)

if TYPE_CHECKING:
    from pyro_models.layers.gaussian_process import GaussianProcess, SparseGaussianProcess

__all__ = [
    "MADE",
    "ActNorm",
    "Affine",
    "AffineAutoregressive",
    "AffineCoupling",
    "BayesianLayer",
    "Bernoulli",
    "Categorical",
    "Conv1dFlipout",
    "Conv1dReparameterization",
    "Conv2dFlipout",
    "Conv2dReparameterization",
    "Conv3dFlipout",
    "Conv3dReparameterization",
    "ConvTranspose2dFlipout",
    "ConvTranspose2dReparameterization",
    "DifferentiableOneHotCategorical",
    "DiscreteAutoregressiveFlow",
    "DiscreteBipartiteFlow",
    "Draw",
    "EmbeddingReparameterization",
    "Exp",
    "FlowDistribution",
    "GaussianProcess",
    "HorseshoePrior",
    "KLAnnealing",
    "LinearFlipout",
    "LinearLocalReparameterization",
    "LinearReparameterization",
    "MixtureLogistic",
    "Normal",
    "NormalPrior",
    "Permute",
    "Poisson",
    "Reverse",
    "Reversible",
    "ReversibleSequential",
    "ScaleMixturePrior",
    "Sigmoid",
    "Softplus",
    "SparseGaussianProcess",
    "SplineAutoregressive",
    "SplineCoupling",
    "StochasticOutput",
    "Tanh",
    "TrainableCategorical",
    "TrainableDeterministic",
    "TrainableGlorotNormal",
    "TrainableHeNormal",
    "TrainableNormal",
    "as_layer",
    "bayesianize",
    "kl_divergence",
    "sample_posterior",
    "sample_prior",
]


if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        # The names that are not yet defined need GPyTorch, which is slow to load.
        if name in __all__:
            return getattr(collector.load(f"{__name__}.gaussian_process"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
