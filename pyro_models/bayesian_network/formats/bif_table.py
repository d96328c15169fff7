"""Reading the rows of one BIF probability block."""

import itertools
import math
import re

import numpy as np

from inference.options import suggestion
from pyro_models.bayesian_network.formats.bif_text import BifText
from pyro_models.bayesian_network.formats.draft import Draft, excerpt
from pyro_models.bayesian_network.variables import NetworkError

_KEYWORD = re.compile(r"\s*+(table|default|property)\b")
_STATEMENT = re.compile(r";((?:\s*+\([^()]*+\))?[^;]*+)")
# These stand beside the row numbers.
_DEFAULT, _TABLE = -1, -2


def split_names(text: str, count: int) -> list[str]:
    """Splits at commas if that gives ``count`` names, which may then hold spaces."""
    names = [name.strip() for name in text.split(",")]
    if len(names) == count and all(names) and not any('"' in name[1:] for name in names):
        return names
    return text.replace(",", " ").replace("|", " ").split()


class BifTable:
    def __init__(
        self, source: BifText, draft: Draft, name: str, parents: list[str], place: int
    ) -> None:
        self.source = source
        self.draft = draft
        self.name = name
        self.parents = parents
        self.place = place
        self.shape = draft.family(name, parents, place)
        self.row_count = math.prod(self.shape[:-1])
        self.properties: list[str] = []
        self.state_numbers: list[dict[str, int]] = []

    def read(self, start: int, end: int, parent_tokens: list[list[str]]) -> None:
        self.start = start
        self.label_text = "".join(map("".join, parent_tokens))
        self.statements = self._split(self.source.text[start:end].replace("\n", " "))
        if self.statements[-1].strip():
            raise self._error(len(self.statements) - 1, "this row has no closing ';'. Add it.")
        usual = self._usual_labels(parent_tokens, end - start)
        given: dict[int, int] = {}  # A row's number -> its statement's.
        texts = []
        for index, statement in enumerate(self.statements[:-1]):
            label, _, numbers = statement.rpartition(")")
            row = usual.get(label.lstrip())
            if row is None:
                row, numbers = self._statement(index)
                if row is None:
                    continue
            if row in given:
                first = self.source.line_of(self._place(given[row]))
                raise self._error(
                    index, f"{self._label(row)} is already given on line {first}. Remove one."
                )
            given[row] = index
            texts.append(numbers.replace(",", " "))
        table = self._whole(given, texts) if _TABLE in given else self._by_row(given, texts)
        self.draft.define(self.name, table.reshape(self.shape), self.properties)

    def _split(self, body: str) -> list[str]:
        """The statements, and last whatever follows them."""
        if ";" not in self.label_text:
            return body.split(";")
        # pgmpy leaves even a state like [0;5[ unquoted.
        return _STATEMENT.findall(";" + body)

    def _usual_labels(self, parent_tokens: list[list[str]], length: int) -> dict[str, int]:
        """Row numbers by labels as most programs space them, if the block can hold them all."""
        label_length = sum(len("".join(tokens)) / len(tokens) + 2 for tokens in parent_tokens)
        if not parent_tokens or self.row_count * label_length > length:
            return {}
        first = [f"({token}" for token in parent_tokens[0]]
        labels = map(", ".join, itertools.product(first, *parent_tokens[1:]))
        return dict(zip(labels, itertools.count()))

    def _statement(self, index: int) -> tuple[int | None, str]:
        """The row that a statement gives, if any, and the text of its numbers."""
        statement = self.statements[index].strip()
        if keyword := _KEYWORD.match(statement):
            rest = statement[keyword.end() :]
            if keyword[1] != "property":
                return _TABLE if keyword[1] == "table" else _DEFAULT, rest
            self.properties.append(self.source.name(rest.strip()))
        elif statement.startswith("(") and ")" in statement:
            label, _, numbers = statement[1:].rpartition(")")
            return self._row(index, label), numbers
        elif statement:
            raise self._error(
                index,
                f"cannot read {excerpt(self.source.quote(statement))}. Start a row with the "
                "parents' states in brackets, 'table' or 'default'.",
            )
        return None, ""

    def _row(self, index: int, label: str) -> int:
        if ")" in label and ")" not in self.label_text:
            raise self._error(index, "this row has no closing ';'. Add it.")
        tokens = split_names(label, len(self.parents))
        if len(tokens) != len(self.parents):
            raise self._error(
                index,
                f"this row names {len(tokens)} states, but the parents of {self.name!r} are "
                f"{self.parents}. Name one state of each.",
            )
        if not self.state_numbers:
            self.state_numbers = [
                dict(zip(self.draft.entries[parent].states, itertools.count()))
                for parent in self.parents
            ]
        row = 0
        for parent, numbers, token in zip(self.parents, self.state_numbers, tokens, strict=True):
            state = self.source.name(token)
            if state not in numbers:
                hint = suggestion(state, list(numbers))
                raise self._error(index, f"{parent!r} has no state {state!r}.{hint}")
            row = row * len(numbers) + numbers[state]
        return row

    def _whole(self, given: dict[int, int], texts: list[str]) -> np.ndarray:
        """A ``table`` has the variable's own state changing slowest, the last parent's fastest."""
        index = given[_TABLE]
        if given.keys() - {_TABLE, _DEFAULT}:
            raise self._error(
                index, f"{self.name!r} has both a 'table' and labelled rows. Keep only one kind."
            )
        text = texts[list(given).index(_TABLE)]
        size = math.prod(self.shape)
        numbers = self.draft.parse(self.name, [text], size, lambda *_: self._place(index))
        rows = numbers.reshape(self.shape[-1], -1).T
        order = ""
        if self.parents:
            order = " (a 'table' lists its first state for every row, then its second, and so on)"
        self.draft.check_rows(rows, lambda row: (self._place(index), self._label(row) + order))
        return np.ascontiguousarray(rows)

    def _by_row(self, given: dict[int, int], texts: list[str]) -> np.ndarray:
        order, width = list(given), self.shape[-1]
        if texts:
            rows = self.draft.parse(
                self.name, texts, width, lambda at, _: self._place(given[order[at]])
            )
            self.draft.check_rows(
                rows, lambda at: (self._place(given[order[at]]), self._label(order[at]))
            )
        if _DEFAULT not in given and len(given) < self.row_count:
            missing = next(row for row in itertools.count() if row not in given)
            raise self.draft.error(
                self.place, f"{self._label(missing)} is missing. Add it, or a 'default' row."
            )
        table = np.empty((self.row_count, width))
        if _DEFAULT in given:
            at = order.index(_DEFAULT)
            table[:] = rows[at]
            rows = np.delete(rows, at, axis=0)
            del order[at]
        table[order] = rows
        return table

    def _label(self, row: int) -> str:
        if row >= 0:
            return self.draft.label(self.name, row)
        return f"the {'default row' if row == _DEFAULT else 'table'} of {self.name!r}"

    def _place(self, index: int) -> int:
        statement = self.statements[index]
        indent = len(statement) - len(statement.lstrip())
        return self.start + sum(map(len, self.statements[:index])) + index + indent

    def _error(self, index: int, message: str) -> NetworkError:
        return self.draft.error(self._place(index), message)
