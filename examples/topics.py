"""Find topics, and topics of topics, in text with a deep exponential family."""

import csv
import json
import math
import re
import sysconfig
from pathlib import Path
from typing import Any

import corpus
import files
import matplotlib.pyplot as plt
import pandas as pd
import report
import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

import inference
from pyro_models import DeepExponentialFamily

NOT_MANUAL = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}
WEIGHTS, SETTINGS, VERSION = "topics.safetensors", "topics.json", 1
SHAPE = 0.3  # the default, 0.1, ties the layers too loosely for clear groups of topics


def python_documentation(words: int = 200) -> list[str]:
    """The docstrings of Python's standard library, in passages of about ``words`` words."""
    root, passages = Path(sysconfig.get_path("stdlib")), []
    for path in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        if path.parent.name not in NOT_MANUAL:
            source = path.read_text(encoding="utf-8", errors="replace")
            text = " ".join(re.findall(r'"""(.*?)"""', source, re.DOTALL)).split()
            passages += [" ".join(text[i : i + words]) for i in range(0, len(text) - 50, words)]
    return passages


def count_words(documents: list[str], stop_words: Path | None) -> tuple[Any, list[str]]:
    """A sparse matrix of counts, (documents, terms), and the word of each column."""
    if len(documents) < 10:
        raise ValueError(
            f"There are {len(documents)} documents; topics need at least 10. Give a file with one "
            "document a line, or a folder of .txt files."
        )
    ignored = ENGLISH_STOP_WORDS.union(
        corpus.words(files.read_text(stop_words)) if stop_words else []
    )
    vectorizer = CountVectorizer(
        analyzer=lambda text: [word for word in corpus.words(text) if word not in ignored],
        min_df=2,
        max_features=3000,
    )
    try:
        counts = vectorizer.fit_transform(documents)
    except ValueError as error:
        raise ValueError("No two documents share a word, stop words aside. Add text.") from error
    return counts, list(vectorizer.get_feature_names_out())


def load_model(folder: Path) -> tuple[DeepExponentialFamily, list[str]]:
    try:
        settings = json.loads(files.read_text(folder / SETTINGS))
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError) as error:
        raise ValueError(f"{folder} holds no model. Give the one that a fit named.") from error
    if settings.get("version") != VERSION:
        raise ValueError(f"{folder / SETTINGS} is not of format version {VERSION}. Fit again.")
    model = DeepExponentialFamily(len(settings["vocabulary"]), settings["units"], settings["shape"])
    inference.load(folder / WEIGHTS, model.model, model.guide)
    return model, settings["vocabulary"]


def score(documents: dict[str, str], folder: Path, seed: int, path: Path) -> None:
    """Write each document's shares of a saved model's topics; blank if it has no known word."""
    model, vocabulary = load_model(folder)
    vectorizer = CountVectorizer(analyzer=corpus.words, vocabulary=vocabulary)
    counts = vectorizer.transform(documents.values())
    names = [f"topic {i}: {' '.join(top)}" for i, top in enumerate(model.top_words(vocabulary, 3))]
    shares = pd.DataFrame(model.transform(counts, seed=seed).numpy(), list(documents), names)
    unknown = counts.getnnz(1) == 0
    shares.loc[unknown] = math.nan
    print(f"{len(shares)} documents, {unknown.sum()} of them without a word that the model knows")
    shares.to_csv(
        path,
        index_label="document",
        float_format="%.4f",
        quoting=csv.QUOTE_NONNUMERIC,  # some spreadsheets also split a name at a semicolon
        encoding="utf-8-sig",
        errors="backslashreplace",
    )
    print(f"Saved {path}")


def save_topics(topics: torch.Tensor, words: list[list[str]], path: Path) -> None:
    rows = math.ceil(len(words) / 5)
    figure, axes = plt.subplots(rows, 5, figsize=(13, 2 * rows), layout="constrained")
    for index, (axis, top) in enumerate(zip(axes.flat, words, strict=False)):
        axis.barh(top[::-1], topics[index].topk(len(top)).values.flip(0).numpy())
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
    parser.add_argument(
        "--stop-words", type=Path, help="a file of words to ignore, beside English's"
    )
    parser.add_argument(
        "--model", type=Path, help="the folder of a saved model: score the data with its topics"
    )
    options = parser.parse_args(arguments)
    if options.model and not options.data:
        parser.error("--model needs documents to score")

    options.output.mkdir(parents=True, exist_ok=True)
    if options.model:
        named = corpus.read_documents(options.data)
        return score(named, options.model, options.seed, options.output / "topic_shares.csv")
    documents = (
        corpus.read_documents(options.data).values() if options.data else python_documentation()
    )
    counts, vocabulary = count_words(list(documents), options.stop_words)
    print(f"{counts.shape[0]} documents, {counts.shape[1]} terms, {counts.sum()} words")

    torch.manual_seed(options.seed)
    model = DeepExponentialFamily(len(vocabulary), options.units, SHAPE)
    fit = model.fit(counts, steps=options.steps, seed=options.seed)
    # Named after the data, so that fitting other documents leaves this model alone.
    folder = options.output / f"{options.data.resolve().stem if options.data else 'python'}_topics"
    folder.mkdir(exist_ok=True)
    fit.save(folder / WEIGHTS)
    settings = {"version": VERSION, "units": model.units, "shape": SHAPE, "vocabulary": vocabulary}
    (folder / SETTINGS).write_text(json.dumps(settings))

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
    print(f"Saved the model. Score new documents with --model {folder}")


if __name__ == "__main__":
    report.run(main)
