"""A slow, recursive NUTS transition, which draws its random numbers in the fast one's order."""

from dataclasses import dataclass

import numba
import numpy as np

from inference.mcmc.layout import CHAIN, RANDOM_WORDS
from inference.mcmc.random import fill_normal, random_bits, uniform
from inference.mcmc.simd import doubles

_normals = numba.njit(lambda chain, address, count: fill_normal(chain, doubles(address), count))
_bits = numba.njit(lambda chain: random_bits(chain))
_uniform = numba.njit(lambda chain: uniform(chain))


class Stream:
    def __init__(self, words):
        self.record = np.zeros(1, CHAIN)[0]
        for name, word in zip(RANDOM_WORDS, words, strict=True):
            self.record[name] = word

    def normals(self, count):
        out = np.empty(count)
        _normals(self.record, out.ctypes.data, count)
        return out

    def bits(self):
        return _bits(self.record)

    def uniform(self):
        return _uniform(self.record)


@dataclass
class Point:
    position: np.ndarray
    momentum: np.ndarray


class Reference:
    """Works in unconstrained coordinates with a mass matrix, unlike the fast transition."""

    def __init__(self, precision, whitening, step_size, words):
        self.precision, self.whitening, self.step_size = precision, whitening, step_size
        self.inverse_mass = whitening @ whitening.T
        self.stream = Stream(words)

    def energy(self, point):
        kinetic = point.momentum @ self.inverse_mass @ point.momentum
        return 0.5 * (kinetic + point.position @ self.precision @ point.position)

    def leapfrog(self, point, step):
        momentum = point.momentum - 0.5 * step * self.precision @ point.position
        position = point.position + step * self.inverse_mass @ momentum
        return Point(position, momentum - 0.5 * step * self.precision @ position)

    def turns(self, old, new):
        for stretch in (old + new, old + new[:1], old[-1:] + new):
            velocity = self.inverse_mass @ sum(point.momentum for point in stretch)
            if min(velocity @ stretch[0].momentum, velocity @ stretch[-1].momentum) <= 0:
                return True
        return False

    def build(self, point, step, depth):
        """The 2**depth points after `point`, or None if they turn or diverge."""
        if depth > 0:
            old = self.build(point, step, depth - 1)
            new = old and self.build(old[-1], step, depth - 1)
            return None if not new or self.turns(old, new) else old + new
        point = self.leapfrog(point, step)
        log_weight = self.start_energy - self.energy(point)
        self.diverged = log_weight <= -1000
        self.acceptances.append(np.exp(min(log_weight, 0)))
        if self.diverged:
            return None
        self.new_log_weight = np.logaddexp(self.new_log_weight, log_weight)
        if self.stream.uniform() < np.exp(log_weight - self.new_log_weight):
            self.candidate = point
        return [point]

    def transition(self, position, max_depth):
        momentum = np.linalg.solve(self.whitening.T, self.stream.normals(len(position)))
        proposal = Point(position, momentum)
        self.start_energy, self.acceptances = self.energy(proposal), []
        trajectory, log_weight, depth = [proposal], 0.0, 0
        while depth < max_depth:
            direction = -1 if self.stream.bits() < 0 else 1
            old, self.new_log_weight = trajectory[::direction], -np.inf
            new = self.build(old[-1], direction * self.step_size, depth)
            if new is None:
                break
            if self.stream.uniform() < np.exp(min(self.new_log_weight - log_weight, 0)):
                proposal = self.candidate
            log_weight = np.logaddexp(log_weight, self.new_log_weight)
            trajectory, depth = (old + new)[::direction], depth + 1
            if self.turns(old, new):
                break
        return proposal.position, {
            "energy": self.energy(proposal),
            "acceptance_rate": np.mean(self.acceptances),
            "tree_depth": depth,
            "n_steps": len(self.acceptances),
            "diverging": float(self.diverged),
        }
