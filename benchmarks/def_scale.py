"""Peak memory and speed of a 100-30-15 DEF on 100,000 simulated documents of 10,000 terms."""

import argparse
import resource
import sys
import time

import numpy as np
import scipy.sparse
import torch

from pyro_models import DeepExponentialFamily

TERMS, TOPICS, WORDS = 10_000, 50, 200


def simulate(documents: int, rng: np.random.Generator) -> scipy.sparse.csr_array:
    """Each document draws half of its words from each of two sparse topics."""
    topics = rng.dirichlet(np.full(TERMS, 0.05), TOPICS)
    chosen = rng.integers(TOPICS, size=2 * documents)
    words = np.empty((2 * documents, WORDS // 2), np.int32)
    for index, topic in enumerate(topics):
        words[chosen == index] = rng.choice(TERMS, words[chosen == index].shape, p=topic)
    parts = np.ones(words.size, np.int32), words.ravel(), np.arange(documents + 1) * WORDS
    counts = scipy.sparse.csr_array(parts, shape=(documents, TERMS))
    counts.sum_duplicates()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=100_000)
    parser.add_argument("--batch-size", type=int, default=5000)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    counts = simulate(options.documents, np.random.default_rng(0))
    model, stamps = DeepExponentialFamily(TERMS, [100, 30, 15]), []

    def stamp(_) -> None:
        stamps.append((time.process_time(), time.perf_counter()))

    stamp(None)
    fit = model.fit(counts, batch_size=options.batch_size, epochs=options.epochs, callbacks=[stamp])
    times = np.diff(stamps, axis=0)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    losses = [part.mean() / counts.sum() for part in np.array_split(fit.losses, options.epochs)]
    print(f"{counts.shape[0]:,} x {TERMS:,}, {counts.nnz:,} non-zero counts")
    print(f"Peak resident memory: {peak / 1e9:.2f} GB")
    print("Checks and first step: {:.1f} s of CPU, {:.1f} s in all".format(*times[0]))
    print("Later steps: {:.0f} ms of CPU, {:.0f} ms in all".format(*1e3 * times[1:].mean(0)))
    print("Loss a word, by epoch:", *(f"{loss:.2f}" for loss in losses))


if __name__ == "__main__":
    main()
