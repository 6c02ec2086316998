"""Drawing random crops from a pool of pictures."""

from collections.abc import Callable
from pathlib import Path

import pyro
import torch
from torch import Tensor

from ..engine.memory import require_memory
from ..interface.rows import Subset
from .pictures import picture_files, read_picture


def crops(source: str | Path | None, size: int) -> tuple[Callable[[], Tensor], str]:
    """A Pyro program for a square crop, uniform over all positions in all pictures, and the pool in words.

    `source` is a picture or a folder of them. The default is the photograph that ships with matplotlib.
    """
    sizes = picture_files(source)
    files, total = list(sizes), sum(sizes.values())
    require_memory(total, f"a pool of {total:,} pixels", "use fewer or smaller pictures")
    pixels, shapes = torch.empty(total, dtype=torch.float32), []
    for path, place in zip(files, pixels.split(list(sizes.values())), strict=True):
        picture = read_picture(path)
        if min(picture.shape) < size:
            raise ValueError(f"{path} is smaller than {size} × {size} pixels; remove it or use a larger one")
        place.copy_(picture.flatten())
        shapes.append(picture.shape)
    heights, widths = torch.tensor(shapes).T
    positions = (heights - size + 1) * (widths - size + 1)
    first_position, first_pixel = positions.cumsum(0) - positions, (heights * widths).cumsum(0) - heights * widths
    count, span = int(positions.sum()), torch.arange(size)

    def crop() -> Tensor:
        position = pyro.sample("position", Subset(count, 1))
        image = (position >= first_position).sum(0, keepdim=True) - 1
        offset, across = position - first_position[image], widths[image] - size + 1
        corner = first_pixel[image] + offset // across * widths[image] + offset % across
        return pixels[corner + span[:, None] * widths[image] + span].double()

    pool = f"the picture {files[0].name}" if len(files) == 1 else f"{len(files)} pictures in {files[0].parent.name}"
    return crop, f"{size} × {size} crops drawn with replacement from {pool}, and from no other picture"
