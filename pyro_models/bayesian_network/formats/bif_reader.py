"""Reading the blocks of BIF 0.15 (Cozman), and its dialects from bnlearn, pgmpy and aGrUM."""

import re

from pyro_models.bayesian_network.formats.bif_table import BifTable, split_names
from pyro_models.bayesian_network.formats.bif_text import BifText
from pyro_models.bayesian_network.formats.draft import (
    CUT_OFF,
    ONLY_CHANCE,
    Contents,
    Draft,
    excerpt,
)
from pyro_models.bayesian_network.variables import NetworkError

_GAP = re.compile(r"[\s;]*+")
_BLOCK = re.compile(r"(network|variable|probability)\b([^{};]*+)\{")
_STATEMENT = re.compile(
    r'\s*+(?:\}|property (?P<property>"\d+);|type\s+discrete\s*+\[\s*+(?P<count>\d{1,9})\s*+\]'
    r"\s*+\{(?P<states>[^{}]*+)\}\s*+;?)"
)
_OTHER_TYPE = re.compile(r"\s*+type\s+(?!discrete)(\w+)[^;]*+;")


def read_bif(data: bytes, file: str) -> Contents:
    return _Reader(BifText(data, file)).read()


class _Reader:
    def __init__(self, source: BifText) -> None:
        self.source = source
        self.text = source.text
        self.draft = Draft(source.file, source.line_of)
        self.title: str | None = None
        self.properties: list[str] = []
        self.state_tokens: dict[str, list[str]] = {}
        self.tables: list[tuple[re.Match[str], int]] = []

    def read(self) -> Contents:
        position = self._skip(0)
        if self.text.startswith("<", position):
            raise self.draft.error(position, "this is XML. If it is XMLBIF, end its name in .xml.")
        while position < len(self.text):
            block = _BLOCK.match(self.text, position)
            if not block:
                raise self._unexpected(position, "a network, variable or probability block")
            read_block = self._table if block[1] == "probability" else self._declaration
            position = self._skip(read_block(block))
        # Tables come last, as one may stand before the variables that it names.
        for block, end in self.tables:
            name, *parents = self._family(block)
            table = BifTable(self.source, self.draft, name, parents, block.start())
            table.read(block.end(), end, [self.state_tokens[parent] for parent in parents])
        title = "unknown" if self.title is None else self.title
        return self.draft.finish(title, self.properties, len(self.text))

    def _declaration(self, block: re.Match[str]) -> int:
        name = self.source.name(block[2].strip())
        properties, tokens, position = [], None, block.end()
        while statement := _STATEMENT.match(self.text, position):
            if statement["property"]:
                properties.append(self.source.name(statement["property"]))
            elif not statement["count"]:
                break
            elif tokens is None and block[1] == "variable":
                tokens = self._states(name, statement)
            else:
                raise self._unexpected(position, "a property or '}'")
            position = statement.end()
        else:
            if other := _OTHER_TYPE.match(self.text, position):
                raise self.draft.error(
                    other.start(1), f"{name!r} has the type {other[1]!r}. {ONLY_CHANCE}"
                )
            raise self._unexpected(position, "'type discrete [ 2 ] { a, b };', a property or '}'")
        if block[1] == "variable":
            self.state_tokens[name] = tokens = tokens or []
            self.draft.declare(name, list(map(self.source.name, tokens)), properties, block.start())
        elif self.title is None:
            self.title, self.properties = name if block[2].strip() else "unknown", properties
        else:
            raise self.draft.error(block.start(), "a second network. Give each a file of its own.")
        return statement.end()

    def _states(self, name: str, statement: re.Match[str]) -> list[str]:
        count = int(statement["count"])
        tokens = split_names(statement["states"], count)
        if len(tokens) != count:
            raise self.draft.error(
                statement.start("count"),
                f"{name!r} is declared with {count} states but lists {len(tokens)}. Correct the "
                "count, or put quotes around names with spaces or commas.",
            )
        return tokens

    def _table(self, block: re.Match[str]) -> int:
        end = self.text.find("}", block.end())
        if end < 0 or self.text.find("{", block.end(), end) >= 0:
            raise self.draft.error(
                block.start(), f"this probability block has no closing '}}'. Add it. {CUT_OFF}"
            )
        self.tables.append((block, end))
        return end + 1

    def _family(self, block: re.Match[str]) -> list[str]:
        """The variable and then its parents."""
        header = block[2].strip()
        if header.startswith("(") and header.endswith(")"):
            # pgmpy leaves names with spaces unquoted, and older files have only spaces between.
            child, _, given = header[1:-1].partition("|")
            parts = [child, *given.split(",")] if given.strip() else [child]
            names: list[str] = []
            for part in map(str.strip, parts):
                whole = self.source.name(part) in self.draft.entries
                tokens = [part] if whole else part.replace(",", " ").split()
                names += map(self.source.name, tokens)
            if names and child.strip():
                return names
        raise self._unexpected(block.start(), "'probability ( variable | parent, parent )'")

    def _skip(self, position: int) -> int:
        gap = _GAP.match(self.text, position)
        return gap.end() if gap else position

    def _unexpected(self, position: int, expected: str) -> NetworkError:
        position = self._skip(position)
        line = self.source.quote(self.text[position : position + 200].partition("\n")[0])
        found = excerpt(line) if line else "the end of the file"
        return self.draft.error(
            position, f"expected {expected} but found {found}. Correct the line. {CUT_OFF}"
        )
