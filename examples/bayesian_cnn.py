"""Train a Bayesian CNN and an ordinary one on labelled images, and compare their calibration."""

from pathlib import Path
from zipfile import BadZipFile

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import report
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import inference
from pyro_models import layers

DRAWS, BINS = 30, 8


def read_images(path: Path | None) -> tuple[Tensor, Tensor]:
    """Standardised images (N, channels, height, width) and class numbers (N,)."""
    if path is None:
        digits = load_digits()
        images, labels = digits.images, digits.target
    else:
        try:
            with np.load(path, allow_pickle=False) as arrays:
                images, labels = arrays["images"].astype(float), arrays["labels"]
        except (KeyError, TypeError, ValueError, EOFError, BadZipFile) as error:
            remedy = "Write it with numpy.savez(path, images=..., labels=...)"
            raise ValueError(f"{path} holds no arrays of images and labels. {remedy}.") from error
    if images.ndim not in (3, 4) or labels.shape != images.shape[:1] or len(labels) < 10:
        raise ValueError(
            f"{path} needs ten or more images, (N, height, width) or (N, height, width, channels), "
            f"and N labels; it has shapes {images.shape} and {labels.shape}."
        )
    if not np.isfinite(images).all() or not images.std():
        raise ValueError(f"The images in {path} must be finite, and not all of one shade.")
    images = (images - images.mean()) / images.std()
    x = torch.tensor(images, dtype=torch.float32).reshape(*images.shape[:3], -1).movedim(-1, 1)
    return x, torch.tensor(np.unique(labels, return_inverse=True)[1])


def network(convolution: type, linear: type, channels: int, classes: int, **options) -> nn.Module:
    return nn.Sequential(
        convolution(channels, 16, 3, padding=1, **options),
        nn.ReLU(),
        convolution(16, 32, 3, stride=2, padding=1, **options),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        linear(32 * 4 * 4, classes, **options),
    )


def train(net: nn.Module, x: Tensor, y: Tensor, steps: int) -> None:
    """Maximise the ELBO, which for a network without Bayesian layers is the likelihood."""

    def model(x, y):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Categorical(logits=layers.sample_prior(net)(x)), obs=y)

    def guide(x, y):
        layers.sample_posterior(net)

    inference.fit(model, guide, x, y, steps=steps, batch_size=64, lr=3e-3)


@torch.no_grad()
def log_probabilities(net: nn.Module, x: Tensor, draws: int) -> Tensor:
    """Log of the mean class probabilities over draws of the weights, (N, classes)."""
    net.eval()
    parts = (torch.stack([net(part) for _ in range(draws)]) for part in x.split(512))
    return torch.cat([part.log_softmax(-1).logsumexp(0) for part in parts]) - np.log(draws)


def plot_calibration(axis: plt.Axes, name: str, scores: Tensor, y: Tensor) -> str:
    """Accuracy against confidence, in bins that hold equally many images."""
    best, guess = scores.max(-1)
    confidence, correct = best.exp(), (guess == y).float()
    bins = confidence.argsort().tensor_split(min(BINS, len(y)))
    stated, seen = np.array([(confidence[rows].mean(), correct[rows].mean()) for rows in bins]).T
    axis.plot(stated, seen, "o-", label=name)
    return (
        f"{name}: accuracy {correct.mean():.3f}, calibration error {abs(stated - seen).mean():.3f}"
        f", log-likelihood {scores[range(len(y)), y].mean():.3f}"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__, "an .npz file with `images` and `labels` (default: digits)")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--noise", type=float, default=1.0, help="pixel noise of the second test")
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)

    x, y = read_images(options.data)
    test, training = torch.randperm(len(x)).tensor_split([len(x) // 3])
    sizes, prior = (x.shape[1], int(y.max()) + 1), layers.NormalPrior(scale=0.2)
    nets = {
        "ordinary": network(nn.Conv2d, nn.Linear, *sizes),
        "Bayesian": network(layers.Conv2dFlipout, layers.LinearFlipout, *sizes, weight_prior=prior),
    }
    for net in nets.values():
        train(net, x[training], y[training], options.steps)

    noisy = x[test] + options.noise * torch.randn_like(x[test])
    tests = {"Held-out images": x[test], f"With pixel noise of {options.noise:g} sd": noisy}
    figure, axes = plt.subplots(1, 2, figsize=(9, 4.2), sharey=True, layout="constrained")
    for axis, (title, images) in zip(axes, tests.items(), strict=True):
        print(title)
        axis.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
        for name, net in nets.items():
            scores = log_probabilities(net, images, DRAWS if name == "Bayesian" else 1)
            print(" ", plot_calibration(axis, name, scores, y[test]))
        axis.set(title=title, xlabel="confidence")
    axes[0].set_ylabel("accuracy")
    axes[0].legend()
    report.save(figure, options.output / "bayesian_cnn_calibration.png")


if __name__ == "__main__":
    report.run(main)
