"""Lowerings of real Fourier transforms, and of the complex products between them.

A complex tensor is tracked as the pairs of reals that `torch.view_as_real` shows.
"""

import math

import torch

from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.ir import linalg
from inference.compiler.ir.graph import Node
from inference.compiler.record.call import Call, lowers

# A transform is a product with its own matrix.
_LONGEST_FOURIER = 2048


@lowers("mul")
def _multiply(call: Call) -> Node:
    operands = call["self"], call["other"]
    if not all(torch.is_tensor(x) and x.is_complex() and not x.is_conj() for x in operands):
        return call.node("self") * call.node("other")
    pairs = [call.context.node(torch.view_as_real(x)) for x in operands]
    (a, b), (c, d) = ([g.select(pair, -1, part) for part in (0, 1)] for pair in pairs)
    return g.join([a * c - b * d, a * d + b * c], -1)


@lowers("_fft_r2c", "_fft_c2r")
def _fourier(call: Call) -> Node:
    x = call.subject
    if call.axes() != [-1] or x.shape[-1] > _LONGEST_FOURIER:
        raise Unsupported("this Fourier transform")
    pairs = torch.view_as_real(x) if x.is_complex() else x
    width = math.prod(pairs.shape[x.dim() - 1 :])
    basis = torch.eye(width, dtype=pairs.dtype)
    basis = torch.view_as_complex(basis.reshape(width, -1, 2)) if x.is_complex() else basis
    matrix = call.function(basis, [1], *list(call.arguments.values())[2:])
    matrix = torch.view_as_real(matrix) if matrix.is_complex() else matrix
    rows = g.reshape(call.context.node(pairs), (pairs.numel() // width, width))
    return linalg.matmul(rows, g.const(matrix.reshape(width, -1).numpy()))
