"""Writing BIF with labelled rows, and with quotes only where a name needs them."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pyro_models.bayesian_network.formats.bif_text import WORD
from pyro_models.bayesian_network.variables import NetworkError

if TYPE_CHECKING:
    from pyro_models.bayesian_network.network import BayesianNetwork


_KEYWORDS = {
    "network",
    "variable",
    "probability",
    "property",
    "type",
    "discrete",
    "table",
    "default",
}
_NEEDS_QUOTES = re.compile(r'[;"\r\n]|(?:^|\s)/[/*]|^\s|\s$|^$')


def write_bif(network: "BayesianNetwork") -> Iterator[str]:
    yield f"network {_name(network.name)} {{\n{_properties(network.properties)}}}\n"
    states = {name: [_name(state) for state in network[name].states] for name in network}
    # With the variables first, a file cut off between two blocks lacks a table and is refused.
    for name in network:
        yield f"variable {_name(name)} {{\n"
        yield f"  type discrete [ {len(states[name])} ] {{ {', '.join(states[name])} }};\n"
        yield f"{_properties(network[name].properties)}}}\n"
    for name in network:
        parents = network[name].parents
        given = f" | {', '.join(map(_name, parents))}" if parents else ""
        yield f"probability ( {_name(name)}{given} ) {{\n"
        labels = itertools.product(*(states[parent] for parent in parents))
        rows = network[name].table.reshape(-1, len(states[name])).tolist()
        for label, row in zip(labels, rows, strict=True):
            start = f"({', '.join(label)})" if parents else "table"
            yield f"  {start} {', '.join(map(repr, row))};\n"
        yield "}\n"


def _name(name: str) -> str:
    return name if WORD.fullmatch(name) and name not in _KEYWORDS else _quoted(name)


def _properties(properties: Sequence[str]) -> str:
    # aGrUM reads no quoted property.
    texts = (_quoted(text) if _NEEDS_QUOTES.search(text) else text for text in properties)
    return "".join(f"  property {text};\n" for text in texts)


def _quoted(text: str) -> str:
    if "\r" in text:
        raise NetworkError(
            f"BIF cannot hold the carriage return in {text!r}. Remove it, or write XMLBIF."
        )
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
