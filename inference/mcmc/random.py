"""Random numbers from four words of a chain's record.

The bits are those of NumPy's SFC64. Normals come from the ziggurat of Marsaglia and Tsang (2000).
"""

import math

import numpy as np

from inference.mcmc.layout import Record
from inference.mcmc.simd import Pointer, inlined, native

_LAYERS = 256
_TAIL = 3.6541528853610088  # where the base layer's tail starts, for 256 layers of equal area


def _layer_edges() -> np.ndarray:
    height = math.exp(-0.5 * _TAIL**2)
    area = _TAIL * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL / math.sqrt(2))
    edges = [area / height, _TAIL]
    while len(edges) < _LAYERS:
        height += area / edges[-1]
        edges.append(math.sqrt(-2 * math.log(height)))
    return np.array([*edges, 0.0])


_EDGES = _layer_edges()
_HEIGHTS = np.exp(-0.5 * _EDGES**2)


@inlined
def random_bits(chain: Record) -> np.int64:
    b, c = chain.random_b, chain.random_c
    bits = chain.random_a + b + chain.random_count
    chain.random_count += np.uint64(1)
    chain.random_a = b ^ (b >> np.uint64(11))
    chain.random_b = c + (c << np.uint64(3))
    chain.random_c = ((c << np.uint64(24)) | (c >> np.uint64(40))) + bits
    return np.int64(bits)


@inlined
def uniform(chain: Record) -> float:
    """A draw from [0, 1)."""
    return (random_bits(chain) >> 11) * 2.0**-53 + 0.5


@native
def fill_normal(chain: Record, out: Pointer, count: int) -> None:
    """Write `count` standard normal draws."""
    filled = 0
    while filled < count:
        bits = random_bits(chain)
        layer = bits & (_LAYERS - 1)
        value = (bits >> 11) * 2.0**-52 * _EDGES[layer]
        if abs(value) >= _EDGES[layer + 1]:
            if layer == 0:
                excess = math.inf
                while excess * excess > -2.0 * math.log(1.0 - uniform(chain)):
                    excess = -math.log(1.0 - uniform(chain)) / _TAIL
                value = math.copysign(_TAIL + excess, value)
            else:
                low, high = _HEIGHTS[layer], _HEIGHTS[layer + 1]
                if low + uniform(chain) * (high - low) > math.exp(-0.5 * value * value):
                    continue
        out[filled] = value
        filled += 1
