"""Fit a banana and the centred eight schools with a flow guide, and draw it beside NUTS."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import report
import torch
from pyro.infer.autoguide import AutoNormal
from pyro.infer.reparam import LocScaleReparam

import inference
from pyro_models import FlowGuide

# Coaching effects on test scores, from Rubin (1981), Estimation in Parallel Randomized Experiments.
EFFECTS = torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERRORS = torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def banana():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(x**2, 0.5))


def eight_schools():
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(EFFECTS)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("effect", dist.Normal(theta, ERRORS), obs=EFFECTS)


def curve(draws) -> dict[str, np.ndarray]:
    return {"x": draws["x"].values, "y": draws["y"].values}


def funnel(draws) -> dict[str, np.ndarray]:
    offset = draws["theta"].values[..., 0] - draws["mu"].values
    return {"theta[0] - mu": offset, "log tau": np.log(draws["tau"].values)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for results")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    quiet = {"seed": options.seed, "progress": False}

    figure, rows = plt.subplots(
        2, 3, figsize=(8, 5), sharex="row", sharey="row", layout="constrained"
    )
    for axes, model, view in zip(rows, (banana, eight_schools), (curve, funnel), strict=True):
        panels = {}
        for label, make_guide in (("mean field", AutoNormal), ("flow", FlowGuide)):
            fit = inference.fit(model, make_guide(model), **quiet)
            khat = fit.diagnose(draws=10_000, seed=options.seed).khat
            elbo = -fit.losses[-300:].mean()
            print(f"{model.__name__}, {label}: ELBO {elbo:.2f}, k-hat {khat:.2f}")
            panels[label] = fit.sample(draws=2000, seed=options.seed)
        # NUTS itself cannot enter the neck of a centred funnel.
        easy = pyro.poutine.reparam(model, dict.fromkeys(["y", "theta"], LocScaleReparam(0.0)))
        panels["NUTS"] = inference.sample(easy, draws=500, target_accept=0.95, **quiet)
        for axis, (label, result) in zip(axes, panels.items(), strict=True):
            (x_name, x), (y_name, y) = view(result.posterior).items()
            axis.plot(x.ravel(), y.ravel(), ".", markersize=2, alpha=0.4)
            axis.set(title=f"{model.__name__}: {label}".replace("_", " "), xlabel=x_name)
        axes[0].set(ylabel=y_name)
    report.save(figure, options.output / "flow_guide.png")


if __name__ == "__main__":
    report.run(main)
