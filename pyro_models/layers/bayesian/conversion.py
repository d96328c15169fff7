"""Make an existing network Bayesian."""

import copy
import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.modules.batchnorm import _NormBase

from inference.options import suggestion
from pyro_models.layers.base import BayesianLayer
from pyro_models.layers.bayesian import convolution, linear
from pyro_models.layers.bayesian.embedding import EmbeddingReparameterization
from pyro_models.layers.bayesian.initializers import TrainableNormal
from pyro_models.layers.bayesian.priors import NormalPrior, Prior

_REPARAMETERIZATION: dict[type, type] = {
    nn.Linear: linear.LinearReparameterization,
    nn.Conv1d: convolution.Conv1dReparameterization,
    nn.Conv2d: convolution.Conv2dReparameterization,
    nn.Conv3d: convolution.Conv3dReparameterization,
    nn.ConvTranspose2d: convolution.ConvTranspose2dReparameterization,
    nn.Embedding: EmbeddingReparameterization,
}
_FLIPOUT = _REPARAMETERIZATION | {
    nn.Linear: linear.LinearFlipout,
    nn.Conv1d: convolution.Conv1dFlipout,
    nn.Conv2d: convolution.Conv2dFlipout,
    nn.Conv3d: convolution.Conv3dFlipout,
    nn.ConvTranspose2d: convolution.ConvTranspose2dFlipout,
}
_TWINS = {
    "reparameterization": _REPARAMETERIZATION,
    "flipout": _FLIPOUT,
    "local": _FLIPOUT | {nn.Linear: linear.LinearLocalReparameterization},
}
_NORMALISATIONS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def bayesianize(
    net: nn.Module,
    names: str | Iterable[str] | None = None,
    *,
    estimator: str = "flipout",
    prior: str | Prior | Distribution = "weights",
    relative_scale: float = 0.01,
) -> nn.Module:
    """A copy of ``net`` with Bayesian layers whose posterior means are its weights.

    Normalisation layers are frozen: they stay in eval mode, and their parameters are not trained.
    Layers without a Bayesian twin, subclasses among them, remain as they are. Below, s is the root
    mean square of a layer's weights; for a bias, that of the bias if it is larger.

    Args:
        names: The layers or containers to convert, as ``named_modules`` spells them; else all.
        estimator: "flipout", "reparameterization", or "local" (with Flipout for convolutions).
        prior: "weights" for N(the given weights, s^2), "zero" for N(0, s^2), or any prior.
        relative_scale: Posterior standard deviations start at this multiple of s.
    """
    if estimator not in _TWINS:
        raise ValueError(f"estimator must be one of {list(_TWINS)}; got {estimator!r}.")
    if isinstance(prior, str) and prior not in ("weights", "zero"):
        raise ValueError(f"prior must be 'weights', 'zero' or a prior; got {prior!r}.")
    if any(map(nn.parameter.is_lazy, net.parameters())):
        raise ValueError("The network has lazy layers. Call it once, so that they get weights.")
    net, twins = copy.deepcopy(net), _TWINS[estimator]
    owners = Counter(p for module in net.modules() for p in module.parameters(recurse=False))
    for layer, path in _chosen(net, names, twins).items():
        own = dict(layer.named_parameters(recurse=False))
        if "weight" not in own or any(owners[parameter] > 1 for parameter in own.values()):
            raise ValueError(
                f"The weights of layer {path!r} are shared with another layer or computed by a "
                "hook, which a posterior of its own would undo. Leave it out with names=[...]."
            )
        _convert(layer, twins[type(layer)], prior, relative_scale)
    for module in net.modules():
        if isinstance(module, _NORMALISATIONS):
            module.requires_grad_(False).eval()
            vars(module)["train"] = partial(_stay_in_eval_mode, module)
        # Their fused paths read a layer's mean weights and never call it.
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return net


def _chosen(net: nn.Module, names: Any, twins: dict[type, type]) -> dict[nn.Module, str]:
    modules = dict(net.named_modules(remove_duplicate=False))
    names = [""] if names is None else [names] if isinstance(names, str) else list(names)
    chosen = {}
    for name in names:
        if name not in modules:
            hint = suggestion(name, [path for path in modules if path])
            raise ValueError(f"The network has no layer named {name!r}.{hint}")
        within = list(modules[name].named_modules(prefix=name))
        found = {module: path for path, module in within if type(module) in twins}
        if not found and any(isinstance(module, BayesianLayer) for _, module in within):
            raise ValueError(
                f"{repr(name) if name else 'The network'} is Bayesian already. Use it as it is, or "
                "convert the original network."
            )
        if not found:
            raise ValueError(
                f"{repr(name) if name else 'The network'} holds no layer with a Bayesian twin. "
                f"Those are {[kind.__name__ for kind in twins]}."
            )
        chosen.update(found)
    return chosen


def _convert(layer: Any, twin: type, prior: Any, relative_scale: float) -> None:
    # Changing the class keeps every option and hook, and every reference to the layer.
    layer.__class__, layer._initializers = twin, {}
    # A layer that starts at zero has no size of its own to go by.
    weight_size = _root_mean_square(layer.weight) or 1 / math.sqrt(layer.weight[0].numel())
    for name, tensor in list(layer.named_parameters(recurse=False)):
        size, own = max(weight_size, _root_mean_square(tensor)), prior
        if isinstance(prior, str):
            own = NormalPrior(tensor if prior == "weights" else 0.0, size)
        tensor.requires_grad_()
        layer._make_random(name, own, TrainableNormal(scale=relative_scale * size))
    if layer._bounded:
        raise ValueError(
            "Under a prior with bounds the posterior cannot start at the network's weights. "
            "Build such layers directly, with weight_prior=."
        )


def _root_mean_square(tensor: Tensor) -> float:
    return float(tensor.detach().float().square().mean().sqrt())


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return type(module).train(module, False)
