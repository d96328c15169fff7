"""Runs each page's Python blocks in one namespace, and checks its commands and links."""

import re
import shlex
from pathlib import Path

import matplotlib
import pyro
import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WRITTEN = [*PAGES, ROOT / "benchmarks" / "README.md"]
REFERENCE = sorted((ROOT / "docs" / "reference").glob("*.md"))
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(page, language="python"):
    return [code for kind, code in FENCE.findall(page.read_text("utf-8")) if kind == language]


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def relative(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        for number, block in enumerate(blocks(page), 1):
            exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", WRITTEN, ids=relative)
def test_no_block_escapes_its_test(page):
    assert {kind for kind, _ in FENCE.findall(page.read_text("utf-8"))} <= {"python", "sh", "text"}


def script_faults(words):
    """What is wrong with `python WORDS`, judged by the source: benchmarks need their peers."""
    if words[0] == "-m":
        if not words[1].startswith("benchmarks"):
            return []
        stem = ROOT / words[1].replace(".", "/")
        script, arguments = stem / "__main__.py" if stem.is_dir() else f"{stem}.py", words[2:]
    else:
        script, arguments = ROOT / words[0], words[1:]
    if not Path(script).is_file():
        return ["no such script"]
    shared = [ROOT / "examples" / "report.py"] if "examples" in words[0] else []
    shared += [ROOT / "benchmarks" / "processes.py"] if words[0] == "-m" else []
    source = "".join(Path(path).read_text("utf-8") for path in [script, *shared])
    options = [word.split("=")[0] for word in arguments if word.startswith("--")]
    return [option for option in options if option != "--help" and f'"{option}"' not in source]


def make_faults(words):
    folder, words = (words[1], words[2:]) if words[:1] == ["-C"] else (".", words)
    rules = (ROOT / folder / "Makefile").read_text("utf-8")
    patterns = {word: rf"^{word.split('=')[0]}{' *[?]=' if '=' in word else ':'}" for word in words}
    return [word for word, rule in patterns.items() if not re.search(rule, rules, re.MULTILINE)]


def command_faults(line):
    words = shlex.split(line, comments=True)
    while words and re.match(r"[A-Z_]+=", words[0]):
        words.pop(0)
    program = Path(words[0]).name if words else None
    if program == "make":
        return make_faults(words[1:])
    if program in ("python", "python3"):
        return script_faults(words[1:])
    return [] if program in (None, "cd", "git", "pip") else ["unknown program"]


@pytest.mark.parametrize("page", WRITTEN, ids=relative)
def test_commands_exist(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").replace("&&", "\n").splitlines()
    spans = (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page)))
    lines += [span for span in spans if span.startswith(("python ", "make "))]
    assert {line: faults for line in lines if (faults := command_faults(line))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "make tset",
        "make PYTHN=python3 test",
        "python examples/absent.py",
        "python examples/topics.py --absent 3",
        "python -m benchmarks.absent",
        "python -m benchmarks.nuts --absent",
        "pyhton examples/demo.py",
    ],
)
def test_a_wrong_command_is_noticed(line):
    assert command_faults(line)


def anchors(page):
    """The anchors that a git host gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", WRITTEN + REFERENCE, ids=relative)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_every_page_is_linked():
    texts = {page: prose(page) for page in PAGES}
    unlinked = [
        page.name
        for page in PAGES[1:]
        if not any(re.search(rf"[(/]{page.name}[)#]", text) for text in texts.values())
    ]
    assert unlinked == []
