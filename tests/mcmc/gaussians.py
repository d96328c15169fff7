"""Gaussian log densities as C functions, to test the sampler without Pyro or the compiler."""

import numba
import numpy as np

from inference.mcmc.chain import Chain
from inference.mcmc.state import Settings, initial_state, random_words

DOUBLES = numba.types.CPointer(numba.float64)


@numba.cfunc(numba.int32(DOUBLES, DOUBLES, DOUBLES, DOUBLES), fastmath=True)
def _quadratic(position, value, gradient, workspace):
    size = int(workspace[0])
    value[0] = 0.0
    for i in range(size):
        pull = 0.0
        for j in range(size):
            pull -= workspace[1 + i * size + j] * position[j]
        gradient[i] = pull
        value[0] += 0.5 * pull * position[i]
    return 0


class Gaussian:
    address = fallback_address = _quadratic.address

    def __init__(self, covariance, cost=1000.0):
        self.covariance, self.precision = covariance, np.linalg.inv(covariance)
        self.size, self.cost = len(covariance), cost

    def new_workspace(self):
        return np.concatenate([[self.size], self.precision.ravel()])

    def run(self, seed, draws=1000, warmup=1000, target_accept=0.8):
        position = np.random.default_rng(seed).uniform(-2, 2, self.size)
        state = initial_state(position, -self.precision @ position, random_words(seed))
        chain = Chain(self, state, Settings(warmup, target_accept, 10), draws)
        chain.run()
        return chain.result()


def covariance_with(deviations, seed=0):
    """A covariance with these standard deviations along random directions."""
    rotation, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(deviations),) * 2))
    return rotation * np.square(deviations) @ rotation.T


def whitening(metric):
    """The matrix that takes whitened coordinates to unconstrained ones."""
    mixing = metric.basis
    if metric.kind != "dense":
        mixing = np.eye(len(metric.scale)) + metric.basis.T * metric.weights @ metric.basis
    return metric.scale[:, None] * mixing
