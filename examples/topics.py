"""Find topics, and topics of topics, in text with a deep exponential family."""

import math
import re
import sysconfig
import unicodedata
from pathlib import Path

import files
import matplotlib.pyplot as plt
import report
import torch
from sklearn.feature_extraction.text import CountVectorizer

from pyro_models import DeepExponentialFamily

NOT_MANUAL = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}


def python_documentation(words: int = 200) -> list[str]:
    """The docstrings of Python's standard library, in passages of about ``words`` words."""
    root, passages = Path(sysconfig.get_path("stdlib")), []
    for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        if path.parent.name not in NOT_MANUAL:
            source = path.read_text(encoding="utf-8", errors="replace")
            text = " ".join(re.findall(r'"""(.*?)"""', source, re.DOTALL)).split()
            passages += [" ".join(text[i : i + words]) for i in range(0, len(text) - 50, words)]
    return passages


def read_documents(path: Path | None) -> list[str]:
    if path is None:
        return python_documentation()
    if path.is_dir():
        found = [file for file in sorted(path.rglob("[!.]*")) if file.suffix.lower() == ".txt"]
        texts = [files.read_text(file) for file in found]
    else:
        texts = files.read_text(path).split("\n")
    texts = [unicodedata.normalize("NFKC", text) for text in texts if text.strip()]
    if len(texts) < 10:
        raise ValueError(
            f"{path} holds {len(texts)} documents; topics need at least 10. Give a file with one "
            "document a line, or a folder of .txt files."
        )
    return texts


def save_topics(topics: torch.Tensor, words: list[list[str]], path: Path) -> None:
    rows = math.ceil(len(words) / 5)
    figure, axes = plt.subplots(rows, 5, figsize=(13, 2 * rows), layout="constrained")
    for index, (axis, top) in enumerate(zip(axes.flat, words, strict=False)):
        axis.barh(top[::-1], topics[index].topk(len(top)).values.flip(0))
        axis.set(title=f"topic {index}", xticks=[])
    for axis in axes.flat[len(words) :]:
        axis.set_axis_off()
    report.save(figure, path)


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(
        __doc__,
        "a text file with one document a line, or a folder of .txt files "
        "(default: the docstrings of Python's standard library)",
    )
    parser.add_argument("--units", type=int, nargs="+", default=[20, 6], help="size of each layer")
    parser.add_argument("--steps", type=int, default=800)
    options = parser.parse_args(arguments)

    documents = read_documents(options.data)
    vectorizer = CountVectorizer(
        stop_words="english", token_pattern=r"\b[^\W\d_]{3,}\b", min_df=2, max_features=3000
    )
    counts = vectorizer.fit_transform(documents)
    vocabulary = vectorizer.get_feature_names_out()
    print(f"{counts.shape[0]} documents, {counts.shape[1]} terms, {counts.sum()} words")

    torch.manual_seed(options.seed)
    # The default shape, 0.1, ties the layers too loosely for clear groups of topics.
    model = DeepExponentialFamily(len(vocabulary), options.units, shape=0.3)
    fit = model.fit(counts, steps=options.steps, seed=options.seed)

    words = model.top_words(vocabulary, 8)
    for index, top in enumerate(words):
        print(f"topic {index:2}: {' '.join(top)}")
    if len(options.units) > 1:
        for index, shares in enumerate(model.subtopics()):
            best = shares.topk(min(3, len(shares))).indices
            parts = [f"{'/'.join(words[topic][:2])} {shares[topic]:.0%}" for topic in best]
            print(f"group {index:2}: {', '.join(parts)}")
    save_topics(model.topics(), words, options.output / "topics.png")
    report.save_losses(fit.losses, "Deep exponential family", options.output / "topics_loss.png")


if __name__ == "__main__":
    report.run(main)
