"""Each operation and its gradient, in both engines, against torch itself."""

import math

import numpy as np
import pytest
import torch
from compiled import assert_same_program, engines, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import linalg
from torch.distributions import Gamma, Normal
from torch.nn import functional as F

RECENT = pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch may take the slow path for it")
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 0.5], dtype=torch.float64)


def normal(seed, *shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def awkward(seed, *shape):
    """Rows of ordinary numbers, then rows with NaN, infinities, zeros and ties among them."""
    values, generator = normal(seed, *shape), torch.Generator().manual_seed(seed)
    odd = SPECIAL[torch.randint(len(SPECIAL), shape, generator=generator)]
    share = torch.linspace(-0.1, 0.6, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    return torch.where(torch.rand(shape, generator=generator) < share, odd, values)


def each(functions):
    """One function for several, each with inputs of its own, so that one build serves them all."""

    def together(*inputs):
        return [y for function in functions for y in with_gradients(function)(*inputs)]

    return together


UNARY = (
    "abs neg sign exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal square sin cos tan asin acos atan sinh "
    "cosh tanh asinh acosh atanh erf erfc floor ceil trunc round frac relu sigmoid nan_to_num isnan isinf isfinite "
    "logical_not"
)
BINARY = (
    "add sub mul div pow maximum minimum fmax fmin atan2 hypot fmod remainder logaddexp xlogy eq ne lt le gt ge "
    "logical_and logical_or logical_xor"
)
ENTRYWISE = [
    *(lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()),
    *(getattr(torch, name) for name in BINARY.split()),
    *(lambda x, y, p=p: x**p for p in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7)),
    lambda x, y: (2**x, 1 - x, torch.add(x, y, alpha=3), x.detach() // y.detach(), x.div(y, rounding_mode="trunc")),
    lambda x, y: (x.clamp(-0.3, 0.4), x.clamp(min=y), x.clamp_max(0.2), x.lerp(y, 0.3), x.lerp(y, y)),
    lambda x, y: (torch.where(x > y, x, 2.0), x.masked_fill(y > 0, -1), x.addcmul(x, y, value=2), (x > 0) * y),
    lambda x, y: (F.softplus(x, 2), F.logsigmoid(x), x.float().double(), (x > 0) & ~(y > 0)),
]


@pytest.mark.parametrize("length", [5, 19], ids=["from libm", "in vectors"])
def test_entrywise_functions_with_nan_and_infinity(length):
    assert_same_program(each(ENTRYWISE), [awkward(1, 60, length), awkward(2, 60, length)])


def test_the_vectorised_functions_are_accurate_over_the_whole_range():
    sizes = torch.cat([torch.logspace(-323, 308, 4000, dtype=torch.float64), torch.linspace(0, 750, 4000).double()])
    x = torch.cat([sizes, -sizes, 1 + normal(0, 4000) * 1e-3, normal(1, 4000)])[None]
    names = ["exp", "expm1", "log", "log1p", "tanh"]
    results, _ = engines(lambda x: [getattr(torch, name)(x) for name in names], x)[1](x)
    for name, result in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            exact = getattr(np, name)(x.numpy().astype(np.longdouble)).astype(float)
        np.testing.assert_allclose(result, exact, rtol=3 * 2.0**-52, atol=1e-323, err_msg=name)


REDUCTIONS = [
    *(
        lambda x, name=name, dim=dim: getattr(torch, name)(x, dim)
        for name in ("sum", "mean", "amax", "amin", "logsumexp")
        for dim in (0, 1, 2, (0, 2))
    ),
    lambda x: (x.sum(), x.max(), x.min(), (x > 0).any(), (x > 0).all(1), (x > 0).sum(), x.argmax(), x.argmin(1)),
    lambda x: (*x.max(2), *x.min(0, keepdim=True), x.cumsum(1), x.softmax(2), x.log_softmax(0)),
    lambda x: (*x.sort(dim=2, stable=True), *x.sort(dim=1, descending=True, stable=True), x.detach().median()),
    lambda x: [x.detach().norm(p, dim=2) for p in (0, 1, 2, 3, math.inf)],
]


def test_reductions_with_nan_and_infinity():
    assert_same_program(each(REDUCTIONS), [awkward(3, 20, 3, 4, 11)])


A, B, KERNEL, INDEX = normal(4, 6, 6), normal(5, 40, 6), normal(6, 4, 1, 3, 2), torch.tensor([4, 0, 0, 5])


def definite(x):
    return x @ x.T + torch.eye(6)


def written_in_place(x, i):
    out, before = torch.zeros(6, 6, dtype=x.dtype), x + 1
    row = out[2]
    out[1:3] = x[:2].sin()
    out.T[0] += x[3]
    out.diagonal().mul_(2)
    out[i[0], 4] = x[0, 0]
    before[before > 1.5] = 0.0
    return out, row * 3, before.add_(row).unsqueeze_(0)


ORDINARY = {
    "statistics": lambda x, i: (x.var(), x.std(0), x.norm(), x.norm(1, 1), x.prod(1), x.cumprod(0), x.trace()),
    "order": lambda x, i: (*x.topk(2), *x.kthvalue(3, 0), *x.median(1), x.argsort(), x.quantile(0.3)),
    "searching": lambda x, i: (torch.searchsorted(x[0].sort().values, x[1]), torch.bucketize(x, A[0].sort().values)),
    "views": lambda x, i: (x.T.flatten()[3:20:2], *x.split([2, 4], 1), *x.unbind(), x.diagonal(1), x.unfold(1, 3, 2)),
    "moves": lambda x, i: (x.flip(0), x.roll(2, 1), x.roll(-7), x.repeat(2, 1), x.tril(-1), x[0].diag(), x.diff(dim=0)),
    "joins": lambda x, i: (torch.cat([x, A, x[:0]]), torch.stack([x[0], x[:, 1]], 1), x.repeat_interleave(2, 0)),
    "pads": lambda x, i: [F.pad(x[None], (1, 2, -1, 1), mode) for mode in ("constant", "reflect", "replicate")],
    "reads": lambda x, i: (x[i], x[:, i - 6], x[i, i], x[i[:, None], INDEX], x[A > 0], x.take(i), A[i], x[INDEX]),
    "one index": lambda x, i: (x[i[0]], x[..., i[1] - 6], A[i[0], i[1]], x[None, 1:, i[2]], x[INDEX, i[3]]),
    "apart": lambda x, i: (x.view(6, 1, 6)[i, :, INDEX], x.view(2, 3, 6)[:, i % 3, i], x.index_select(1, i)),
    "gathers": lambda x, i: (x.gather(1, i[None].expand(3, 4)), F.embedding(i, x), F.cross_entropy(x[:4], i)),
    "writes": lambda x, i: (x.index_add(0, i, x[:4]), x[0].scatter_add(0, i, x[1, :4]), x.index_fill(1, i, 2.0)),
    "extremes": lambda x, i: x[0].scatter_reduce(0, i, x[1, :4], "amax", include_self=False),
    "whole numbers": lambda x, i: (i * 3 - 7, (i - 3) // 2, (i - 3) % 4, i**2, i / 2, (3 * x).long(), F.one_hot(i, 6)),
    "in place": written_in_place,
    "products": lambda x, i: (x @ x, B @ x, x @ B.T, x[0] @ A, B @ x[0], x[0] @ x[1], x @ x[0], x[0].outer(x[1])),
    "batches": lambda x, i: (torch.einsum("ab,cb,bd->adc", x, A, x), x.view(2, 3, 6) @ x.view(2, 6, 3)),
    "layers": lambda x, i: (
        F.linear(x, A, x[0]),
        F.gelu(x),
        F.silu(x),
        F.elu(x),
        F.leaky_relu(x),
        F.layer_norm(x, [6]),
    ),
    "losses": lambda x, i: [loss(x, A) for loss in (F.mse_loss, F.huber_loss, F.l1_loss, F.smooth_l1_loss)],
    "likelihoods": lambda x, i: (F.binary_cross_entropy_with_logits(x, A.sigmoid()), F.cosine_similarity(x, A)),
    "convolution": lambda x, i: (
        F.conv2d(x[None, None], KERNEL, x[0, :4], padding=1),
        F.conv1d(x[None], x[:4].reshape(4, 3, 2), stride=2, dilation=2, groups=2),
    ),
    "solves": lambda x, i: (
        linalg.solve(x, x[0]),
        linalg.solve(x, A, left=False),
        linalg.inv(x),
        x.det(),
        *x.slogdet(),
    ),
    "transposed": lambda x, i: (x.T.det(), x[::2, ::2].det(), x.T.slogdet()[1], linalg.solve(x.T, x[0])),
    "cholesky": lambda x, i: (L := linalg.cholesky(definite(x)), A.cholesky_solve(L), L.cholesky_inverse()),
    "triangles": lambda x, i: [linalg.solve_triangular(definite(x), A, upper=u, left=u) for u in (True, False)],
    "qr": lambda x, i: (*linalg.qr(x), *linalg.qr(x[:, :3])),
    "eigenvalues": lambda x, i: (linalg.eigvalsh(x + x.T), linalg.eigh(definite(x)).eigenvectors.square()),
    "singular values": lambda x, i: (linalg.svdvals(x[:4]), linalg.matrix_norm(x[:, :3], "nuc")),
    "lu": lambda x, i: (*linalg.lu(x), linalg.lu_solve(*linalg.lu_factor(x), A), linalg.pinv(x[:, :3])),
    "running": lambda x, i: (*x.cummax(1), *x.cummin(0), x.logcumsumexp(1), (5 * x).lgamma(), F.softshrink(x)),
    "windows": lambda x, i: (F.avg_pool2d(x[None], 2), F.max_pool2d(x[None], 2), torch.cdist(x, A), x.cov()),
    "resizing": lambda x, i: F.interpolate(x[None, None], scale_factor=2, mode="bilinear"),
    "densities": lambda x, i: (Normal(x, x.exp()).log_prob(A), Gamma(x.exp(), 2.0).log_prob(A.abs())),
    "sparse": lambda x, i: (torch.sparse.mm(A.relu().to_sparse(), x), A.relu().to_sparse() @ x[0]),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[RECENT] * (name in ("windows", "densities"))) for name in ORDINARY]
)
def test_what_ordinary_losses_use(name):
    batch = [normal(7, 5, 6, 6), torch.randint(6, (5, 4), generator=torch.Generator().manual_seed(0))]
    assert_same_program(with_gradients(ORDINARY[name]), batch, 1e-8, replayed=name != "sparse")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_products_of_every_form(dtype):
    shapes = [(1, 3, 2), (1, 70, 35), (5, 17, 9), (9, 8, 40), (1, 150, 400), (1, 400, 150), (30, 30, 2), (1, 9, 230)]
    shapes += [(1, 130, 33), (1, 140, 60)]
    fixed = [normal(k, k, n).to(dtype) for _, k, n in shapes]

    def products(x):
        for (m, k, n), matrix in zip(shapes, fixed, strict=True):
            a, b = x[: m * k].view(m, k).relu(), x[: k * n]
            yield from (a @ matrix, a @ b.view(k, n), a @ b.view(n, k).T, matrix.T @ a.T)

    tolerance = 1e-10 if dtype == torch.float64 else 1e-4
    assert_same_program(lambda x: list(products(x)), [normal(8, 2, 60_000).to(dtype)], tolerance)


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a - b.T,
    lambda a, b: a / (1 + b.abs()),
    lambda a, b: torch.maximum(a, b),
    lambda a, b: torch.where(a > 0.1, a, b),
    lambda a, b: a.tanh(),
    lambda a, b: (-a.square()).exp(),
    lambda a, b: a.abs().log1p(),
    lambda a, b: a.nan_to_num(0.3, 2, -2),
    lambda a, b: a @ b / 9,
    lambda a, b: a - b.mean(0),
    lambda a, b: a * b.amax(1, keepdim=True),
    lambda a, b: a.cumsum(1) / 3,
    lambda a, b: a.sort(dim=0, stable=True).values,
    lambda a, b: a[2].expand(9, 9) + b.diagonal()[:, None],
    lambda a, b: torch.cat([a[4:], b[:4]]),
    lambda a, b: a.T.reshape(3, 27).T.reshape(9, 9),
    lambda a, b: a.roll(1, 1).flip(0),
    lambda a, b: a.clone().index_put_((torch.tensor([0, 5]),), b[1:3]),
]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2), st.integers(0, 99)), min_size=3, max_size=25))
def test_random_expressions(program):
    fixed = normal(0, 9, 9)

    def function(*inputs):
        values = [fixed, *inputs]
        for step, i, j in program:
            values.append(step(values[-1 - i], values[j % len(values)]))
        return values[-3:]

    assert_same_program(function, [awkward(9, 8, 9, 9), awkward(10, 8, 9, 9)], 1e-9)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: x[i], "index is out of range"),
        (lambda x, i: x.index_add(0, i[None], x[:1]), "index is out of range"),
        (lambda x, i: linalg.cholesky((i < 3) * torch.eye(2) * x[0]), "not positive definite"),
        (lambda x, i: linalg.solve((i < 3) * torch.eye(3).double(), x), "singular"),
        pytest.param(lambda x, i: Normal(x, 3.0 - i).log_prob(x), "argument or value is out of range", marks=RECENT),
        (lambda x, i: 7 // (i < 3), "ZeroDivisionError"),
    ],
)
def test_a_failed_operation_fails_its_own_row(function, message):
    batch = [torch.ones(3, 3).double(), torch.tensor([1, 10**15, 2])]
    errors = engines(lambda x, i: [function(x, i)], [leaf[0] for leaf in batch])[1](*batch)[1]
    assert errors[0] is None and errors[2] is None and message in errors[1] and "test_operations.py, line" in errors[1]
