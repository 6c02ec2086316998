"""Finding the arrays that matter only while a flag of the state is set, or only while it is not.

`torch.where(state.flag, a, b)` computes both sides. C can skip the side that is not taken, with the same result.
"""

from collections.abc import Sequence

from .arrays import Array, in_order

Guard = tuple[Array, bool]
"""A flag, and the value that it must have."""


def _flag(array: Array) -> Array | None:
    if array.op != "map" or array.detail != "where":
        return None
    condition = array.operands[0].base
    return condition if condition.op == "state" and condition.size == 1 else None


def guards(outputs: Sequence[Array]) -> dict[Array, Guard]:
    """For each array of a step that all its readers need under one and the same guard, that guard."""
    found: dict[Array, Guard | None] = dict.fromkeys(outputs)
    for array in reversed(in_order(outputs)):
        flag = _flag(array) if found[array] is None else None
        for place, operand in enumerate(array.operands):
            guard = (flag, place == 1) if flag is not None and place else found[array]
            found[operand] = guard if found.get(operand, guard) == guard else None
    return {array: guard for array, guard in found.items() if guard is not None and array.varies}
