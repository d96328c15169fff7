"""Train a convolutional VAE with a normal code and categorical pixels."""

import math
from pathlib import Path

import files
import matplotlib.pyplot as plt
import numpy as np
import pyro
import report
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import inference
from pyro_models import condition, layers, rv


class ConvolutionalVAE(nn.Module):
    """For images (rows, height, width) whose pixels are whole numbers below ``levels``."""

    def __init__(self, height: int, width: int, levels: int, latent: int) -> None:
        super().__init__()
        self.levels, self.latent = levels, latent
        small = 32, math.ceil(height / 2), math.ceil(width / 2)
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Flatten(),
            layers.Normal(latent, in_features=math.prod(small), name="z"),
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent, math.prod(small)),
            nn.SiLU(),
            nn.Unflatten(1, small),
            nn.ConvTranspose2d(32, 16, 3, 2, 1, output_padding=(1 - height % 2, 1 - width % 2)),
            nn.SiLU(),
            layers.Categorical(levels, in_features=16, dim=1, name="pixels"),
        )

    def model(self, images: Tensor) -> None:
        with pyro.plate("data", len(images)), condition(pixels=images):
            self.decoder(rv.Normal(0.0, 1.0, sample_shape=[len(images), self.latent], name="z"))

    def guide(self, images: Tensor) -> rv.RandomVariable:
        with pyro.plate("data", len(images)):
            return self.encoder(images[:, None] / (self.levels - 1))


def read_images(path: Path | None) -> Tensor:
    images = load_digits().images if path is None else files.read_array(path)
    is_stack = images.ndim == 3 and len(images) > 1
    if not is_stack or not np.isin(images, range(256)).all() or not images.any():
        raise ValueError(
            f"{path} must hold one array (images, height, width) of whole numbers from 0 to 255, "
            "with at least two images that are not all blank."
        )
    return torch.tensor(images.astype(np.int64))


def save_images(rows: dict[str, Tensor], path: Path) -> None:
    figure, axes = plt.subplots(len(rows), 1, figsize=(10, 1.1 * len(rows)), layout="constrained")
    for axis, (title, images) in zip(axes, rows.items(), strict=True):
        axis.imshow(np.hstack(np.pad(images, [(0, 0), (0, 0), (1, 1)])), cmap="gray_r")
        axis.set_title(title, fontsize=10)
        axis.set_axis_off()
    report.save(figure, path)


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__, "a .npy file of grey images, 0 to 255 (default: digits)")
    parser.add_argument("--latent", type=int, default=8, help="size of the code")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args(arguments)

    torch.manual_seed(options.seed)
    images = read_images(options.data)
    images = images[torch.randperm(len(images))]
    held_out, training = images.tensor_split([min(math.ceil(len(images) / 10), 500)])
    vae = ConvolutionalVAE(*images.shape[1:], int(images.max()) + 1, options.latent)
    batch_size = min(64, len(training))
    inference.fit(
        vae.model, vae.guide, training, steps=options.steps, lr=3e-3, batch_size=batch_size
    )

    with torch.no_grad():
        loss = inference.ELBO(vae.model, vae.guide, particles=10)(held_out)
        print(f"Held-out bound: {loss / held_out.numel() / math.log(2):.3f} bits a pixel")
        shades = torch.arange(float(vae.levels))
        codes = vae.guide(held_out[:16]).distribution.mean
        drawn = vae.decoder(torch.randn(16, options.latent))
        pictures = {
            "held out": held_out[:16],
            "reconstructed": vae.decoder(codes).distribution.probs @ shades,
            "new codes: mean pixels": drawn.distribution.probs @ shades,
            "new codes: drawn pixels": drawn.value,
        }
    save_images(pictures, options.output / "convolutional_vae.png")


if __name__ == "__main__":
    report.run(main)
