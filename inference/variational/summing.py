"""Sum the enumerated sites out of a run of a model, in float64 logarithms throughout."""

import torch
from pyro.poutine.enum_messenger import EnumMessenger
from torch import Tensor

from inference.program.elimination import Elimination, Factor, Variable
from inference.program.sites import masked
from inference.variational.pair import Pair
from inference.variational.sites import Recorder, Site, is_deterministic, log_prob

# A site, and its log density for each batch entry: masked, but not scaled.
Density = tuple[Site, Tensor]


class Enumerate(EnumMessenger):
    def _pyro_post_sample(self, msg: Site) -> None:
        """Pyro reads the value's shape through ``.data``, which vmap forbids."""
        shape_only: Site = {**msg, "value": torch.empty(msg["value"].shape, device="meta")}
        super()._pyro_post_sample(shape_only)


def sum_out(pair: Pair, run: Recorder, dims: int) -> tuple[list[Density], Elimination]:
    """Densities with ``dims`` batch axes; connected sites give one, under the last summed out."""
    densities, variables, factors = [], {}, []
    owners: dict[int, str] = {}  # by Pyro's id, since several sites may share an axis
    for name, site in run.sites.items():
        if is_deterministic(site):
            continue
        table, ids = log_prob(site), site["infer"].get("_dim_to_id", {})
        if name in pair.summed_out:
            axis = site["infer"]["_enumerate_dim"]
            owners[ids[axis]] = name
            # A plate that is opened outside the enumeration does not expand the site.
            sizes = {f.dim: f.size for f in site["cond_indep_stack"] if f.vectorized}
            table = table.expand(
                [max(n, sizes.get(d, 1)) for d, n in enumerate(table.shape, -table.dim())]
            )
            variables[name] = Variable(name, table.shape[axis], table.shape[table.dim() - dims :])
        else:
            table = masked(table, site)
        axes = [
            axis
            for axis in range(-table.dim(), -dims)
            if table.shape[axis] > 1 or owners.get(ids.get(axis)) == name
        ]
        shape = torch.Size(table.shape[axis] for axis in axes)
        table = table.reshape(shape + table.shape[max(table.dim() - dims, 0) :])
        if axes:
            scope = tuple(owners[ids[axis]] for axis in axes)
            factors.append(Factor(name, scope, table.double()))
        else:
            densities.append((site, table))
    elimination = Elimination(variables, factors)
    totals = elimination.totals()
    return densities + [(run.sites[n], t.to(pair.dtype)) for n, t in totals.items()], elimination
