"""How a model is refused, and which of its exceptions only mean zero density."""

import traceback
from collections.abc import Iterable, Mapping

import torch

from inference.options import did_you_mean, listed


class ModelError(ValueError):
    """A model, its data or a request about it cannot give a right answer."""


class UnseenSite(ModelError):
    """A run met an observed site in a branch that the inspection did not take."""

    def __init__(self, name: str, values: Mapping[str, torch.Tensor]) -> None:
        super().__init__(f"Site {name!r} exists in some draws only. Move it out of its branch.")
        self.name, self.values = name, values


def check_names(given: Iterable[str], known: Iterable[str], what: str) -> list[str]:
    """`given`, one name or several, as a list of `known` names; `what` says where it came from."""
    names = dict.fromkeys(known)
    given = [given] if isinstance(given, str) else list(given)
    for name in given:
        if name not in names:
            raise ModelError(
                f"Unknown name {name!r} in {what}.{did_you_mean(name, names)} "
                f"Valid names: {listed(names) or 'none'}."
            )
    return given


def is_rejection(error: BaseException) -> bool:
    """Whether `error` says that a point has zero density, as opposed to a fault in the model."""
    # linear_operator's errors are matched by name so that GPyTorch need not be imported.
    if isinstance(error, torch.linalg.LinAlgError) or type(error).__name__ in (
        "NotPSDError",
        "NanError",
    ):
        return True
    if type(error) is not ValueError or error.__traceback__ is None:
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    return module.startswith(("torch.distributions", "pyro.distributions")) and not any(
        word in str(error).partition("\n")[0] for word in ("broadcast", "must match", "Either")
    )


def first_index(flags: torch.Tensor) -> tuple[int, ...]:
    """The index of the first true entry."""
    return tuple(flags.nonzero()[0].tolist())


def at_index(index: tuple[int, ...]) -> str:
    """' at index [2, 0]', or nothing for a scalar."""
    return f" at index {list(index)}" if index else ""
