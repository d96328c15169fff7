"""Each torch operation, on shapes that are unrolled, vectorised and left with a remainder."""

import pytest
import torch
import torch.nn.functional as F
from pyro.ops.tensor_utils import dct, idct
from torch import linalg, special

from tests.compiler.oracle import check, mixed


def spd(x):
    return x @ x.mT + torch.eye(x.shape[-2])


def rows(x):
    return torch.tensor([0, len(x) - 1, 0, len(x) // 2])


def data(*shape):
    return torch.arange(float(torch.Size(shape).numel())).mul(1.7).sin().reshape(shape)


def written(x):
    y = torch.zeros(len(x) + 1, x.shape[1])
    y[1:] = x
    view = y.T
    view[0] *= x.sum()
    y[0, -1] = x[0, 0].exp()
    y[:, 0].add_(y[:, -1].clone())
    y[data(*y.shape) > 0.5] = 3.0
    return y


def written_by_index(x):
    y = x.clone()
    y[rows(x)[:2]] = x[:1].sin()
    y.diagonal().mul_(2)
    y.index_add_(0, rows(x), x[rows(x)].cos())
    y[y > 1] = 0.25
    return y


def without_gradient(x):
    with torch.no_grad():
        scale = x.exp()
    y = x * 2
    with torch.no_grad():
        y.clamp_(min=0)
    y.data[0].add_(x[1].detach())
    return scale * x + x.detach() * x + y.sin() + x.data * x


ELEMENTWISE = {
    "arithmetic": lambda x: (x + 2) * (3 - x) / (x * x + 1) - torch.add(x, x, alpha=3) - (-x),
    "powers": lambda x: [x**3, x.abs() ** 1.3, 2**x, x.exp() ** x, x**-2, x**5, x.abs().rsqrt()],
    "exp_log": lambda x: [x.expm1(), x.exp2(), x.abs().log(), x.abs().log1p(), x.abs().log10()],
    "circular": lambda x: [x.sin(), x.cos(), x.tan(), x.atan(), x.tanh().asin(), x.tanh().acos()],
    "hyperbolic": lambda x: [x.sinh(), x.cosh(), x.asinh(), (x * x + 2).acosh(), x.sin().atanh()],
    "pairs": lambda x: [
        f(x, x.flip(0).cos()) for f in (torch.atan2, torch.hypot, torch.logaddexp, torch.maximum)
    ],
    "rounding": lambda x: [
        x * f(3 * x) for f in (torch.floor, torch.ceil, torch.round, torch.sign)
    ],
    "remainders": lambda x: [x % 0.7, x % -0.7, x.fmod(0.7), x * (x.detach() // 0.3), x.frac()],
    "gamma": lambda x: [x.lgamma(), (9 * x).exp().lgamma().log1p(), x.abs().add(1).mvlgamma(3)],
    "errors": lambda x: [x.erf(), x.erfc(), special.erfcx(x), special.log_ndtr(x), special.ndtr(x)],
    "quantiles": lambda x: [x.tanh().erfinv(), special.ndtri(x.sigmoid()), x.sigmoid().logit(0.2)],
    "bessel": lambda x: [x.i0(), special.i0e(x), special.i1(x), special.i1e(x)],
    "incomplete_gamma": lambda x: torch.igamma(torch.tensor(2.5), x.exp()),
    "xlogy": lambda x: [f(data(*x.shape).relu(), x.abs()) for f in (torch.xlogy, special.xlog1py)],
    "activations": lambda x: [
        f(x)
        for f in (F.relu, F.elu, F.gelu, F.silu, F.softplus, F.logsigmoid, F.leaky_relu, F.selu)
    ],
    "clamps": lambda x: [x.clamp(-0.3, 0.5), x.clamp(min=x.flip(1) / 2), F.hardtanh(x)],
    "selection": lambda x: torch.where((x > 0) & ~(x > 1) | (x < -1), x.sin(), x * (x != 0)),
    "casts": lambda x: (3 * x).long() * x + x.bool() + (x > 0).double() + x.masked_fill(x < 0, 2),
    "losses": lambda x: [
        F.binary_cross_entropy_with_logits(x, data(*x.shape).gt(0).double(), reduction="none"),
        F.binary_cross_entropy_with_logits(x, x.cos().abs()),
        F.mse_loss(x, data(*x.shape)),
    ],
    "fused": lambda x: [torch.addcmul(x, x, x, value=2), torch.lerp(x, x.sin(), 0.3)],
    "without_gradient": without_gradient,
}

REDUCTIONS = {
    "sums": lambda x: [x.sum(), x.sum(0), x.sum(1, keepdim=True) * x, x.mean(0), x.nansum()],
    "products": lambda x: [x.cos().prod(), x.prod(0), x.prod(1), x.cumprod(0), x.cumprod(1)],
    "running": lambda x: [x.cumsum(0), x.cumsum(1), x.logcumsumexp(0), x.flip(1).cumsum(1)],
    "extremes": lambda x: [x.max(), x.amin(0), *x.max(1), *x.min(0), x.argmax() * x, x.amax(1)],
    "ties": lambda x: [x.clamp(max=0.1).add(x[0, 0]).max(1)[0], x.expand(2, *x.shape).amax()],
    "logsumexp": lambda x: [x.logsumexp(0), x.logsumexp(1), x.logsumexp((0, 1))],
    "softmax": lambda x: [x.softmax(0), x.softmax(1), x.log_softmax(0), x.log_softmax(1)],
    "spread": lambda x: [x.var(), x.std(correction=0), x.var(0, correction=0), x.norm(dim=1)],
    "norms": lambda x: [x.norm(1), x.norm(3, dim=0), x.norm(torch.inf), F.normalize(x)],
    "truth": lambda x: (x > 0).any(0) * x + (x > -1).all(1, keepdim=True) * x + (x > 0).sum(),
    "sorting": lambda x: [*x.sort(0), *x.sort(1, descending=True), *x.topk(2, 0)],
    "searching": lambda x: torch.bucketize(x, torch.tensor([-1.0, 0.0, 0.5])) * x,
    "logs": lambda x: x.abs().log().sum() + F.softplus(x).sum() + (1e30 * x).square().log().sum(),
    "layer_norm": lambda x: F.layer_norm(x.T, x.shape[:1], x[:, 0], x[:, -1]),
    "distances": lambda x: torch.cdist(x, x[:2] + 1),
}

MOVEMENT = {
    "views": lambda x: [x.T, x[1:], x[::2, -1], x.T.reshape(-1), x.diagonal(), x.unfold(0, 2, 1)],
    "broadcasts": lambda x: [x[:, None] * x, x[:1].expand(5, -1), x.expand(3, -1, -1).sum(0)],
    "joins": lambda x: [torch.cat([x, x.exp(), data(*x.shape)], 1), torch.stack([x, -x], -1)],
    "splits": lambda x: [*x.split(2), *x.unbind(1), torch.cat([x[:0], x])],
    "copies": lambda x: [x.flip(0), x.roll(1, 0), x.repeat(2, 3), x.tril(), x.triu(1)],
    "padding": lambda x: [F.pad(x, (1, 2), value=0.5), x.diag_embed(), torch.block_diag(x, x)],
    "indexing": lambda x: [x[rows(x)], x[:, [0, -1]], x[data(*x.shape) > 0], x[rows(x), 0]],
    "gathers": lambda x: [x.index_select(0, rows(x)), x.gather(0, rows(x)[:, None])],
    "scatters": lambda x: [
        x.scatter(0, rows(x)[:2, None], x[:2, :1].sin()),
        x.scatter(0, rows(x)[:2, None], 2.0),
        x.scatter_add(0, rows(x)[:2, None] * 0, x[:2, :1].sin()),
        x.index_put((rows(x),), x[0], accumulate=True),
    ],
    "computed_indices": lambda x: [
        x[x.argmax(0)],
        x[x[:, 0].argmax()],
        x[..., x[0].argmax()],
        x[x[:, 0].argmax(), None, x[0].argmin()],
        x[:, x.argmin(1) - x.shape[1]],
        x.gather(1, x.argmax(1, keepdim=True)),
        x.index_select(0, x.argmax(0)),
        x[None].expand(2, -1, -1)[(x[0] > 0).long(), :, x.argmax(1)[0]],
        x.index_add(0, x.argmax(0)[:1], x[:1]),
        F.embedding(x.argmax(0), x),
        torch.zeros_like(x).scatter(1, x.argmax(1, keepdim=True), 1.0) * x,
    ],
    "sorted_groups": lambda x: (x[torch.arange(2003) * len(x) // 2003] * data(2003, 1)).sin(),
    "one_of_each_row": lambda x: [
        y.gather(1, torch.arange(len(x))[:, None] % 2) for y in (x.sin(), x.abs().log())
    ],
    "writes": written,
    "writes_by_index": written_by_index,
}

MATRICES = {
    "products": lambda x: [x @ x.T, x.T @ x, x @ x[0], x[:, 0] @ x, x[0] @ x[-1], x.trace()],
    "with_data": lambda x: [
        data(300, len(x)) @ x,
        data(300, len(x)) @ x[:, 0],
        x @ data(x.shape[1], 70),
    ],
    "batched": lambda x: [torch.stack([x, -x]) @ x.T, torch.einsum("ij,kj,kl->il", x, x, x)],
    "linear": lambda x: F.linear(x, x, x[:, 0]),
    "cholesky": lambda x: [
        linalg.cholesky(spd(x)),
        linalg.cholesky(spd(torch.stack([x.T, 2 * x.T])), upper=True),
    ],
    "triangular": lambda x: [
        linalg.solve_triangular(spd(x), x, upper=False),
        linalg.solve_triangular(spd(x), x.T, upper=True, left=False),
        linalg.solve_triangular(spd(x) / 99, torch.stack([x, -x]), upper=True, unitriangular=True),
    ],
    "cholesky_solves": lambda x: [
        torch.cholesky_solve(x, linalg.cholesky(spd(x))),
        torch.cholesky_inverse(linalg.cholesky(spd(x))),
    ],
    "general": lambda x: [
        linalg.inv(spd(x).flip(0)),
        linalg.solve(spd(x).roll(1, 0), x),
        linalg.solve(spd(x), x[:, 0]),
        *linalg.slogdet(spd(x).flip(0)),
        linalg.det(spd(x) / 9).tanh(),
    ],
    "convolution": lambda x: [
        F.conv1d(x[None], x[None, :, :2].repeat(3, 1, 1), x.reshape(-1)[:3], padding=1),
        F.conv2d(torch.stack([x, x.sin()])[None], x[:2, :2].expand(4, 1, 2, 2), None, 2, 2, 2, 2),
    ],
}


RECURRENT = [kind(2, 3, batch_first=True).double() for kind in (torch.nn.LSTM, torch.nn.GRU)]


def image(x):
    return torch.stack([x, x.sin()])[None]


LAYERS = {
    "recurrent": lambda x: [layer(x[None, :, :2])[0] for layer in RECURRENT],
    "normalisation": lambda x: [
        F.batch_norm(x, data(x.shape[1]), data(x.shape[1]).exp(), x[0], x[1]),
        F.group_norm(image(x), 2, x[0, :2], x[1, :2]),
    ],
    "pooling": lambda x: [
        F.max_pool2d(image(x), 2, padding=1),
        F.max_pool1d(image(x)[0], 2),
        F.avg_pool2d(image(x), 2, 1, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(image(x), 2),
        F.interpolate(image(x)[0], 7, mode="linear"),
    ],
    "transposed_convolution": lambda x: F.conv_transpose2d(
        image(x), x[:3, :2].expand(2, 2, 3, 2), x[0, :2], stride=2, padding=1, output_padding=1
    ),
    "embedding": lambda x: F.embedding(rows(x), x, padding_idx=0),
    "attention": lambda x: F.scaled_dot_product_attention(
        image(x), image(x), image(x), is_causal=True
    ),
    "cross_entropy": lambda x: F.cross_entropy(x, torch.arange(len(x)) % 2),
    "cosine_transform": lambda x: [dct(x, 0), idct(x), torch.view_as_real(torch.fft.rfft(x))],
    "order_statistics": lambda x: [x.median(), *x.median(0), *x.cummax(0), *x.cummin(1)],
}

CASES = {**LAYERS, **ELEMENTWISE, **REDUCTIONS, **MOVEMENT, **MATRICES}


@pytest.mark.parametrize("shape", [(3, 2), (37, 3), (6, 21)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_match_torch(name, shape):
    check(lambda q: mixed(CASES[name](q.reshape(shape))), shape[0] * shape[1], tolerance=1e-9)
