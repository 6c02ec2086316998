"""Torch's convolutions, pooling and pairwise distances, as products and sums over views."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor


def _gradients(forward: Callable[..., Any], gradient: Tensor, *inputs: Tensor) -> Any:
    """An operation's backward is autograd's, through its decomposition."""
    with torch.enable_grad():
        leaves = [part.detach().requires_grad_() for part in inputs]
        result = forward(*leaves)
        return result if result is NotImplemented else torch.autograd.grad((result * gradient).sum(), leaves)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """A product with the input's patches."""
    stride, padding, dilation, transposed, _, groups = settings
    if transposed:
        return NotImplemented
    taps = weight.shape[2:]
    stride, padding, dilation = (list(part) * (len(taps) // len(part)) for part in (stride, padding, dilation))
    x = torch.nn.functional.pad(x, [pad for pad in reversed(padding) for _ in range(2)])
    for axis, size in enumerate(taps):
        x = x.unfold(2 + axis, (size - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
    places = x.shape[2 : 2 + len(taps)]
    patches = x.flatten(2 + len(taps)).movedim(-1, 2).reshape(len(x), groups, -1, math.prod(places))
    result = (weight.reshape(groups, len(weight) // groups, -1) @ patches).reshape(len(x), len(weight), *places)
    return result if bias is None else result + bias.reshape(-1, *[1] * len(taps))


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *settings: Any) -> Any:
    bias = weight.new_zeros(gradient.shape[1])
    return _gradients(lambda *leaves: _convolution(*leaves, *settings[:-1]), gradient, x, weight, bias)


def _average(
    x: Tensor, size: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,), *options: Any
) -> Any:
    if any(padding) or any(options[:1]) or any(options[2:]):
        return NotImplemented
    stride = stride or size
    return x.unfold(-2, size[0], stride[0]).unfold(-2, size[-1], stride[-1]).mean((-2, -1))


def _distances(a: Tensor, b: Tensor, order: float, mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], order, -1)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "avg_pool2d": _average,
    "avg_pool2d_backward": lambda gradient, x, *settings: _gradients(lambda x: _average(x, *settings), gradient, x),
    "_cdist_forward": _distances,
    "_cdist_backward": lambda gradient, a, b, order, _: _gradients(partial(_distances, b=b, order=order), gradient, a),
}
