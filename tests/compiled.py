"""Calling a plain function of tensors through each engine."""

import torch

from markov_l2o.engine.capture import capture
from markov_l2o.engine.graph import Graph
from markov_l2o.engine.job import Job
from markov_l2o.engine.native.program import lower
from markov_l2o.engine.native.runner import Native, generate
from markov_l2o.engine.tape import Batched


def engines(function, example):
    """The torch replay and the C of `function`, each for a batch. The C also gives each row's error, or None."""

    def begin(*inputs):
        return [torch.tensor(1), torch.tensor(0), *function(*inputs)]

    graph = capture(begin, example)
    names = ["status", "steps", *range(len(graph.outputs) - 2)]
    carried = [type(value)(value.shape, value.dtype) for value in graph.outputs]
    native = Native(generate(lower(graph, Graph(carried, [], carried), len(names), 0)), names)
    like = {name: torch.empty(value.shape, dtype=value.dtype) for name, value in zip(names, carried, strict=True)}

    def compiled(*batch):
        job = Job.empty(like, len(batch[0]), 1, (), None)
        for row in range(len(batch[0])):
            native.run(job, range(row, row + 1), [leaf[row : row + 1] for leaf in batch])
        return list(job.stats.values())[2:], [job.errors.get(row) for row in range(len(batch[0]))]

    return (lambda *batch: Batched(graph)(*batch)[2:]), compiled


def with_gradients(function):
    """The outputs, and the gradient of a weighted sum of them in each real input."""

    def both(*inputs):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            outputs = function(*leaves)
            outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
            terms = [(y.flatten() * torch.arange(1.0, y.numel() + 1).sin()).sum() for y in outputs if y.requires_grad]
            wanted = [x for x in leaves if x.requires_grad]
            gradients = torch.autograd.grad(sum(terms), wanted, allow_unused=True) if terms else ()
        return [y.detach() for y in outputs] + [gradient for gradient in gradients if gradient is not None]

    return both


def assert_same_program(function, batch, tolerance=1e-10, replayed=True):
    """Both engines, captured on the first row, give what the function itself gives on every row."""
    replay, compiled = engines(function, [leaf[0] for leaf in batch])
    with torch.no_grad():
        rows = [function(*(leaf.clone() for leaf in row)) for row in zip(*batch, strict=True)]
        expected, (results, errors) = [torch.stack(column) for column in zip(*rows, strict=True)], compiled(*batch)
        assert not any(errors)
        for found in [results, replay(*batch)] if replayed else [results]:
            torch.testing.assert_close(list(found), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
