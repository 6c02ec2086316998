"""A run's start and step, as arrays: what is computed once, what at every step, and what is carried between steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph import Graph, Value
from .arrays import INDEX, Array, build, in_order, literal, where
from .lowering import Check, Lowering, numpy_type


@dataclass(frozen=True)
class Slot:
    """One carried array: `current` as a step reads it, `first` at the start and `following` after the step."""

    current: Array
    first: Array
    following: Array


@dataclass(frozen=True)
class Program:
    """`slots` starts with the fields of the stats, and ends with the fault: 0, or the number of a message from 1.

    The first slot is the status. Those numbered in `last_only` need be right only once that is not 0.
    """

    inputs: Sequence[Array]
    noise: Sequence[Array]
    slots: Sequence[Slot]
    messages: Sequence[str]
    last_only: Sequence[int] = ()


def _given(kind: str, number: int, value: Value) -> Array:
    return build(kind, numpy_type(value.dtype), value.shape, detail=number)


def _fault(checks: Sequence[Check], messages: list[str]) -> Array:
    fault = literal(0, INDEX)
    for holds, message in reversed(checks):
        messages += [] if message in messages else [message]
        fault = where(holds, fault, messages.index(message) + 1)
    return fault


def lower(begin: Graph, step: Graph, fields: int, shared_inputs: int, last_only: Sequence[int] = ()) -> Program:
    """`step` takes the outputs of `begin`, its last `shared_inputs` inputs and then η.

    The first `fields` outputs are the results. Whatever else is carried is kept only if it affects them.
    """
    inputs = [_given("input", number, value) for number, value in enumerate(begin.inputs)]
    start, carried = Lowering(begin, inputs), len(begin.outputs)
    noise = [_given("noise", number, value) for number, value in enumerate(step.inputs[carried + shared_inputs :])]
    # What a step hands on unchanged is known from the start, and so is all that follows from it and θ alone.
    current = [
        start.outputs[number] if number >= fields and step.outputs[number] is value else _given("state", number, value)
        for number, value in enumerate(step.inputs[:carried])
    ]
    after = Lowering(step, [*current, *inputs[len(inputs) - shared_inputs :], *noise])
    messages: list[str] = []
    fault = Slot(
        build("state", np.dtype(INDEX), (), detail=-1), *(_fault(part.checks, messages) for part in (start, after))
    )

    live, fresh = set(range(fields)), [fault.following, *after.outputs[:fields]]
    while fresh:
        numbers = {array.detail for array in in_order(fresh) if array.op == "state"} - live
        live, fresh = live | numbers, [after.outputs[number] for number in numbers]
    slots = [Slot(current[number], start.outputs[number], after.outputs[number]) for number in sorted(live)]
    return Program(inputs, noise, [*slots, fault], messages, last_only)
