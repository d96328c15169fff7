"""The Bayesian network that users hold."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from inference.options import suggestion
from pyro_models.bayesian_network import answers
from pyro_models.bayesian_network.evidence import case_codes, encode, variable_numbers
from pyro_models.bayesian_network.layout import Layout
from pyro_models.bayesian_network.variables import (
    NetworkError,
    Variable,
    check_table,
    distinct_names,
    ordered_names,
    table_from_labels,
    topological_order,
)

if TYPE_CHECKING:
    from pyro_models.bayesian_network.exact import Exact
    from pyro_models.bayesian_network.learning import Posterior
    from pyro_models.bayesian_network.weighting import Estimate

Names = Iterable[str] | str | None
States = Mapping[str, Any] | None


class BayesianNetwork:
    """A directed acyclic graph of discrete variables with named states.

    ``P(x) = prod_v P(x_v | parents of v)``; Pearl (1988), Probabilistic Reasoning in Intelligent
    Systems. ``network[name]`` is a ``Variable``, and iteration gives the names.

    In every question, ``evidence`` maps variables to the states that they were seen in, or is a
    pandas table with a case in each row. ``do`` maps variables to the states that they are forced
    into, which says nothing about their causes.

    Args:
        variables: ``Variable`` objects in any order. Or start with none, and call :meth:`add`.
        name, properties: Free text that files carry along.
    """

    def __init__(
        self,
        variables: Iterable[Variable] = (),
        name: str = "unknown",
        properties: Iterable[str] = (),
    ) -> None:
        members = list(variables)
        if not all(isinstance(member, Variable) for member in members):
            raise TypeError(
                "BayesianNetwork takes Variable objects. Read a file with BayesianNetwork.read, "
                "or start from BayesianNetwork() and call add."
            )
        names = distinct_names([member.name for member in members], "variables")
        self._variables = dict(zip(names, members, strict=True))
        self.name, self.properties = name, tuple(properties)
        for member in members:
            check_table(member, self._parents_of(member.name, member.parents))
        topological_order({member.name: member.parents for member in members})

    @classmethod
    def read(cls, path: str | os.PathLike) -> "BayesianNetwork":
        """Read a ``.bif`` file, or XMLBIF (``.xml``, ``.xmlbif``, ``.bifxml``), also with ``.gz``.

        Raises:
            NetworkError: If the file is faulty. The message names the line.
        """
        from pyro_models.bayesian_network.formats import read_network

        return BayesianNetwork(*read_network(path))

    def write(self, path: str | os.PathLike) -> None:
        """Write a file that :meth:`read` gives back exactly, in the format that its name says.

        An existing file is replaced whole or not at all.
        """
        from pyro_models.bayesian_network.formats import write_network

        write_network(self, path)

    def add(
        self,
        name: str,
        states: Iterable[Any],
        table: Any = None,
        parents: Iterable[str] | str = (),
    ) -> "BayesianNetwork":
        """Add a variable whose parents are already in the network, and return the network.

        Args:
            table: ``P(state | parents)``: an array of shape ``(*parent sizes, len(states))``, or a
                dict from the parents' states to rows, or a pandas table of them. Labels are
                matched by name. By default uniform, as before :meth:`fit`.
        """
        if str(name) in self._variables:
            raise NetworkError(f"There is already a variable {name!r}. Choose another name.")
        states = ordered_names(states, f"states of {name!r}")
        parents = ordered_names(parents, f"parents of {name!r}")
        given = self._parents_of(name, parents)
        if table is None:
            table = np.ones([*(len(parent.states) for parent in given), len(states)]) / len(states)
        elif hasattr(table, "items"):
            table = table_from_labels(name, states, table, given)
        variable = Variable(name, states, parents, table)
        check_table(variable, given)
        self._variables = {**self._variables, variable.name: variable}
        for cached in ("layout", "_exact"):
            vars(self).pop(cached, None)
        return self

    def do(self, interventions: Mapping[str, Any]) -> "BayesianNetwork":
        """A new network in which these variables have no parents and a certain state."""
        forced = {}
        for number, code in case_codes(self.layout, interventions).items():
            old = self[self.layout.names[number]]
            forced[old.name] = replace(old, parents=(), table=np.arange(len(old.states)) == code)
        return BayesianNetwork({**self._variables, **forced}.values(), self.name, self.properties)

    def query(self, variables: Names = None, evidence: Any = None, do: States = None) -> Any:
        """The exact marginal of each of ``variables``; by default of all.

        Returns:
            ``{variable: {state: probability}}`` or, for a table of evidence, a table with the same
            index and ``(variable, state)`` columns.

        Raises:
            NetworkError: If the evidence is impossible, or the query too large for memory.
        """
        layout = self.layout
        targets, known = variable_numbers(layout, variables), encode(layout, evidence, do)
        return answers.marginals(layout, known, targets, self._exact.marginals(known, targets))

    def joint(self, variables: Names, evidence: Any = None, do: States = None) -> Any:
        """The exact joint distribution, ``{(state, ...): probability}``; a table for a table."""
        layout = self.layout
        if isinstance(variables, set | frozenset):
            variables = ordered_names(variables, "variables of a joint")
        targets, known = variable_numbers(layout, variables), encode(layout, evidence, do)
        return answers.joint(layout, known, targets, self._exact.joint(known, targets))

    def log_probability(self, evidence: Any, do: States = None) -> Any:
        """``log P(evidence)``, minus infinity if it is impossible; a series for a table."""
        known = encode(self.layout, evidence, do)
        return answers.by_row(known, self._exact.log_probability(known), "log_probability")

    def probability(self, evidence: Any, do: States = None) -> Any:
        """``P(evidence)``; a series for a table. One too small for a float is refused."""
        known = encode(self.layout, evidence, do)
        return answers.probabilities(known, self._exact.log_probability(known))

    def most_probable(self, evidence: Any = None, do: States = None) -> Any:
        """The likeliest state of the whole network, ``{variable: state}``; a table for a table."""
        known = encode(self.layout, evidence, do)
        return answers.states(self.layout, known, self._exact.most_probable(known))

    def sample(self, n: int, do: States = None, seed: int | None = None) -> Any:
        """``n`` independent cases, as a pandas table with a categorical column per variable."""
        from pyro_models.bayesian_network.sampling import sample

        return sample(self.layout, n, encode(self.layout, None, do), seed)

    def likelihood_weighting(
        self,
        variables: Names = None,
        evidence: States = None,
        do: States = None,
        draws: int = 100_000,
        seed: int | None = None,
    ) -> "Estimate":
        """Approximate marginals with standard errors, for a network too wide for :meth:`query`.

        Raises:
            NetworkError: If the draws' weights are all zero, or rest on too few of them.
        """
        from pyro_models.bayesian_network.weighting import likelihood_weighting

        layout = self.layout
        targets, known = variable_numbers(layout, variables), encode(layout, evidence, do)
        return likelihood_weighting(layout, targets, known, draws, seed)

    def fit(
        self, data: Any, prior: Any = 1.0, *, max_sweeps: int | None = None, seed: int | None = None
    ) -> "Posterior":
        """The posterior of the tables. Its ``network`` has their means; this one stays as it is.

        Each row is ``Dirichlet(prior + counts)``. Missing cells are drawn by Gibbs sampling, and
        must be missing at random: whether a cell is missing may depend on the observed cells of
        its row, but not on the missing ones.

        Args:
            data: A pandas table with a case in each row. Cells and whole columns may be missing.
            prior: The Dirichlet count of every entry, or a dict from variables to numbers or to
                arrays that broadcast to their tables. A variable left out gets 1.
            max_sweeps: Chains double their length until they mix, up to this many passes. By
                default 8,000, or up to 512,000 where passes are cheap.

        Raises:
            NetworkError: If the chains still plainly disagree by then.
        """
        from pyro_models.bayesian_network.learning import fit

        return fit(self, data, prior, max_sweeps, seed)

    def model(
        self, evidence: Any = None, *, prefix: str = "", tables: Mapping[str, Any] | None = None
    ) -> Mapping[str, Any]:
        """A Pyro program with a Categorical site for each variable; returns state numbers by name.

        Args:
            evidence: States by name, or a pandas table, whose rows form the plate ``rows``.
            prefix: Put before the name of each site and of the plate.
            tables: Probabilities ``(..., *parent sizes, states)`` that replace these tables.
        """
        from pyro_models.bayesian_network import program

        return program.run(self, evidence, prefix, tables or {})

    def draw(
        self, path: Any = None, evidence: States = None, do: States = None, variables: Names = None
    ) -> Any:
        """A matplotlib figure of ``variables`` (at most 150) with their marginals."""
        from pyro_models.bayesian_network import drawing

        return drawing.draw(self, path, evidence, do, variables)

    @property
    def variables(self) -> tuple[str, ...]:
        """The names, in the order that they were declared."""
        return tuple(self._variables)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self._variables)

    @cached_property
    def _exact(self) -> "Exact":
        from pyro_models.bayesian_network.exact import Exact  # loads Numba

        return Exact(self.layout)

    def _parents_of(self, name: str, parents: Sequence[str]) -> list[Variable]:
        for parent in parents:
            if parent not in self._variables:
                raise NetworkError(
                    f"The parent {parent!r} of {name!r} is not in the network. Add it first."
                    + suggestion(parent, self._variables)
                )
        return [self._variables[parent] for parent in parents]

    def __getitem__(self, name: str) -> Variable:
        if name not in self._variables:
            raise KeyError(f"There is no variable {name!r}.{suggestion(name, self._variables)}")
        return self._variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __contains__(self, name: object) -> bool:
        return name in self._variables

    def __len__(self) -> int:
        return len(self._variables)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BayesianNetwork):
            return NotImplemented
        return self.variables == other.variables and self.__getstate__() == other.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {"_variables": self._variables, "name": self.name, "properties": self.properties}

    def __repr__(self) -> str:
        arcs = sum(len(variable.parents) for variable in self._variables.values())
        return f"BayesianNetwork({self.name!r:.60}, {len(self)} variables, {arcs} arcs)"
