"""Writes docs/reference/ from the docstrings. Run it with ``make docs``."""

import ast
import inspect
import os
import re
from pathlib import Path
from typing import Any

from public_api import RETURNED, definition, fields, is_ours, members, methods, public_objects

from pyro_models import rv
from pyro_models.layers.bayesian.weights import RandomWeights

FOLDER = Path(__file__).resolve().parent / "reference"
WIDTH = 96

# A name goes on the first page that has a prefix of its defining module.
PAGES = {
    "variational": ("Variational fits", ["inference.variational"]),
    "inference": ("Sampling, prediction and models", ["inference"]),
    "random-variables": (
        "Random variables and distributions",
        ["pyro_models.rv", "pyro_models.distributions"],
    ),
    "flows": (
        "Reversible layers and discrete flows",
        ["pyro_models.layers.reversible", "pyro_models.layers.discrete"],
    ),
    "gaussian-processes": ("Gaussian processes", ["pyro_models.layers.gaussian_process"]),
    "output-layers": ("Output layers", ["pyro_models.layers.stochastic"]),
    "bayesian-layers": ("Bayesian layers", ["pyro_models.layers"]),
    "bayesian-networks": ("Bayesian networks", ["pyro_models.bayesian_network"]),
    "models": ("Ready models and guides", ["pyro_models"]),
}
NOTICE = "<!-- Built from docstrings by `make docs`. Edit those, not this page. -->"

CONSTRUCTORS = """## A function for each distribution

```py
rv.Normal(*parameters, sample_shape=(), value=None, name=None, infer=None) -> RandomVariable
```

There is one for every class of `pyro.distributions` and of `pyro_models.distributions`; `dir(rv)`
lists them. Each takes its distribution's parameters, and the keywords of
[`random_variable`](#random_variable)."""


def parameters(function: ast.FunctionDef) -> list[str]:
    def shown(argument: ast.arg, default: ast.expr | None = None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    given = function.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parts = list(map(shown, positional, defaults))
    if given.vararg or given.kwonlyargs:
        parts.append("*" + (shown(given.vararg) if given.vararg else ""))
    parts += map(shown, given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        parts.append("**" + shown(given.kwarg))
    return [part for part in parts if part not in ("self", "cls")]


def call(name: str, parts: list[str], returns: ast.expr | None = None) -> str:
    end = f" -> {ast.unparse(returns).strip(chr(39))}" if returns else ""
    if len(line := f"{name}({', '.join(parts)}){end}") <= WIDTH:
        return line
    rows = ["   "]
    for part in parts:
        if len(rows[-1]) + len(part) + 2 > WIDTH:
            rows.append("   ")
        rows[-1] += f" {part},"
    return "\n".join([f"{name}(", *rows, f"){end}"])


def signature(thing: Any, name: str) -> str:
    if not inspect.isclass(thing):
        node = definition(thing)
        return call(name, parameters(node), node.returns)
    if declared := fields(thing):
        return call(
            name, [f"{ast.unparse(f.target)}: {ast.unparse(f.annotation)}" for f in declared]
        )
    for base in filter(is_ours, thing.__mro__):
        if constructor := methods(base).get("__init__"):
            return call(name, parameters(constructor))
    return f"class {name}({', '.join(map(ast.unparse, definition(thing).bases))})"


def markdown(docstring: str | None) -> str:
    """Turn a docstring's sections into lists, and its literals into Markdown's."""
    text = re.sub(r":\w+:`~?([^`]+)`", r"`\1`", docstring or "").replace("``", "`")

    def section(match: re.Match[str]) -> str:
        body = inspect.cleandoc("\n" + match[2])
        if match[1] == "Example":
            return f"```py\n{body}\n```\n"
        if match[1] == "Returns":
            return f"Returns: {body}\n"
        body = re.sub(r"^([\w*, ]+?):(?=\s)", r"- `\1`:", body, flags=re.MULTILINE)
        body = re.sub(r"^ +", "  ", body, flags=re.MULTILINE)
        return f"{match[1].replace('Args', 'Arguments')}:\n\n{body}\n"

    headed = r"^(Args|Attributes|Returns|Raises|Example):\n((?:\n?    .*\n?)+)"
    text = re.sub(r"^(?:(?:>>>|\.\.\.) .*\n?)+", r"```py\n\g<0>\n```", text, flags=re.MULTILINE)
    text = re.sub(headed, section, text, flags=re.MULTILINE).replace("::\n", ":\n")
    # Outside code, a star or an angle bracket is mathematics and not markup.
    pieces = re.split(r"(```[^`]*```|`[^`]*`|^    .*$)", text, flags=re.MULTILINE)
    pieces[::2] = [re.sub(r"(\*(?! )|<(?=\w))", r"\\\1", piece) for piece in pieces[::2]]
    return "".join(pieces).strip()


def page_of(thing: Any) -> str:
    return next(
        page
        for page, (_, prefixes) in PAGES.items()
        if any(f"{thing.__module__}.".startswith(f"{prefix}.") for prefix in prefixes)
    )


def is_twin(thing: Any) -> bool:
    return inspect.isclass(thing) and issubclass(thing, RandomWeights)


def link(thing: Any) -> str:
    anchor = "twins-of-torchs-layers" if is_twin(thing) else thing.__name__.lower()
    return f"[`{thing.__name__}`]({page_of(thing)}.md#{anchor})"


def method_entry(node: ast.FunctionDef, text: str | None) -> str:
    if any("property" in ast.unparse(mark) for mark in node.decorator_list):
        head = node.name
    else:
        plain = [re.sub(r": .*?( = |$)", lambda m: m[1].strip(), p) for p in parameters(node)]
        head = f"{node.name}({', '.join(plain)})"
    body = re.sub(r"\n(?=.)", "\n  ", markdown(text))
    return f"- **`.{head}`**\n  {body}"


def entry(thing: Any, public: dict[Any, str]) -> str:
    source = Path(os.path.relpath(inspect.getfile(thing), FOLDER)).as_posix()
    name = public[thing].removeprefix("pyro_models.")
    head = f"```py\n{signature(thing, name)}\n```"
    if public[thing] in RETURNED:  # users do not construct these, so only fields are of interest
        head = f"```py\n{signature(thing, thing.__name__)}\n```" if fields(thing) else ""
    bases = [link(base) for base in getattr(thing, "__mro__", ())[1:] if base in public]
    blocks = [
        f"## {thing.__name__}",
        head,
        markdown(ast.get_docstring(definition(thing))),
    ]
    if inspect.isclass(thing):
        blocks.append("\n".join(method_entry(*member) for member in members(thing, public)))
    blocks.append(
        (f"Has the methods of {', '.join(bases)}. " if bases else "") + f"[Source]({source})"
    )
    return "\n\n".join(filter(None, blocks))


def twins_entry(twins: list[type]) -> str:
    """One entry for the layers that differ only in their twin and their estimator."""
    texts = (" ".join(markdown(ast.get_docstring(definition(twin))).split()) for twin in twins)
    rows = [f"| `{twin.__name__}` | {text} |" for twin, text in zip(twins, texts, strict=True)]
    blocks = [
        "## Twins of torch's layers",
        f"```py\n{signature(RandomWeights, 'layers.LinearFlipout')}\n```",
        markdown(ast.get_docstring(definition(RandomWeights))),
        "\n".join(["| Layer | What it is |", "| --- | --- |", *rows]),
        f"They have the methods of {link(RandomWeights.__base__)}.",
    ]
    return "\n\n".join(blocks)


def pages() -> dict[str, str]:
    """The text of each page, by file name."""
    public = public_objects()
    built, index = {}, ["| Page | Names |", "| --- | --- |"]
    for page, (title, _) in sorted(PAGES.items(), key=lambda item: item[1][1][0]):
        things = [thing for thing in public if page_of(thing) == page]
        things.sort(key=lambda thing: (public[thing] in RETURNED, thing.__name__.lower()))
        entries = [entry(thing, public) for thing in things if not is_twin(thing)]
        if twins := list(filter(is_twin, things)):
            entries.insert(0, twins_entry(twins))
        if rv.random_variable in things:
            entries.insert(0, CONSTRUCTORS)
        built[f"{page}.md"] = [f"# {title}", NOTICE, "[All names](README.md)", *entries]
        index.append(f"| [{title}]({page}.md) | {', '.join(map(link, things))} |")
    built["README.md"] = [
        "# API reference",
        NOTICE,
        "Names that start with `inference.` are in that package, and all others in `pyro_models`.\n"
        "Methods that behave as in torch or Pyro, such as `log_prob`, are left out.",
        "\n".join(index),
    ]
    return {name: "\n\n".join(blocks) + "\n" for name, blocks in built.items()}


if __name__ == "__main__":
    built = pages()
    for stale in FOLDER.glob("*.md"):
        stale.unlink()
    for name, text in built.items():
        (FOLDER / name).write_text(text, "utf-8")
