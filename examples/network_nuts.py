"""Sample a small network's weights with NUTS, and compare that with a variational fit."""

from pathlib import Path

import arviz as az
import files
import matplotlib.pyplot as plt
import numpy as np
import report
import torch
from torch import nn

import inference
from pyro_models import BayesianNeuralNetwork, layers

HIDDEN = 8


def read_points(path: Path | None, x_name: str, y_name: str) -> tuple[np.ndarray, np.ndarray]:
    if path is not None:
        table = files.read_table(path)
        return files.numbers(table, x_name), files.numbers(table, y_name)
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0, 4, 40), rng.uniform(7, 10, 30)])
    return x, 50 + 10 * np.sin(x) + 2 * x + 1.5 * rng.normal(size=len(x))


def build_network() -> BayesianNeuralNetwork:
    # The first layer's prior sets how sharply the function may bend.
    wide = layers.NormalPrior(scale=2.0)
    net = nn.Sequential(
        layers.LinearLocalReparameterization(1, HIDDEN, weight_prior=wide, bias_prior=wide),
        nn.Tanh(),
        layers.LinearLocalReparameterization(HIDDEN, 1),
    )
    return BayesianNeuralNetwork(net).double()


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__, "a CSV file with a header (default: a curve with a gap)")
    parser.add_argument("--x", default="x", help="the input column")
    parser.add_argument("--y", default="y", help="the target column")
    parser.add_argument("--draws", type=int, default=1000, help="draws from each chain")
    parser.add_argument("--steps", type=int, default=3000, help="of the variational fit")
    options = parser.parse_args(arguments)

    x, y = read_points(options.data, options.x, options.y)
    torch.manual_seed(options.seed)
    bnn = build_network()
    bnn.standardize(x, y)
    post = inference.sample(
        bnn.model, x, y, draws=options.draws, target_accept=0.95, seed=options.seed
    )
    fit = bnn.fit(x, y, steps=options.steps, lr=0.01, seed=options.seed)

    grid = np.linspace(x.min() - 0.2 * np.ptp(x), x.max() + 0.2 * np.ptp(x), 200)
    curves = inference.predict(bnn.model, post, grid[::10], seed=options.seed).posterior_predictive
    attributes = post.posterior.attrs
    print(f"NUTS ({attributes['backend']}) took {attributes['sampling_time']:.1f} s")
    print(f"Divergences: {int(post.sample_stats['diverging'].sum())}")
    # Hidden units can swap places, so chains may disagree on weights and agree on the function.
    print(f"Largest R-hat of a prediction: {float(az.rhat(curves)['y'].max()):.3f}")

    figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
    for axis, title, posterior in zip(axes, ["NUTS", "Variational"], [post, fit], strict=True):
        predicted = bnn.predict(grid, posterior)
        bands = {"model and noise": predicted.variance, "model": predicted.model_variance}
        for alpha, (label, variance) in zip([0.15, 0.3], bands.items(), strict=True):
            low, high = (predicted.mean + side * variance.sqrt() for side in (-2, 2))
            axis.fill_between(
                grid, low, high, color="C0", alpha=alpha, lw=0, label=f"2 sd, {label}"
            )
        axis.plot(grid, predicted.mean, label="mean")
        axis.scatter(x, y, s=8, color="black")
        axis.set(title=title, xlabel=options.x)
        print(f"{title}: noise sd {predicted.noise_variance[0].sqrt():.3g}")
    axes[0].set_ylabel(options.y)
    axes[0].legend(fontsize=8)
    report.save(figure, options.output / "network_nuts.png")


if __name__ == "__main__":
    report.run(main)
