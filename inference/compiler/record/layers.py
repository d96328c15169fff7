"""Lowerings of the ATen operations behind `torch.nn` layers."""

import math
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.ir import linalg
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index, positions
from inference.compiler.record.call import Call, lowers
from inference.compiler.record.reductions import first_maximum, softmax


def _windows(call: Call, shape: tuple[int, ...], kernel: list[int]) -> np.ndarray:
    """Flat positions of each window's entries, -1 in the padding: (..., *places, entries)."""
    rank = len(kernel)
    padding, dilation, stride = (
        np.broadcast_to(call[name] or default, rank).tolist()
        for name, default in (("padding", 0), ("dilation", 1), ("stride", kernel))
    )
    margins = [(0, 0)] * (len(shape) - rank) + [(size, size) for size in padding]
    padded = np.pad(positions(shape), margins, constant_values=-1)
    spans = [step * (size - 1) + 1 for step, size in zip(dilation, kernel, strict=True)]
    windows: Any = sliding_window_view(padded, spans, tuple(range(-rank, 0)))
    windows = windows[..., *(slice(None, None, step) for step in stride + dilation)]
    return windows.reshape(*windows.shape[:-rank], -1)


def _read(x: Node, windows: np.ndarray, padding: float) -> Node:
    return g.where(windows >= 0, g.take(x, windows.clip(0)), padding)


@lowers("convolution")
def _convolution(call: Call) -> Node:
    x, weight, groups = call["input"], call["weight"], call["groups"]
    shape = tuple(x.shape)
    if call["transposed"]:  # The adjoint of a convolution of the result.
        arguments = {**call.arguments, "input": torch.zeros_like(x)}
        shape = tuple(call.function(*arguments.values()).shape)
    windows = _windows(call, shape, list(weight.shape[2:]))
    places = math.prod(windows.shape[2:-1])
    patches = windows.reshape(*shape[:2], places, -1).swapaxes(-1, -2)
    patches = patches.reshape(len(x), groups, -1, places)
    filters = g.reshape(call.node("weight"), (groups, len(weight) // groups, patches.shape[2]))
    if call["transposed"]:
        if places != math.prod(x.shape[2:]):
            raise Unsupported("an output padding as large as the stride")
        sources = g.reshape(call.node("input"), (len(x), groups, len(weight) // groups, places))
        parts = g.where(patches >= 0, linalg.matmul(linalg.transpose(filters), sources), 0.0)
        result = g.assemble(shape, [(parts, Index.of(patches.clip(0)))])
    else:
        result = linalg.matmul(filters, _read(call.node("input"), patches, 0.0))
    channels = shape[1] if call["transposed"] else len(weight)
    result = g.reshape(result, (len(x), channels, result.size // (len(x) * channels)))
    return result if call["bias"] is None else result + g.reshape(call.node("bias"), (channels, 1))


def _pooling_windows(call: Call) -> np.ndarray:
    if call["ceil_mode"]:
        raise Unsupported("pooling with ceil_mode")
    rank = 3 if "3d" in call.function.__name__ else 2
    return _windows(
        call, tuple(call.subject.shape), np.broadcast_to(call["kernel_size"], rank).tolist()
    )


@lowers("avg_pool2d", "avg_pool3d")
def _average_pool(call: Call) -> Node:
    windows = _pooling_windows(call)
    counts = windows.shape[-1] if call["count_include_pad"] else (windows >= 0).sum(-1)[..., None]
    return g.total(_read(call.node("self"), windows, 0.0), [-1]) / (
        call["divisor_override"] or counts
    )


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(call: Call) -> tuple[Node, Node]:
    values, _ = first_maximum(_read(call.node("self"), _pooling_windows(call), -math.inf), [-1])
    return values, Node("unsupported", (), (), "the indices of a pooling layer are used")


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(call: Call) -> tuple[Node, Node]:
    if call["dropout_p"] or call["query"].shape[:-2] != call["key"].shape[:-2]:
        raise Unsupported("attention with dropout or grouped heads")
    scale = call["query"].shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    scores = linalg.matmul(call.node("query"), linalg.transpose(call.node("key"))) * scale
    if call["attn_mask"] is not None:
        scores = scores + call.node("attn_mask")
    if call["is_causal"]:
        queries, keys = linalg.dims(scores)[-2:]
        scores = g.where(np.tri(queries, keys), scores, -math.inf)
    result = linalg.matmul(softmax(scores, [-1]), call.node("value"))
    return result, Node("unsupported", (), (), "the normaliser of attention is used")
