"""Train a deep Gaussian process on three MNIST digits, and time a step beside GPyTorch's DeepGP.

The network is Flatten, then sparse layers of 256, 256 and 3 units with 512 inducing points. In
both libraries the units of a layer share one kernel and one set of inducing points, the hidden
layers have fixed linear means and diagonal covariances, and a step draws one sample.
"""

import argparse
import gzip
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import gpytorch
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

import inference
from pyro_models import layers

MNIST = Path(__file__).parents[2] / "shared" / "data" / "mnist"
WIDTH, INDUCING, BATCH, RATE = 256, 512, 128, 0.03


def read_digits(folder: Path, part: str, digits: list[int]) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    matches = read(f"{part}-labels-idx1-ubyte.gz", 8)[:, None] == digits
    kept = matches.any(1)
    return torch.tensor(images[kept]) / 255, torch.tensor(matches[kept].argmax(1))


def build(images: Tensor) -> nn.Sequential:
    """The means are the principal components, then the identity (Salimbeni and Deisenroth 2017)."""
    rows = images.flatten(1)
    components = nn.Linear(rows.shape[1], WIDTH, bias=False).requires_grad_(False)
    components.weight.copy_(torch.linalg.eigh(rows.T.cov()).eigenvectors[:, -WIDTH:].T)
    net = nn.Sequential(
        nn.Flatten(),
        layers.SparseGaussianProcess(rows.shape[1], WIDTH, INDUCING, mean=components),
        layers.SparseGaussianProcess(WIDTH, WIDTH, INDUCING, mean=nn.Identity()),
        layers.SparseGaussianProcess(WIDTH, 3, INDUCING),
    )
    for hidden in net[1:3]:
        hidden.kernel.outputscale = 1e-3
    with torch.no_grad():
        net(images[:2048])  # places the inducing points
    return net


def train(net: nn.Module, images: Tensor, labels: Tensor, steps: int, seed: int) -> None:
    def model(x: Tensor, y: Tensor) -> None:
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Categorical(logits=layers.sample_prior(net)(x)), obs=y)

    def guide(x: Tensor, y: Tensor) -> None:
        layers.sample_posterior(net)

    inference.fit(model, guide, images, labels, steps=steps, batch_size=BATCH, lr=RATE, seed=seed)


class PeerLayer(gpytorch.models.deep_gps.DeepGPLayer):
    def __init__(self, ours: layers.SparseGaussianProcess) -> None:
        variational = gpytorch.variational
        family = {
            "diagonal": variational.MeanFieldVariationalDistribution,
            "full": variational.CholeskyVariationalDistribution,
        }[ours.covariance]
        values = family(INDUCING, batch_shape=torch.Size([ours.units]))
        strategy = variational.VariationalStrategy(self, ours.inducing_points.detach(), values)
        super().__init__(strategy, ours.in_features, ours.units)
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ours.in_features))
        self.kernel.base_kernel.lengthscale = ours.kernel.base_kernel.lengthscale.detach()
        self.kernel.outputscale = ours.kernel.outputscale.detach()
        self.mean = None if ours.has_gpytorch_mean else ours.mean

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        # DeepGP repeats the rows for each unit, so one copy gives every unit's mean.
        rows = x[..., 0, :, :]
        mean = x.new_zeros(x.shape[:-1]) if self.mean is None else self.mean(rows).mT
        return gpytorch.distributions.MultivariateNormal(mean, self.kernel(x))


class Peer(gpytorch.models.deep_gps.DeepGP):
    def __init__(self, ours: nn.Sequential) -> None:
        super().__init__()
        self.stack = nn.Sequential(*map(PeerLayer, ours[1:]))

    def forward(self, images: Tensor) -> Tensor:
        with gpytorch.settings.num_likelihood_samples(1):
            outputs = self.stack(images.flatten(1))
        return dist.Normal(outputs.mean, outputs.stddev).rsample()[0]


def step_seconds(
    net: nn.Module, kl: Callable[[], Tensor], images: Tensor, labels: Tensor, repeats: int
) -> float:
    """The median CPU time of a forward pass, a backward pass and Adam."""
    optimizer, times = torch.optim.Adam(net.parameters(), 1e-3), []
    for _ in range(repeats):
        start = time.process_time()
        optimizer.zero_grad()
        misfit = nn.functional.cross_entropy(net(images[:BATCH]), labels[:BATCH])
        (misfit + kl() / len(labels)).backward()
        optimizer.step()
        times.append(time.process_time() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=MNIST, help="folder of MNIST's four .gz files")
    parser.add_argument("--digits", type=int, nargs=3, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument(
        "--peer-steps", type=int, default=1, help="of DeepGP, which takes a minute and 11 GB"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.data.is_dir():
        sys.exit(f"error: {options.data} is absent. Pass --data, a folder of MNIST's .gz files.")
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    images, labels = read_digits(options.data, "train", options.digits)
    net = build(images)

    if options.steps:
        start = time.process_time()
        train(net, images, labels, options.steps, options.seed)
        print(f"{options.steps} steps of inference.fit: {time.process_time() - start:.1f} CPU s")
        test_images, test_labels = read_digits(options.data, "t10k", options.digits)
        with torch.no_grad():
            votes = sum(net.eval()(test_images).softmax(-1) for _ in range(8))
        accuracy = (votes.argmax(-1) == test_labels).double().mean()
        print(f"Digits {options.digits}: {accuracy:.2%} of {len(test_labels)} test images")

    ours = step_seconds(net.train(), lambda: layers.kl_divergence(net), images, labels, 9)
    print(f"One step: {ours:.3f} CPU s", flush=True)
    if options.peer_steps:
        peer = Peer(net)
        kl = peer.variational_strategy.kl_divergence
        theirs = step_seconds(peer, kl, images, labels, options.peer_steps)
        print(f"GPyTorch's DeepGP: {theirs:.3f} CPU s, {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
