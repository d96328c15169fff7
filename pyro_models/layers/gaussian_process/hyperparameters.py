"""GPyTorch's priors as Pyro distributions, and their values as raw parameters."""

from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from inference.program.constraints import bounds, entrywise

_FAMILIES = ("Normal", "LogNormal", "HalfNormal", "HalfCauchy", "Gamma", "Uniform")


@dataclass(frozen=True)
class Hyperparameter:
    """A parameter of a GPyTorch module that has a prior on its natural scale."""

    name: str
    module: Any
    raw_name: str
    gpytorch_prior: Any

    @property
    def constraint(self) -> Any:
        return self.module.constraint_for_parameter_name(self.raw_name)

    def value(self) -> Tensor:
        raw = getattr(self.module, self.raw_name)
        return raw if self.constraint is None else self.constraint.transform(raw)

    def to_raw(self, value: Tensor) -> Tensor:
        shape = getattr(self.module, self.raw_name).shape
        if value.numel() != shape.numel():
            raise ValueError(
                f"The hyperparameter {self.name!r} has shape {tuple(shape)}; got "
                f"{tuple(value.shape)}. A kernel takes one draw at a time: do not vectorise "
                "particles or predictions."
            )
        value = value.reshape(shape).double()
        return value if self.constraint is None else self.constraint.inverse_transform(value)

    def prior(self) -> dist.TorchDistribution:
        """The prior, as one event of the parameter's shape."""
        raw, family = getattr(self.module, self.raw_name), _family(self.gpytorch_prior)
        arguments = {
            # Transformed priors hide their buffers, the only copies that follow load_state_dict.
            name: getattr(self.gpytorch_prior, f"_buffered_{name}")
            if hasattr(self.gpytorch_prior, f"_buffered_{name}")
            else getattr(self.gpytorch_prior, name)
            for name in (("low", "high") if family is dist.Uniform else family.arg_constraints)
        }
        arguments = {name: value.to(raw).expand(raw.shape) for name, value in arguments.items()}
        return family(**arguments).to_event()


def find_hyperparameters(root: nn.Module) -> list[Hyperparameter]:
    """The parameters with priors in the GPyTorch modules under ``root``, named by their paths."""
    found = []
    for path, module in root.named_modules():
        for label, (prior, *_) in vars(module).get("_priors", {}).items():
            raw_name = _raw_name(module, label)
            name = f"{path}.{(raw_name or label).removeprefix('raw_')}"
            if raw_name is None or _family(prior) is None or prior._transform is not None:
                raise ValueError(_unsupported(name, prior))
            found.append(Hyperparameter(name, module, raw_name, prior))
    return found


@torch.no_grad()
def check_hyperparameters(root: nn.Module) -> None:
    """Refuse a prior that is not about its parameter, or that gives weight to forbidden values.

    A parameter outside the bounds of its uniform prior is moved to their middle.
    """
    for item in find_hyperparameters(root):
        closure = next(c for p, c, _ in item.module._priors.values() if p is item.gpytorch_prior)
        if not torch.equal(closure(item.module).flatten(), item.value().flatten()):
            raise ValueError(_unsupported(item.name, item.gpytorch_prior))
        support = entrywise(item.prior().support)
        lower, upper = map(torch.as_tensor, bounds(support))
        if item.constraint is not None and not all(map(item.constraint.check, (lower, upper))):
            raise ValueError(
                f"The {type(item.gpytorch_prior).__name__} on {item.name!r} allows values that its "
                f"constraint {item.constraint} forbids. Use a LogNormalPrior or GammaPrior for a "
                "positive value, and a UniformPrior for an interval."
            )
        if upper.isfinite().all() and not support.check(item.value()).all():
            getattr(item.module, item.raw_name).copy_(item.to_raw((lower + upper) / 2))


def _raw_name(module: nn.Module, label: str) -> str | None:
    stem = label.removesuffix("_prior")
    # ConstantMean files the prior of its constant as "mean_prior".
    candidates = (f"raw_{stem}", stem, "raw_constant" if stem == "mean" else None)
    return next((name for name in candidates if name in module._parameters), None)


def _family(prior: Any) -> Any:
    name = type(prior).__name__.removesuffix("Prior")
    return getattr(dist, name) if name in _FAMILIES else None


def _unsupported(name: str, prior: Any) -> str:
    return (
        f"Cannot make a Pyro site of the {type(prior).__name__} on {name!r}. Put one of "
        f"{', '.join(family + 'Prior' for family in _FAMILIES)} directly on a parameter, with no "
        "transform, as in RBFKernel(lengthscale_prior=GammaPrior(2.0, 1.0))."
    )
