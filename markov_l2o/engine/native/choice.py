"""Where torch is quicker than generated C. It follows from the sizes in a step, and never from a clock."""

import math

from ..graph import Graph, Value

_LARGEST_CONSTANT = 2**24
"""Entries of a matrix. C is still quicker at half as many, but its build copies them and takes seconds."""

_MOST = {
    "convolution": 200_000,  # multiplications; torch has kernels for them, and C makes a product of patches
    "product": 30_000_000,  # multiplications in products of two matrices, which BLAS cuts to fit the caches
    "factorisation": 200**3,  # n³ for Cholesky's and Gauss's, which LAPACK does in blocks
    "rotation": 16**3,  # n³ for eigenvalues, singular values and QR, which C gets by slower methods
    "function": 20_000,  # entries under functions such as sin, which C takes one at a time from libm
}
_KINDS = {
    "convolution": ("convolution", "convolution_backward"),
    "product": ("mm", "bmm", "addmm", "baddbmm"),
    "factorisation": (
        "linalg_cholesky_ex",
        "linalg_inv_ex",
        "linalg_lu_factor_ex",
        "_linalg_solve_ex",
        "_linalg_slogdet",
    ),
    "rotation": ("_linalg_eigh", "_linalg_svd", "linalg_qr"),
    "function": ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "erf", "erfc", "gelu"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}


def _size(value: Value | None) -> int:
    return math.prod(value.shape) if value else 0


def torch_is_quicker(step: Graph) -> bool:
    """Whether the step holds more of some kind of work than generated C is good at."""
    totals = dict.fromkeys(_MOST, 0)
    for call in step.calls:
        operands, name = list(call.operands), call.operation
        dense = (value for value in operands if value.constant is not None and not value.constant.is_sparse)
        if name in ("mv", "addmv", *_KINDS["product"]) and any(_size(value) > _LARGEST_CONSTANT for value in dense):
            return True
        match _KIND_OF.get(name):
            case "convolution" if name == "convolution":
                totals["convolution"] += _size(call.results[0]) * math.prod(operands[1].shape[1:])
            case "product":
                totals["product"] += _size(call.results[0]) * operands[-1].shape[-2]
            case "factorisation" | "rotation" as kind:
                totals[kind] = max(totals[kind], math.prod(operands[0].shape[-2:]) * min(operands[0].shape[-2:]))
            case "function":
                totals["function"] += _size(call.results[0])
    return any(totals[kind] > most for kind, most in _MOST.items())
