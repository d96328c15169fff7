"""Writing XMLBIF 0.3, with a table's rows one to a line."""

import html
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pyro_models.bayesian_network.formats.xml_elements import SPACE
from pyro_models.bayesian_network.variables import NetworkError

if TYPE_CHECKING:
    from pyro_models.bayesian_network.network import BayesianNetwork


_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def write_xmlbif(network: "BayesianNetwork") -> Iterator[str]:
    yield '<?xml version="1.0" encoding="UTF-8"?>\n<BIF VERSION="0.3">\n<NETWORK>\n'
    yield from _elements("NAME", network.name)
    yield from _elements("PROPERTY", *network.properties)
    for name in network:
        yield '  <VARIABLE TYPE="nature">\n'
        yield from _elements("NAME", name, depth=2)
        yield from _elements("OUTCOME", *network[name].states, depth=2)
        yield from _elements("PROPERTY", *network[name].properties, depth=2)
        yield "  </VARIABLE>\n"
    for name in network:
        variable = network[name]
        yield "  <DEFINITION>\n"
        yield from _elements("FOR", name, depth=2)
        yield from _elements("GIVEN", *variable.parents, depth=2)
        yield "    <TABLE>\n"
        for row in variable.table.reshape(-1, len(variable.states)).tolist():
            yield f"      {' '.join(map(repr, row))}\n"
        yield "    </TABLE>\n  </DEFINITION>\n"
    yield "</NETWORK>\n</BIF>\n"


def _elements(tag: str, *texts: str, depth: int = 1) -> Iterator[str]:
    for text in texts:
        if forbidden := _FORBIDDEN.search(text):
            raise NetworkError(
                f"XML cannot hold the character {forbidden[0]!r} in {text!r}. Remove it, or "
                "write BIF."
            )
        space = "" if text and text == text.strip(SPACE) else ' xml:space="preserve"'
        escaped = html.escape(text, quote=False).replace("\r", "&#13;")
        yield f"{'  ' * depth}<{tag}{space}>{escaped}</{tag}>\n"
