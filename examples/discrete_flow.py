"""Model windows of characters with three autoregressive discrete flows, and draw new ones."""

import math
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import files
import pyro
import report
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

import inference
from pyro_models import layers

MAX_ALPHABET = 128
MAX_SCORED = 5000
OTHER = "\N{REPLACEMENT CHARACTER}"


class CharacterFlow(nn.Module):
    def __init__(self, length: int, vocab_size: int, hidden: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.base = layers.TrainableCategorical(length, vocab_size)
        networks = [
            layers.MADE(length, vocab_size, hidden_dims=[hidden, hidden], order=order)
            for order in ("left-to-right", "right-to-left", "left-to-right")
        ]
        self.flow = layers.ReversibleSequential(*map(layers.DiscreteAutoregressiveFlow, networks))

    def model(self, codes: Tensor) -> None:
        with pyro.plate("data", len(codes)):
            x = one_hot(codes, self.vocab_size).float()
            pyro.sample("x", self.flow.distribution(self.base), obs=x)


def encode(text: str) -> tuple[Tensor, list[str]]:
    """Codes and their characters. Past the commonest, all characters share one code."""
    points, codes, counts = torch.tensor([ord(character) for character in text]).unique(
        return_inverse=True, return_counts=True
    )
    by_count = counts.argsort(descending=True, stable=True)
    alphabet = [chr(point) for point in points[by_count[:MAX_ALPHABET]]]
    if len(points) > MAX_ALPHABET:
        alphabet[-1] = OTHER
        print(f"The {len(points) - MAX_ALPHABET + 1} rarest characters count as one, {OTHER}.")
    return by_count.argsort()[codes].clamp(max=MAX_ALPHABET - 1), alphabet


def read_characters(path: Path | None, least: int) -> str:
    text = " ".join(" ".join(topics.values()).split()) if path is None else files.read_text(path)
    text = unicodedata.normalize("NFC", text)
    if len(text) < least:
        raise ValueError(
            f"{path} holds {len(text)} characters, and at least {least} are needed. Give a longer "
            "text or a smaller --length."
        )
    return text


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__, "a UTF-8 text file (default: Python's language reference)")
    parser.add_argument("--length", type=int, default=8, help="characters in a window")
    parser.add_argument("--hidden", type=int, default=256, help="units in each hidden layer")
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args(arguments)
    length = options.length
    if length < 2:
        raise ValueError(f"--length must be at least 2, not {length}.")

    codes, alphabet = encode(read_characters(options.data, least=20 * length))
    cut, size = len(codes) * 9 // 10, len(alphabet)
    train = codes[:cut].unfold(0, length, 1)
    held_out = codes[cut:].unfold(0, length, length)[:MAX_SCORED]
    print(f"{len(codes)} characters of {size} kinds; the last tenth is held out")

    torch.manual_seed(options.seed)
    network = CharacterFlow(length, size, options.hidden)
    fit = inference.fit(
        network.model, None, train, steps=options.steps, batch_size=min(128, len(train))
    )

    counts = codes[:cut].bincount(minlength=size) + 0.5
    alone = -(counts / counts.sum()).log2()[held_out].mean()
    distribution = network.flow.distribution(network.base)
    with torch.no_grad():
        bits = -distribution.log_prob(one_hot(held_out, size)).mean() / length / math.log(2)
    print(f"held-out bits per character: independent characters {alone:.3f}, flow {bits:.3f}")
    for window in distribution.sample((8,)).argmax(-1):
        print(repr("".join(alphabet[code] for code in window)))
    report.save_losses(fit.losses, "Discrete flow", options.output / "discrete_flow_loss.png")


if __name__ == "__main__":
    report.run(main)
