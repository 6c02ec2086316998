"""Operations that decompositions are written in and torch lacks. `lowering` turns them into routines.

They always get an input of the graph, so torch only ever computes their shapes, while a decomposition is captured.
"""

import torch

_LIBRARY = torch.library.Library("markov_l2o", "DEF")

for _schema, _shape in {
    "permutation(Tensor pivots) -> Tensor": lambda pivots: torch.zeros_like(pivots, dtype=torch.int64),
    "orthogonalise(Tensor rows, int width) -> Tensor": lambda rows, width: rows.clone(),
    "upper_factor(Tensor matrix) -> Tensor": torch.clone,
    "eliminate(Tensor matrix) -> Tensor": lambda matrix: torch.cat([matrix, matrix[..., :1, :]], -2),
    "running_maximum(Tensor x, int dim) -> Tensor": lambda x, dim: x.clone(),
    "gather(Tensor source, Tensor positions) -> Tensor": torch.take,
    "scatter(Tensor target, Tensor positions, Tensor values, str? combine) -> Tensor": lambda x, *_: x.clone(),
}.items():
    _LIBRARY.impl(_LIBRARY.define(_schema), _shape, "CompositeExplicitAutograd")

permutation = torch.ops.markov_l2o.permutation
orthogonalise = torch.ops.markov_l2o.orthogonalise
upper_factor = torch.ops.markov_l2o.upper_factor
eliminate = torch.ops.markov_l2o.eliminate
running_maximum = torch.ops.markov_l2o.running_maximum
gather = torch.ops.markov_l2o.gather
scatter = torch.ops.markov_l2o.scatter
