"""Reading XMLBIF 0.3 (Cozman)."""

import itertools
import math
import re

from pyro_models.bayesian_network.formats.draft import ONLY_CHANCE, Contents, Draft
from pyro_models.bayesian_network.formats.xml_elements import Element, parse_elements

_CONTENTS = {
    "": ("BIF",),
    "BIF": ("NETWORK",),
    "NETWORK": ("NAME", "PROPERTY", "VARIABLE", "DEFINITION"),
    "VARIABLE": ("NAME", "OUTCOME", "PROPERTY"),
    "DEFINITION": ("FOR", "GIVEN", "TABLE", "PROPERTY"),
}


def read_xmlbif(data: bytes, file: str) -> Contents:
    draft = Draft(file, line_of=lambda line: line)
    document = parse_elements(data, file, _CONTENTS)
    network = _only(draft, _only(draft, document, "BIF"), "NETWORK")
    for variable in network.all("VARIABLE"):
        _declare(draft, variable)
    for definition in network.all("DEFINITION"):
        _define(draft, definition)
    title = _only(draft, network, "NAME").text if network.all("NAME") else "unknown"
    return draft.finish(title, _properties(network), network.line)


def _declare(draft: Draft, variable: Element) -> None:
    name = _only(draft, variable, "NAME").text
    for key, kind in variable.attributes.items():
        if key.upper() == "TYPE" and kind.strip().lower() not in ("nature", "chance", "discrete"):
            raise draft.error(variable.line, f"{name!r} has the type {kind!r}. {ONLY_CHANCE}")
    states = [outcome.text for outcome in variable.all("OUTCOME")]
    draft.declare(name, states, _properties(variable), variable.line)


def _define(draft: Draft, definition: Element) -> None:
    child, parents = _only(draft, definition, "FOR"), definition.all("GIVEN")
    for member in (child, *parents):
        draft.states(member.text, member.line)
    name, table = child.text, _only(draft, definition, "TABLE")
    shape = draft.family(name, [parent.text for parent in parents], definition.line)
    text = table.text.replace("\n", " ").replace("\r", " ").replace(",", " ")

    def line_of(number: int) -> int:
        word = next(itertools.islice(re.finditer(r"\S+", text), number, None), None)
        return table.line + table.text.count("\n", 0, word.start() if word else 0)

    numbers = draft.parse(name, [text], math.prod(shape), lambda _, number: line_of(number))
    draft.check_rows(
        numbers.reshape(-1, shape[-1]),
        lambda row: (line_of(row * shape[-1]), draft.label(name, row)),
    )
    draft.define(name, numbers.reshape(shape), _properties(definition))


def _only(draft: Draft, parent: Element, tag: str) -> Element:
    found = parent.all(tag)
    if not found:
        raise draft.error(parent.line, f"this <{parent.tag}> has no <{tag}>. Add one.")
    if len(found) > 1:
        raise draft.error(found[1].line, f"a second <{tag}> in one <{parent.tag}>. Remove one.")
    return found[0]


def _properties(parent: Element) -> list[str]:
    # pgmpy gives every variable an empty <PROPERTY/>; one that is meant has xml:space.
    return [item.text for item in parent.all("PROPERTY") if item.text or item.attributes]
