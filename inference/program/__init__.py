"""From a Pyro program to checked sites, a log joint and a potential."""

from inference.program.arguments import prepare_arguments
from inference.program.errors import ModelError, check_names, is_rejection
from inference.program.inspection import Inspection, inspect_model
from inference.program.log_joint import make_log_joint_fn
from inference.program.potential import Potential
from inference.program.purpose import elbo_scope, estimating_elbo
from inference.program.repairs import Repairs
from inference.program.scopes import PYRO_LOCK, evaluation_mode, isolated_params, seeded
from inference.program.sites import Site
from inference.program.vectorise import map_draws

__all__ = [
    "PYRO_LOCK",
    "Inspection",
    "ModelError",
    "Potential",
    "Repairs",
    "Site",
    "check_names",
    "elbo_scope",
    "estimating_elbo",
    "evaluation_mode",
    "inspect_model",
    "is_rejection",
    "isolated_params",
    "make_log_joint_fn",
    "map_draws",
    "prepare_arguments",
    "seeded",
]
