"""Find the weights of neural network layers, which want smaller steps than other parameters."""

from collections.abc import Iterable

from pyro.infer.autoguide import AutoContinuous
from torch import Tensor, nn

from inference.variational.joint_normal import JointNormal

_CONTAINERS = ("torch.nn.modules.module", "torch.nn.modules.container", "torch.nn.modules.lazy")


def layer_weights(modules: Iterable[nn.Module]) -> set[Tensor]:
    """The parameters of the ``torch.nn`` layers, and their subclasses, within ``modules``.

    The biases of an autoguide's flow are left out: they are its locations and scales. So is all of
    a ``JointNormal``, which has steps of its own.
    """
    parts = [module for root in modules for module in root.modules()]
    flows = (module for module in parts if isinstance(module, AutoContinuous))
    biases: set[Tensor] = {
        parameter for flow in flows for parameter in flow.parameters() if parameter.dim() < 2
    }
    weights: set[Tensor] = {
        parameter
        for module in parts
        if any(
            base.__module__.startswith("torch.nn.modules") and base.__module__ not in _CONTAINERS
            for base in type(module).__mro__
        )
        for parameter in module.parameters(recurse=False)
    }
    normals = (module for module in parts if isinstance(module, JointNormal))
    return weights - biases - {weight for normal in normals for weight in normal.flow_weights()}
