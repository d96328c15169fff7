"""Random variables, the tape and the distributions."""

from collections.abc import Iterator
from functools import partial

import pyro
import pyro.distributions as dist
import torch

from benchmarks.entry_points.case import Case
from pyro_models import distributions, rv, tape


def random_variables(scale: int) -> Iterator[Case]:
    sites, zero = 10 * scale, torch.zeros(10)

    def ours() -> None:
        value = zero
        for index in range(sites):
            value = rv.Normal(0.5 * value, 1.0, name=f"z{index}")

    def theirs() -> None:
        value = zero
        for index in range(sites):
            value = pyro.sample(f"z{index}", dist.Normal(0.5 * value, 1.0))

    def taped() -> None:
        with tape():
            ours()

    size = f"{sites:,} sites"
    yield Case("rv", size, ours, "Pyro", theirs)
    yield Case("tape", size, taped, "Pyro", lambda: pyro.poutine.trace(theirs).get_trace())


def families(scale: int) -> Iterator[Case]:
    shape = 100 * scale, 10
    first, second = ((0.5 + torch.rand(shape)).requires_grad_() for _ in range(2))
    counts, size = torch.poisson(first.detach()), f"{first.numel():,} values"

    def draw_and_score(kind: type, *parameters: torch.Tensor) -> None:
        family = kind(*parameters)
        family.log_prob(family.rsample() if family.has_rsample else counts).sum().backward()

    arguments = {
        "Gamma": (first, second),
        "Beta": (first, second),
        "Dirichlet": (first,),
        "Poisson": (first,),
    }
    for name, parameters in arguments.items():
        ours, theirs = (
            partial(draw_and_score, getattr(module, name), *parameters)
            for module in (distributions, dist)
        )
        yield Case(f"distributions.{name}", size, ours, "Pyro", theirs)

    loadings = torch.rand(20 * scale, 20, requires_grad=True)
    weights = torch.rand(20, 2000, requires_grad=True)
    words = torch.poisson(torch.full((len(loadings), 2000), 0.02))
    sparse = words.to_sparse_csr()
    yield Case(
        "distributions.FactorizedPoisson",
        f"{len(words):,} x 2,000",
        lambda: (
            distributions.FactorizedPoisson(loadings, weights).log_prob(sparse).sum().backward()
        ),
        "Pyro",
        lambda: dist.Poisson(loadings @ weights, is_sparse=True).log_prob(words).sum().backward(),
    )


GROUPS = random_variables, families
