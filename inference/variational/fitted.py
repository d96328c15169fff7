"""The result of a variational fit."""

import copy
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.options import check_count
from inference.program import PYRO_LOCK
from inference.results.categories import (
    Categories,
    categorical_arguments,
    check_codes,
    check_label_order,
)
from inference.variational.diagnosis import Diagnosis, Weights, diagnose
from inference.variational.drawing import draw_posterior
from inference.variational.pair import Pair
from inference.variational.row_binding import RowBinding
from inference.variational.rows import Batch
from inference.variational.storage import read_fit, restore_parameters, write_fit
from inference.variational.weighing import draw_weights


class Fit:
    """A trained guide. Later training of the same modules does not change it.

    Attributes:
        losses: The negative ELBO of the whole data set at each step, shape ``(steps,)``.
        validation_losses: That of the validation rows at each evaluation, on the same scale.
        backend: ``"native"`` if compiled code took the steps, and otherwise ``"torch"``.
    """

    def __init__(self, pair: Pair, binding: RowBinding, data: Batch | None = None) -> None:
        self.losses: np.ndarray = np.empty(0)
        self.validation_losses: np.ndarray = np.empty(0)
        self.backend = "torch"
        self._stopped_by_itself = False
        self._categories: Categories = {}
        self._pair, self._binding, self._data = pair, binding, data

    def __repr__(self) -> str:
        loss = f", loss={self.losses[-100:].mean():.6g}" if len(self.losses) else ""
        return f"Fit(steps={len(self.losses)}{loss})"

    @property
    def model(self) -> Callable:
        """The model that was fitted."""
        return self._pair.given_model

    @property
    def guide(self) -> Callable:
        """The guide that was given, or the automatic one. Call it within :meth:`scope`."""
        return self._pair.given_guide

    @property
    def params(self) -> dict[str, Tensor]:
        """Copies of what ``pyro.param`` learned, by name, on the natural scale."""
        return self._pair.parameters.constrained()

    def scope(self) -> AbstractContextManager[None]:
        """A context in which plain Pyro code, such as ``Predictive``, sees the parameters."""
        return self._pair.parameters.scope()

    def sample(
        self,
        *args: Any,
        draws: int = 1000,
        keep: Sequence[str] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> Any:
        """An ArviZ result with the latent and deterministic sites, each ``(1, draws, *shape)``.

        It carries :attr:`params`. New arguments run an amortised guide on new rows; with none,
        those of the fit are used. ``keep`` names the sites to store, and ``coords`` and
        ``dims`` label the axes as in ``inference.sample``.
        """
        draws = check_count("draws", draws)
        if not args and kwargs is None:
            args, kwargs = self._own_arguments()
        check_codes(categorical_arguments(self.model, args, kwargs), self._categories)
        check_label_order(self._categories, coords)
        with PYRO_LOCK:
            batch = self._pair.arguments(args, kwargs)
            self._binding.check(batch)
            return draw_posterior(
                copy.copy(self._pair),
                batch,
                draws,
                keep,
                seed,
                coords=coords,
                dims=dims,
                categories=self._categories,
            )

    def diagnose(
        self,
        *args: Any,
        draws: int = 2000,
        kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> Diagnosis:
        """Whether the loss has settled, the guide's Pareto k-hat, and what to try next.

        The arguments are as for :meth:`sample`. ``draws`` from the guide estimate k-hat.
        """
        draws = check_count("draws", draws, 100)
        has_network = bool(self._pair.parameters.layer_weights())
        if not args and kwargs is None:
            try:
                args, kwargs = self._own_arguments()
            except TypeError:
                weights = Weights(
                    missing="a fit that was loaded, or used a loader or batch_fn, holds no data",
                    remedy="Pass the model's arguments to diagnose.",
                )
                return diagnose(self.losses, weights, has_network, self._stopped_by_itself)
        with PYRO_LOCK:
            batch = self._pair.arguments(args, kwargs)
            self._binding.check(batch)
            weights = draw_weights(copy.copy(self._pair), batch, draws, seed)
        return diagnose(self.losses, weights, has_network, self._stopped_by_itself)

    def _own_arguments(self) -> tuple[tuple, dict]:
        if self._data is not None:
            return self._data.args, self._data.kwargs
        try:
            for program in (self.model, self.guide):
                inspect.signature(program).bind()
        except TypeError as error:
            raise TypeError(
                "Pass the model's arguments to sample: a fit that was loaded, or that used a "
                f"loader or batch_fn, does not hold its data ({error})."
            ) from None
        return (), {}

    def save(self, path: str | os.PathLike) -> None:
        """Write the parameters, module buffers and losses to one safetensors file."""
        write_with_state(self, path, None)


def write_with_state(fit: Fit, path: str | os.PathLike, training: Any) -> None:
    """Save a fit and, for a checkpoint, the state of its ``training``."""
    pair = fit._pair
    series = {"losses": fit.losses, "validation_losses": fit.validation_losses}
    notes = {
        "plate": pair.plate,
        "backend": fit.backend,
        "stopped_by_itself": fit._stopped_by_itself,
        "dtype": str(pair.dtype).removeprefix("torch."),
        "automatic_guide": pair.automatic_plan,
        "true_supports": pair.true_supports,
        "fixed_bounds": pair.fixed_bounds,
        "categories": fit._categories,
        "row_checksums": fit._binding.checksums,
    }
    tensors = {name: torch.tensor(values) for name, values in series.items()}
    write_fit(path, pair.parameters, tensors, notes, training)


def load(path: str | os.PathLike, model: Callable, guide: Callable | None = None) -> Fit:
    """Read what ``fit.save`` wrote into a model and guide built as they were for the fit.

    They need not have run before. Modules get their saved weights in place. Leave out ``guide``
    if the fit used the automatic one.
    """
    description, tensors = read_fit(path)
    notes = description["notes"]
    pair = Pair(model, guide, notes["plate"])
    if (guide is None) != (notes["automatic_guide"] is not None):
        needed = "its guide" if guide is None else "guide=None, as it used the automatic guide"
        raise ValueError(f"To load the fit in {path}, pass {needed}.")
    if guide is None:
        pair.use_automatic_guide(notes["automatic_guide"])
    # The parameters of a file without this note describe the supports that torch declares.
    pair.use_true_supports(notes.get("true_supports", False))
    pair.fixed_bounds = notes.get("fixed_bounds", {})
    restore_parameters(pair.parameters, description, tensors)
    pair.dtype = getattr(torch, notes["dtype"])
    pair.adopt_dtype()
    pair.parameters.keep()
    fit = Fit(pair, RowBinding(notes["row_checksums"]))
    fit.backend = notes["backend"]
    fit._stopped_by_itself = notes.get("stopped_by_itself", False)
    fit._categories = notes.get("categories", {})
    fit.losses = tensors[description["series"]["losses"]].numpy()
    fit.validation_losses = tensors[description["series"]["validation_losses"]].numpy()
    return fit
