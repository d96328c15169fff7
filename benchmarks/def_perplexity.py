"""Held-out perplexity on Associated Press news: a 100-30-15 DEF beside scikit-learn's LDA.

Both infer a held-out document's topics from a tenth of its words, and score the rest by their
mean word probabilities (Ranganath et al. 2015). Settings are chosen with ``--validation``.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import scipy.sparse
import torch
from sklearn.decomposition import LatentDirichletAllocation

from benchmarks import datasets
from pyro_models import DeepExponentialFamily

UNITS, TEST_DOCUMENTS, VALIDATION_DOCUMENTS, SEEN_SHARE = [100, 30, 15], 400, 200, 0.1
Counts = scipy.sparse.csr_array


def split(counts: Counts, validation: bool) -> tuple[Counts, Counts, Counts]:
    """The training documents, and the seen and scored words of the held-out ones."""
    rng = np.random.default_rng(0)
    ends = np.cumsum([TEST_DOCUMENTS, VALIDATION_DOCUMENTS])
    test, tuning, train = np.split(rng.permutation(counts.shape[0]), ends)
    held_out = counts[tuning if validation else test]
    seen = held_out.copy()
    seen.data = rng.binomial(seen.data, SEEN_SHARE)
    seen.eliminate_zeros()
    return counts[train], seen, held_out - seen


def perplexity(shares: np.ndarray, topics: np.ndarray, scored: Counts) -> float:
    """From each document's shares of the topics, and each topic's weights of the terms."""
    probabilities = shares @ (topics / topics.sum(1, keepdims=True))
    return float(np.exp(-scored.multiply(np.log(probabilities)).sum() / scored.sum()))


@contextmanager
def table_row(name: str) -> Iterator[list[float]]:
    """Times its block, which appends a perplexity."""
    result: list[float] = []
    cpu, wall = time.process_time(), time.perf_counter()
    yield result
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(f"| {name} | {result[0]:.0f} | {cpu:.0f} | {wall:.0f} |", flush=True)


def show_topics(model: DeepExponentialFamily, train: Counts, vocabulary: list[str]) -> None:
    """The largest topics, and for the largest units above them, the topics that they favour."""
    words = [" ".join(topic) for topic in model.top_words(vocabulary, 6)]
    factors = model.document_guide.factors
    sizes = factors[0].mean.sum(0) * model.weight_guide[0].mean.sum(1)
    print("\nLargest topics, with their share of the words:")
    for topic in sizes.topk(10).indices.tolist():
        print(f"  {sizes[topic] / train.sum():.1%} {words[topic]}")
    print("\nLargest topics of topics, with the shares of their main topics:")
    groups = model.subtopics()
    for unit in factors[1].mean.sum(0).topk(8).indices.tolist():
        print(f"  unit {unit}")
        for topic in groups[unit].topk(4).indices.tolist():
            print(f"    {groups[unit, topic]:.0%} {words[topic]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--validation", action="store_true", help="score the tuning documents")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--shapes", type=float, nargs="*", default=[0.1], help="one DEF for each")
    parser.add_argument(
        "--priors",
        nargs="*",
        default=["0.01,0.01", "0.1,0.05"],
        help="one LDA for each 'document,topic' pair",
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts, vocabulary = datasets.associated_press()
    train, seen, scored = split(counts, options.validation)
    print("| Model | Perplexity | CPU s | Wall s |\n" + "| --- " * 4 + "|")
    with table_row("word frequencies") as result:
        frequencies = train.sum(0)[None] + 0.5
        result.append(perplexity(np.ones((seen.shape[0], 1)), frequencies, scored))
    for priors in options.priors:
        document_prior, topic_prior = map(float, priors.split(","))
        with table_row(f"LDA, priors {priors}") as result:
            lda = LatentDirichletAllocation(
                UNITS[0],
                doc_topic_prior=document_prior,
                topic_word_prior=topic_prior,
                max_iter=30,
                random_state=0,
            ).fit(train)
            result.append(perplexity(lda.transform(seen), lda.components_, scored))
    models = []
    for shape in options.shapes:
        with table_row(f"DEF, shape {shape}") as result:
            torch.manual_seed(0)
            model = DeepExponentialFamily(len(vocabulary), UNITS, shape)
            model.fit(train, steps=options.steps, progress=False)
            shares, topics = model.transform(seen).double(), model.topics().double()
            result.append(perplexity(shares.numpy(), topics.numpy(), scored))
        models.append(model)
    for model in models:
        print(f"\nDEF, shape {model.shape}")
        show_topics(model, train, vocabulary)


if __name__ == "__main__":
    main()
