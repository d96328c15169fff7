"""Reading documents, and splitting them into words."""

import re
import unicodedata
from pathlib import Path

import files

# Vowel signs of Indic and other scripts are marks, which \w leaves out.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c)[0] == "M")
_UNSPACED = "\u0e01-\u0e3a\u0e40-\u0e4e\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u9fff"
_PAIRS = re.compile(f"(?=([{_UNSPACED}]{{2}}))")
_WORDS = re.compile(rf"[\w{_MARKS}]+")
_KEPT = re.compile(r"[^\d_]{3,}|[가-힣]{2}")


def words(text: str) -> list[str]:
    """Words of three or more letters, or of two Korean syllables, in lower case.

    Chinese, Japanese and Thai have no spaces, so they give overlapping pairs of characters.
    """
    text = unicodedata.normalize("NFKC", text).lower()
    spaced = _WORDS.findall(re.sub(f"[{_UNSPACED}]+", " ", text))
    return [*filter(_KEPT.fullmatch, spaced), *_PAIRS.findall(text)]


def read_documents(path: Path) -> dict[str, str]:
    """By name, the lines of a file or the .txt files under a folder, unless blank or hidden."""
    if path.is_dir():
        visible = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)
        ]
        if others := [file for file in visible if file.suffix.lower() != ".txt"]:
            print(f"Left out {len(others)} files that do not end in .txt, such as {others[0].name}")
        # The leading ./ keeps a spreadsheet from running a name such as =1+1.txt as a formula.
        texts = {
            f"./{file.relative_to(path).as_posix()}": files.read_text(file)
            for file in visible
            if file.suffix.lower() == ".txt"
        }
    else:
        lines = files.read_text(path).split("\n")
        texts = {f"line {number}": line for number, line in enumerate(lines, 1)}
    texts = {name: text for name, text in texts.items() if text.strip()}
    if not texts:
        raise ValueError(
            f"{path} holds no text. Give a file with one document a line, or a folder of "
            ".txt files."
        )
    return texts
