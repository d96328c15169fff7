"""``fit``: turn its options into checked data, a loss and a training run."""

import math
import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from inference.options import check_count
from inference.program import PYRO_LOCK, ModelError, seeded
from inference.results.categories import categorical_arguments, categories_of
from inference.variational import batch_checks
from inference.variational.adam import Adam
from inference.variational.batch_choice import choose_batches, held_out_batches, resolve_keys
from inference.variational.batches import Data, Loaded, Slices, Whole, as_batch
from inference.variational.checkpoint import Checkpoint
from inference.variational.distributed import join_team
from inference.variational.elbo import ELBO, Loss, elbo_loss
from inference.variational.fitted import Fit
from inference.variational.guides import unit_free_parameters
from inference.variational.joint_normal import JointNormal
from inference.variational.objectives import named_objective, pyro_loss
from inference.variational.optimizers import wrap_optimizer
from inference.variational.pair import Pair
from inference.variational.row_binding import RowBinding, is_row_bound, row_tables
from inference.variational.rows import Batch
from inference.variational.schedule import MAX_STEPS
from inference.variational.training import Training


def fit(
    model: Callable,
    guide: Callable | None = None,
    *args: Any,
    steps: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    batched: Sequence[str | int] | str | None = None,
    plate: str = "data",
    loader: Iterable | None = None,
    batch_fn: Callable | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    objective: Any = None,
    validation: Any = None,
    callbacks: Sequence[Callable[[Fit], object]] = (),
    checkpoint: str | os.PathLike | None = None,
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Fit:
    """Maximise the ELBO by stochastic gradients (Hoffman et al. 2013; Kingma and Welling 2014).

    Args:
        guide: Any Pyro guide, or None for an automatic one. It takes the model's ``args``.
        steps, epochs: The length of the run. With neither, it stops when the loss has settled.
        lr: The learning rate. By default 0.001 for ``torch.nn`` layers and 0.05 for the rest,
            falling towards the end.
        batch_size: Rows a step. The sites in ``plate`` are rescaled to stand for all rows.
        batched: Names or positions of the arguments to slice; by default, those as long as the
            plate.
        loader: Batches of arguments, such as a ``DataLoader``, in place of ``args``.
        batch_fn: ``batch_fn(*args)`` returns the arguments to use; called at every step.
        optimizer: A torch optimiser, a function from parameters to one, or a Pyro optimiser.
        scheduler: A torch scheduler, or a function from an optimiser to one.
        objective: An :class:`ELBO` or ``IWAE``, the name of either, or one of Pyro's objectives.
        validation: Held-out arguments, scored regularly. A run that stops by itself also stops
            when their loss does, and keeps the parameters that scored best.
        callbacks: Called with the fit after each step. Returning True ends the run.
        checkpoint: A file that is saved every few seconds. If it exists, the run resumes from it.

    Raises:
        ModelError: If the model, guide, data or batches cannot give a right answer. If the loss
            stops being finite, the error's ``fit`` holds the last finite parameters.
    """
    steps, epochs, batch_size = (
        None if value is None else check_count(name, value)
        for name, value in (("steps", steps), ("epochs", epochs), ("batch_size", batch_size))
    )
    _check_options(steps, epochs, lr)
    objective = named_objective(objective, model)
    if guide is None and isinstance(objective, ELBO) and objective.pair.automatic_plan is None:
        guide = objective.pair.given_guide
    if loader is not None and (args or batch_size or batched is not None):
        raise ValueError(
            "A loader supplies the arguments, so leave out args, batch_size and batched. Pass "
            "constants through kwargs."
        )
    pair, team = Pair(model, guide, plate), join_team()
    pair.arguments_vary = loader is not None or batch_fn is not None
    with PYRO_LOCK, seeded(seed), torch.enable_grad():
        if team:
            team.follow_first([])
        saved = Checkpoint(checkpoint, not (team and team.rank)) if checkpoint else None
        pair.resumed_plan = saved.automatic_plan if saved else None
        # Drawn first, so that the steps' noise does not depend on how much the checks use.
        training_seed = int(torch.randint(2**62, (), device="cpu"))
        with pair.evaluating():
            pair.adopt_dtype()
            options = args, kwargs, batch_size, batched, loader, batch_fn
            data = _choose_data(pair, *options)
            if pair.adopt_dtype(data.first_batch()):
                data = _choose_data(pair, *options)
            if team:
                data = team.split(
                    data, pair, lambda size: _choose_data(pair, args, kwargs, size, *options[3:])
                )
            with batch_checks.explaining_shapes(pair, data):
                batch = _prepare(pair, data)
                if not isinstance(data, Whole):
                    with pair.scope():
                        batch_checks.check_split(pair, data.slices(), batch)
            bound = is_row_bound(pair, batch)
            with pair.scope():
                loss = _make_loss(objective, pair, batch)
            validate = _make_validation(pair, data, loss, validation, bound)
        whole = None if batch_fn or isinstance(data, Loaded) else data.whole
        result = Fit(pair, RowBinding.to(whole) if bound and whole else RowBinding(), whole)
        result._categories = categories_of(categorical_arguments(model, args, kwargs))
        custom = optimizer is not None or scheduler is not None
        settings = {
            "lr": lr,
            "seed": None if seed is None else int(seed),
            "batch_size": batch_size,
            "optimizer": custom,
            "stopping rule": (steps, epochs) == (None, None),
            "number of processes": team.size if team else 1,
            "data": checkpoint
            and not isinstance(data, Loaded)
            and RowBinding.to(data.whole).checksums,
        }
        if saved:
            saved.require(settings)
        training = Training(
            pair,
            result,
            loss,
            data,
            wrap_optimizer(optimizer, scheduler, lr)
            if custom
            else _make_adam(pair, data, lr, bound),
            steps=steps if epochs is None else epochs * data.steps_per_epoch,
            anneal=lr is None and not custom and (steps, epochs) != (None, None),
            validate=validate,
            callbacks=[callbacks] if callable(callbacks) else list(callbacks),
            checkpoint=saved,
            team=team,
            compilable=batch_fn is None and (objective is None or isinstance(objective, ELBO)),
            kl_steps=objective.kl_steps if isinstance(objective, ELBO) else 0,
        )
        try:
            with pair.scope(), seeded(training_seed):
                training.run(progress)
        finally:
            pair.parameters.keep()
    if (steps, epochs) == (None, None) and not callbacks:
        result._stopped_by_itself = len(result.losses) < MAX_STEPS
    return result


def _check_options(steps: Any, epochs: Any, lr: Any) -> None:
    if steps is not None and epochs is not None:
        raise ValueError("Give steps or epochs, not both.")
    if lr is not None and not (isinstance(lr, Real) and 0 < float(lr) < math.inf):
        raise ValueError(f"lr must be a positive number; got {lr!r}.")


def _choose_data(
    pair: Pair,
    args: tuple,
    kwargs: Any,
    batch_size: int | None,
    batched: Any,
    loader: Iterable | None,
    batch_fn: Callable | None,
) -> Data:
    def transform(batch: Batch) -> Batch:
        if batch_fn is None:
            return batch
        changed = as_batch(batch_fn(*batch.args))
        args, kwargs, *_ = pair.arguments(changed.args, changed.kwargs)
        return batch._replace(args=args, kwargs={**batch.kwargs, **kwargs})

    whole = pair.arguments(args, kwargs)
    if loader is not None:
        return Loaded(loader, whole.kwargs, pair, transform)
    keys = None if batched is None else resolve_keys(batched, whole, pair.given_model)
    return choose_batches(pair, whole, batch_size, keys, transform)


def _prepare(pair: Pair, data: Data) -> Batch:
    """Run the checks that precede training, and return the batch that they used."""
    batch, repairs = data.first_batch(), None
    if not isinstance(data, Whole):
        data.split.row_axes.update(batch_checks.find_row_axes(pair, data.slices()))
        if data.split.row_axes and isinstance(data, Slices):
            with pair.scope():
                pair.create_parameters(data.transform(data.whole))
        repairs = batch_checks.check_all_rows(pair, data)
    pair.prepare(batch, repairs)
    return batch


def _make_loss(objective: Any, pair: Pair, batch: Batch) -> Loss:
    if objective is None:
        return elbo_loss(pair, batch, 1)
    if isinstance(objective, ELBO):
        if objective.pair.given_model != pair.given_model:
            raise ValueError("The objective was built for another model than the one to fit.")
        return objective.loss_for(pair, batch)
    return pyro_loss(objective, pair, batch)


def _make_adam(pair: Pair, data: Data, lr: float | None, row_bound: bool) -> Adam:
    batched = row_bound and not isinstance(data, Whole)
    tables = set(row_tables(pair, pair.plate_size() or 0)) if batched else set()
    adam = Adam(lr, pair.parameters.layer_weights(), tables, data.steps_per_epoch)
    adam.unit_free.update(pair.log_parameters)
    for guide in pair.autoguides:
        adam.unit_free.update(unit_free_parameters(guide))
        if isinstance(guide, JointNormal):
            adam.whiten(guide.loc, guide.factor, guide.flow_weights())
    return adam


def _make_validation(
    pair: Pair, data: Data, loss: Loss, validation: Any, row_bound: bool
) -> Callable[[], float] | None:
    if validation is None:
        return None
    if row_bound:
        raise ModelError(
            "The guide has parameters for each training row, so it cannot score validation rows. "
            "Use an amortised guide, or leave out validation."
        )
    held_out = held_out_batches(pair, data, validation)
    for batch in held_out:
        pair.inspect(batch)

    def validate() -> float:
        # The same noise each time, so that two scores differ only through the parameters.
        with torch.no_grad(), seeded(0), pair.evaluating():
            losses = [loss(batch).item() for batch in held_out]
        return statistics.fmean(losses, [batch.size or 1 for batch in held_out])

    return validate
