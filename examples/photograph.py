"""The main job: sparse codes for all the 8 × 8 patches of a photograph, in compiled code.

python examples/photograph.py [FOLDER WITH A SAVED SOLVER [PHOTO]]
"""

import sys
import time
from pathlib import Path

import torch
from PIL import Image

import markov_l2o as ml
from markov_l2o.problems.imaging import cosine_dictionary
from markov_l2o.problems.pictures import picture_files, read_picture


def main(folder=None, photo=None):
    problem = ml.problems.sparse_coding(photo)
    solver = ml.learn(problem) if folder is None else ml.load(Path(folder, "solver.safetensors"), problem)

    picture = read_picture(next(iter(picture_files(photo)))).double()
    tiles = picture.unfold(0, 8, 8).unfold(1, 8, 8)
    patches = tiles.reshape(-1, 64)
    means = patches.mean(1, keepdim=True)
    weights = torch.empty(len(patches)).uniform_(0.01, 0.05, generator=torch.Generator().manual_seed(0))

    engine, start = solver.engine, time.perf_counter()
    solution = solver.solve({"b": patches - means, "mu": weights})
    seconds = time.perf_counter() - start
    print(f"\n{len(patches):,} patches on the {engine} engine in {1e3 * seconds:.0f} ms. {solution}")

    coded = (solution.x @ cosine_dictionary().T + means).reshape(tiles.shape).transpose(1, 2).flatten(2).flatten(0, 1)
    path = Path(folder or ".", "coded.png")
    Image.fromarray((255 * coded.clamp(0, 1)).round().byte().numpy()).save(path)
    print(f"A patch takes {(solution.x != 0).sum(1).double().mean():.1f} of the 144 atoms. Wrote {path}")
    assert engine == "native" and solution.solved.double().mean() > 0.9


if __name__ == "__main__":
    main(*sys.argv[1:])
