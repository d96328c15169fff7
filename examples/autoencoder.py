"""Train a variational autoencoder on rows of numbers, and draw new rows."""

import math
from pathlib import Path

import files
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import report
import torch
from sklearn.datasets import load_digits

from pyro_models import VariationalAutoencoder


def read_rows(path: Path | None, ignored: list[str]) -> np.ndarray:
    if path is None:
        return load_digits().data / 16
    if path.suffix.lower() == ".npy":
        array = files.read_array(path)
        return array.reshape(len(array), -1).astype(float)
    table = files.read_table(path)
    numbered = list(table) == [str(index) for index in range(table.shape[1])]
    if pd.to_numeric(table.columns, errors="coerce").notna().all() and not numbered:
        raise ValueError(f"{path} starts with numbers. Add a header of column names.")
    table = table.drop(columns=[files.heading(table, name) for name in ignored])
    remedy = "Correct it, remove any title above the header, or leave the column out with --ignore"
    return np.column_stack([files.numbers(table, name, remedy) for name in table])


def save_images(rows: dict[str, np.ndarray], side: int, path: Path) -> None:
    figure, axes = plt.subplots(len(rows), 1, figsize=(10, 1.1 * len(rows)), layout="constrained")
    for axis, (title, images) in zip(axes, rows.items(), strict=True):
        padded = np.pad(images.reshape(-1, side, side), [(0, 0), (0, 0), (1, 1)], "minimum")
        axis.imshow(np.hstack(padded), cmap="gray_r")
        axis.set_title(title, fontsize=10)
        axis.set_axis_off()
    report.save(figure, path)


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__, "a CSV or .npy file, one example a row (default: digits)")
    parser.add_argument("--ignore", nargs="+", default=[], help="columns to leave out")
    parser.add_argument("--latent", type=int, default=8, help="size of the code")
    parser.add_argument("--steps", type=int, default=4000)
    options = parser.parse_args(arguments)

    data = read_rows(options.data, options.ignore)
    if len(data) < 2:
        raise ValueError(f"{options.data} needs at least two rows: one is held out.")
    shuffled = np.random.default_rng(options.seed).permutation(data)
    held_out, training = np.split(shuffled, [math.ceil(len(data) / 10)])

    # Values in [0, 1] are taken as probabilities of pixels; anything else gets normal noise.
    pixels = bool(data.min() >= 0 and data.max() <= 1)
    likelihood = "bernoulli" if pixels else "normal"
    torch.manual_seed(options.seed)
    vae = VariationalAutoencoder(data.shape[1], [128, 64], options.latent, likelihood=likelihood)
    fit = vae.fit(training, binarize=pixels, steps=options.steps, lr=3e-3, seed=options.seed)

    scored = torch.tensor(held_out).bernoulli() if pixels else held_out
    score = vae.log_likelihood(scored, particles=200).mean()
    print(f"{len(data)} rows of {data.shape[1]} features, {likelihood} likelihood")
    print(f"Held-out log-likelihood: {score:.2f} nats a row")

    report.save_losses(fit.losses, "Variational autoencoder", options.output / "vae_loss.png")
    drawn = vae.sample(1000, mean=pixels).numpy()
    np.save(options.output / "vae_draws.npy", drawn)
    side = math.isqrt(data.shape[1])
    if side > 4 and side**2 == data.shape[1]:
        pictures = {
            "held out": held_out[:16],
            "reconstructed": vae.reconstruct(held_out[:16]).numpy(),
            "newly drawn": drawn[:16],
        }
        save_images(pictures, side, options.output / "vae_images.png")


if __name__ == "__main__":
    report.run(main)
