"""Find the parameters that a guide holds as logarithms, whose steps need no units."""

from typing import Any

from torch import Tensor

from inference.variational.sites import Sites, is_point_mass, latents


def log_parameters(guide_sites: Sites) -> set[Tensor]:
    """The parameters that reach a random draw through ``exp``, with no other parameter mixed in.

    Such are a positive ``pyro.param`` and a log-scale. The run must have had gradients on.
    """
    draws = (s["value"] for s in latents(guide_sites).values() if not is_point_mass(s["fn"]))
    pending = [draw.grad_fn for draw in draws if draw.grad_fn is not None]
    seen, found = set(pending), set()
    while pending:
        node = pending.pop()
        if node.name().startswith("ExpBackward") and (leaf := _sole_source(node)) is not None:
            found.add(leaf)
        pending += (new := set(_inputs(node)) - seen)
        seen |= new
    return found


def _inputs(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _sole_source(node: Any) -> Tensor | None:
    while len(inputs := _inputs(node)) == 1:
        (node,) = inputs
    return getattr(node, "variable", None)
