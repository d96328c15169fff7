"""XML as a tree of elements that know their lines. No entity is expanded and no file opened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn
from xml.parsers import expat

from pyro_models.bayesian_network.formats.draft import CUT_OFF, excerpt, file_error
from pyro_models.bayesian_network.variables import NetworkError

SPACE = " \t\r\n"


@dataclass(slots=True)
class Element:
    tag: str
    attributes: dict[str, str]
    line: int
    children: dict[str, list["Element"]] = field(default_factory=dict)
    text: str = ""

    def all(self, tag: str) -> list["Element"]:
        return self.children.get(tag, [])


def parse_elements(data: bytes, file: str, contents: Mapping[str, Sequence[str]]) -> Element:
    """Returns the document, tagged "". ``contents`` lists the tags allowed in each parent tag."""
    parser = expat.ParserCreate()
    stack = [Element("", {}, 1)]
    pieces: list[str] = []

    def refuse(message: str) -> NoReturn:
        raise file_error(file, parser.CurrentLineNumber, message)

    def take_text() -> str:
        text = "".join(pieces)
        pieces.clear()
        if stack[-1].tag in contents and text.strip():
            refuse(f"stray text {excerpt(text)} ends here. Remove it, or put it in an element.")
        return text

    def start(tag: str, attributes: dict[str, str]) -> None:
        take_text()
        element = Element(tag.upper(), attributes, parser.CurrentLineNumber)
        allowed = contents.get(stack[-1].tag, ())
        if element.tag not in allowed:
            expected = ", ".join(f"<{name}>" for name in allowed) or "text"
            refuse(f"XMLBIF 0.3 has no <{tag}> here, only {expected}. Correct or remove it.")
        stack[-1].children.setdefault(element.tag, []).append(element)
        stack.append(element)

    def end(_: str) -> None:
        text = take_text()
        element = stack.pop()
        kept = element.tag == "TABLE" or element.attributes.get("xml:space") == "preserve"
        element.text = text if kept else text.strip(SPACE)

    def comment(text: str) -> None:
        if stack[-1].tag == "TABLE":  # Keeps the numbers apart and on their lines.
            pieces.append(" " + "\n" * text.count("\n"))

    def entity(name: str, *_: object) -> None:
        refuse(f"the XML entity {name!r} is not expanded. Remove it, and write its text in place.")

    parser.buffer_text = True
    parser.specified_attributes = True  # A long default would be copied into every element.
    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.CharacterDataHandler = pieces.append
    parser.CommentHandler = comment
    parser.EntityDeclHandler = parser.SkippedEntityHandler = entity
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        raise file_error(
            file,
            error.lineno,
            f"malformed XML at column {error.offset + 1}: {expat.ErrorString(error.code)}. Close "
            "every tag, write < as &lt; and & as &amp;, and save the file in the encoding that it "
            f"declares (UTF-8 if none). {CUT_OFF}",
        ) from None
    except NetworkError:
        raise
    except (LookupError, ValueError) as error:
        raise file_error(file, 1, f"{error}. Save and declare the file as UTF-8.") from None
    return stack[0]
