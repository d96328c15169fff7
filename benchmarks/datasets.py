"""Readers for the MNIST images and the two corpora of word counts."""

import gzip
import os
from pathlib import Path

import numpy as np
import scipy.sparse
import torch

DIRECTORY = Path(os.environ.get("DATA_DIR", Path(__file__).parents[2] / "shared" / "data"))


def mnist(part: str) -> torch.Tensor:
    """The grey levels in [0, 1] of part ``train`` or ``t10k``, shape ``(images, 784)``."""
    with gzip.open(DIRECTORY / "mnist" / f"{part}-images-idx3-ubyte.gz") as file:
        return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=16)).view(-1, 784) / 255


def associated_press() -> tuple[scipy.sparse.csr_array, list[str]]:
    """The counts and vocabulary of Blei, Ng and Jordan (2003)."""
    vocabulary = (DIRECTORY / "ap" / "vocab.txt").read_text().split()
    with gzip.open(DIRECTORY / "ap" / "ap.dat.gz", "rt") as file:
        documents = [line.replace(":", " ").split()[1:] for line in file]
    return _counts(documents, len(vocabulary)), vocabulary


def wikipedia() -> scipy.sparse.csr_array:
    """The training counts of Ranganath, Tang, Charlin and Blei (2015)."""
    with gzip.open(DIRECTORY / "def_wikipedia" / "train.dat.gz", "rt") as file:
        header, *lines = [line.split() for line in file]
    return _counts(lines[1::2], int(header[1]))


def _counts(documents: list[list[str]], terms: int) -> scipy.sparse.csr_array:
    """Each document alternates terms and their counts."""
    columns, values = np.concatenate(documents).astype(int).reshape(-1, 2).T
    rows = np.repeat(np.arange(len(documents)), [len(pairs) // 2 for pairs in documents])
    return scipy.sparse.csr_array((values, (rows, columns)), shape=(len(documents), terms))
