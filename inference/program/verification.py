"""Checks that only MCMC needs, made once when a potential is built."""

import math
import pickle
import random
from collections.abc import Mapping

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import lazy_property

from inference.program.density import DensityRun
from inference.program.elimination import Elimination, evaluate
from inference.program.enumerated import EnumeratedRun
from inference.program.errors import ModelError, is_rejection
from inference.program.inspection import Inspection
from inference.program.sites import Message, Site, entry_mask, unwrap
from inference.program.transforms import base_support, bijection

_NOISY_SITE_VISITS = 1000
_SPREAD_SITE_VISITS = 128


def verify(inspection: Inspection) -> tuple[dict[str, Tensor], int]:
    """Run again at the inspected point: anything that differs is noise or hidden state.

    Returns:
        The idle entries of masked latents, and the bytes of the enumerated tables.
    """
    masked = [n for n in inspection.unconstrained_shapes if inspection.sites[n].kept is not None]
    before = _random_states()
    with torch.set_grad_enabled(bool(masked)):
        run = _repeat(inspection)
    if _random_states() != before:
        # The numbers may be unused, like a layer's initial weights, or rarely matter, like
        # light dropout.
        with torch.no_grad():
            for _ in range(_NOISY_SITE_VISITS // max(len(inspection.sites), 4)):
                _repeat(inspection)
    masked = [name for name in masked if name not in run.bounded]
    idle = _find_idle(run, masked) if masked else {}
    if inspection.selects or any(site.kept is not None for site in inspection.sites.values()):
        _verify_unused_values(inspection, run.pieces)
    discrete = [name for name in inspection.names("latent") if inspection.sites[name].discrete]
    return idle, _verify_enumeration(inspection, run.pieces, discrete) if discrete else 0


def _random_states() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _repeat(inspection: Inspection) -> "_RepeatRun":
    run = _RepeatRun(inspection, {})
    run.run()
    for name, expected in inspection.log_probs.items():
        if name not in run.terms or not _close(run.terms[name].item(), expected):
            raise ModelError(
                f"Site {name!r} has a different log-probability in two runs at the same point, "
                "so the model draws noise outside any site or changes its own data. Put "
                "modules with dropout in eval mode, and draw noise with pyro.sample."
            )
    return run


def _find_idle(run: "_RepeatRun", masked: list[str]) -> dict[str, Tensor]:
    """Find masked entries of latents that nothing reads, as `obs_mask` and padding make."""
    total = torch.stack(list(run.terms.values())).sum()
    found = {}
    for name in masked:
        kept, piece = run.sites[name].kept, run.pieces[name]
        assert kept is not None
        gradient = torch.zeros_like(piece)
        if total.requires_grad:
            (gradient,) = torch.autograd.grad(
                total, run.values[name], retain_graph=True, materialize_grads=True
            )
        idle = ~kept & (gradient.reshape(*kept.shape, -1) == 0).all(-1)
        # A site that is masked whole is the idiom for a flat prior.
        if idle.any() and (kept.any() or name.endswith("_unobserved")):
            padding = (1,) * (piece.dim() - idle.dim())
            found[name] = idle.reshape(idle.shape + padding).expand(piece.shape)
    return found


@torch.no_grad()
def _verify_unused_values(inspection: Inspection, pieces: Mapping[str, Tensor]) -> None:
    """Try spread-out points for one that torch rejects over a value that the density never uses."""
    for _ in range(max(2, _SPREAD_SITE_VISITS // max(len(inspection.sites), 8))):
        spread = {name: 4 * torch.rand_like(piece) - 2 for name, piece in pieces.items()}
        checked, run = DensityRun(inspection, spread), _MaskedParameterRun(inspection, spread)
        if not _is_rejected(checked) or _is_rejected(run):
            continue
        if run.has_invalid_site or not all(term.isfinite() for term in run.terms.values()):
            continue
        if run.culprit:
            raise ModelError(
                "Site {!r} can have an invalid {!r} in masked entries. Torch checks those too, "
                "which would cut off part of the posterior. Give them a valid value, as in "
                "torch.where(mask, value, 1.0), or drop them.".format(*run.culprit)
            )
        if inspection.selects and checked.current is None:
            after = f"after site {list(checked.terms)[-1]!r}" if checked.terms else "first"
            raise ModelError(
                f"A distribution that the model uses {after} can get an invalid parameter or "
                "value. Torch checks the unused half of a torch.where too, which would cut off "
                "part of the posterior. Clamp what goes into that half, or build the distribution "
                "with validate_args=False."
            )


def _is_rejected(run: DensityRun) -> bool:
    try:
        run.run()
    except Exception as error:
        # Without validation, an invalid parameter can make later code fail in any way.
        if run.validate and not is_rejection(error):
            raise
        return True
    return False


class _MaskedParameterRun(DensityRun):
    """Finds a site and parameter that are invalid under the mask and nowhere else."""

    validate = False
    culprit: tuple[str, str] | None = None
    has_invalid_site = False

    def add(self, msg: Message, log_prob: Tensor) -> None:
        super().add(msg, log_prob)
        base, kept = unwrap(msg["fn"]), entry_mask(msg)
        for _ in base.event_shape if isinstance(kept, Tensor) else ():
            kept = torch.as_tensor(kept).any(-1)
        for name, constraint in getattr(base, "arg_constraints", {}).items():
            lazy = isinstance(getattr(type(base), name, None), lazy_property)
            if (name in vars(base) or not lazy) and not constraints.is_dependent(constraint):
                invalid = ~constraint.check(getattr(base, name))
                while invalid.dim() > len(base.batch_shape):
                    invalid = invalid.any(-1)
                if (invalid & kept).any():
                    self.has_invalid_site = True
                elif invalid.any():
                    self.culprit = msg["name"], name


@torch.no_grad()
def _verify_enumeration(
    inspection: Inspection, pieces: Mapping[str, Tensor], discrete: list[str]
) -> int:
    """Check that the enumerated tables hold what plain runs give for the same states."""
    remedy = (
        "Each discrete site takes all its values at once, along a new leftmost axis. Use it "
        "only elementwise and inside its plate: index with Vindex(x)[..., z], choose with "
        "torch.where rather than `if`, and give pyro.markov enough history."
    )
    run = EnumeratedRun(inspection, pieces)
    run.validate = False
    try:
        run.run()
    except ModelError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        raise ModelError(
            f"The discrete sites {discrete[:5]} cannot be summed out ({error}). {remedy}"
        ) from error
    joints = Elimination(run.variables, run.factors).joints.values()
    tables = {factor.site: factor for factor in run.factors}
    # Few states need more trials before a fault is sure to show, and their runs are cheap.
    elements = sum(math.prod(variable.batch_shape) for variable in run.variables.values())
    for _ in range(max(2, 32 // elements)):
        states = {
            name: torch.randint(
                variable.states, variable.batch_shape, device=inspection.sites[name].value.device
            )
            for name, variable in run.variables.items()
        }
        plain = DensityRun(inspection, pieces, states)
        plain.validate = False
        plain.run()
        for name, expected in plain.terms.items():
            site = inspection.sites.get(name)
            if (
                site is not None
                and site.kind == "latent"
                and site.discrete
                and site.kept is not None
            ):
                continue
            found = evaluate(tables[name], states).sum() if name in tables else run.terms.get(name)
            if found is None or not _close(found.item(), expected.item()):
                raise ModelError(
                    f"Site {name!r} is scored differently when discrete sites are summed out "
                    f"than when they are sampled. {remedy}"
                )
    return 16 * sum(factor.table.numel() for factor in (*joints, *run.factors))


def _close(found: float, expected: float) -> bool:
    both_nan = math.isnan(found) and math.isnan(expected)
    return both_nan or math.isclose(found, expected, rel_tol=1e-10, abs_tol=1e-10)


def check_sites(inspection: Inspection) -> None:
    """Refuse subsampling, and latents that can be neither unconstrained nor summed out."""
    for name, site in inspection.sites.items():
        for plate in site.plates:
            if plate.full_size is not None and plate.size != plate.full_size:
                raise ModelError(
                    f"Plate {plate.name!r} subsamples {plate.size} of {plate.full_size} rows, but "
                    "MCMC needs all the data at each step. Remove the subsampling, or use "
                    "inference.fit."
                )
        if site.kind != "latent" or site.enumerable or name in inspection.unconstrained_shapes:
            continue
        if site.discrete:
            raise ModelError(
                f"Discrete site {name!r} has no finite list of values, so it cannot be summed "
                "out. If it is data, pass it as obs=; if it uses to_event, use a plate instead; "
                "otherwise bound it with a Categorical."
            )
        raise ModelError(
            f"The support of site {name!r} has no map from unconstrained space. Reparameterise "
            "it with poutine.reparam, for example by ProjectedNormalReparam on a sphere."
        )


class _RepeatRun(DensityRun):
    """Scores the values that the inspection used, and notes their unconstrained `pieces`."""

    validate = False
    pieces: dict[str, Tensor]

    def run(self) -> None:
        self.bounded: set[str] = set()  # where a flat density is proper
        super().run()

    def continuous(self, msg: Message, site: Site) -> Tensor:
        if isinstance(unwrap(msg["fn"]), dist.ZeroInflatedDistribution):
            raise ModelError(
                f"Latent site {site.name!r} has a point mass at zero, which NUTS never visits. "
                "Write it as a Bernoulli site times a continuous one."
            )
        support = base_support(msg["fn"])
        bounds = [getattr(support, end, math.inf) for end in ("lower_bound", "upper_bound")]
        if all(torch.as_tensor(bound).isfinite().all() for bound in bounds):
            self.bounded.add(site.name)
        self.pieces[site.name] = bijection(msg["fn"]).inv(site.value).detach()
        value = site.value.clone().requires_grad_(torch.is_grad_enabled())
        self.add(msg, msg["fn"].log_prob(value))
        return value
