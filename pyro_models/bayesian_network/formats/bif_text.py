"""BIF text with its comments removed and its free text set aside.

What remains has punctuation only where it is syntax, so whole tables can be split at once.
"""

import re

from pyro_models.bayesian_network.formats.draft import CUT_OFF, file_error
from pyro_models.bayesian_network.variables import NetworkError

# A name that needs no quotes.
WORD = re.compile(r'(?:[^\s,;|(){}\[\]"/]|/(?![/*]))++')

_STRING = r'"((?:[^"\\]++|\\.)*+)"'
_COMMENT = r"//[^\n]*+|/\*.*?\*/"
_OPENING = re.compile(r'"|//|/\*|property(?=[\s";/])')
_STRING_OR_COMMENT = re.compile(f"{_STRING}|{_COMMENT}", re.DOTALL)
_QUOTED_PROPERTY = re.compile(rf"(?:\s|{_COMMENT})*+{_STRING}(?:\s|{_COMMENT})*+;", re.DOTALL)
# In an unquoted property a comment must follow a space, so that a URL is kept whole.
_PROPERTY_PART = re.compile(r'"[^"\n]*+"|(?<=\s)(//[^\n]*+|/\*.*?(?:\*/|\Z))|(;)', re.DOTALL)
_ESCAPE = re.compile(r'\\(["\\])')


class BifText:
    """``text`` has the file's lines. A property or an odd name is a token like ``"12`` in it."""

    def __init__(self, data: bytes, file: str) -> None:
        self.file = file
        self.strings: dict[str, str] = {}
        self._tokens: dict[str, str] = {}
        try:
            self.text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise file_error(
                file,
                1 + error.object.count(b"\n", 0, error.start),
                "this is not UTF-8 text. Save it as UTF-8, or add .gz to its name if it is "
                f"gzipped. {CUT_OFF}",
            ) from None
        if "\r" in self.text:
            self.text = self.text.replace("\r\n", "\n").replace("\r", "\n")
        if any(mark in self.text for mark in ('"', "/", "property")):
            self.text = self._mask()

    def line_of(self, offset: int) -> int:
        return 1 + self.text.count("\n", 0, offset)

    def name(self, token: str) -> str:
        return self.strings.get(token, token)

    def quote(self, masked: str) -> str:
        """A piece of ``text`` with its tokens spelled out, for a message."""
        return re.sub(r'"\d+', lambda token: f'"{self.name(token[0])}"', masked)

    def _mask(self) -> str:
        text, position = self.text, 0
        pieces = []
        before = ""  # The last two characters of syntax.
        while opening := _OPENING.search(text, position):
            start = opening.start()
            plain = text[position:start]
            before = (before + "".join(plain.rsplit(None, 2)[-2:]))[-2:]
            if opening[0] != "property":
                mask, position = self._string_or_comment(start)
            elif before.endswith((";", "{", "}")) and before != "]{":
                mask, position = self._property(opening.end())
            else:
                mask, position = opening[0], opening.end()
            before = (before + mask.strip())[-2:]
            pieces += [plain, mask, "\n" * text.count("\n", start, position)]
        return "".join([*pieces, text[position:]])

    def _string_or_comment(self, start: int) -> tuple[str, int]:
        found = _STRING_OR_COMMENT.match(self.text, start)
        if not found:
            raise self._unclosed(start, '"' if self.text[start] == '"' else "*/")
        if found[1] is None:
            return " ", found.end()
        name = _ESCAPE.sub(r"\1", found[1])
        return f" {name if WORD.fullmatch(name) else self._token(name)} ", found.end()

    def _property(self, start: int) -> tuple[str, int]:
        if quoted := _QUOTED_PROPERTY.match(self.text, start):
            value = _ESCAPE.sub(r"\1", quoted[1])
            return f"property {self._token(value)};", quoted.end()
        kept, position = [], start
        for part in _PROPERTY_PART.finditer(self.text, start):
            if part[1] or part[2]:
                kept.append(self.text[position : part.start()])
                position = part.end()
            if part[2]:
                return f"property {self._token(''.join(kept).strip())};", position
        raise self._unclosed(start, ";")

    def _token(self, string: str) -> str:
        token = self._tokens.setdefault(string, f'"{len(self._tokens)}')
        self.strings[token] = string
        return token

    def _unclosed(self, start: int, closing: str) -> NetworkError:
        message = f"what opens here has no closing {closing!r}. Add it. {CUT_OFF}"
        return file_error(self.file, self.line_of(start), message)
