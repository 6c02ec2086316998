"""Reading a pool of pictures, and drawing random crops from it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyro
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..rows import Subset

MAX_PIXELS = 1_000_000_000
_SUFFIXES = {
    ".bmp",
    ".gif",
    ".jpeg",
    ".jpg",
    ".jfif",
    ".pbm",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
}


def read_image(path: Path) -> Tensor:
    """The picture as it is displayed: upright, on white where transparent, in grey levels from 0 to 1."""
    try:
        with path.open("rb") as stream, Image.open(stream) as file:  # By name, Pillow garbles rotated TIFFs.
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I") or image.mode == "F":
                grey = np.asarray(image, dtype=np.float64) / (1 if image.mode == "F" else 65535)
            else:
                flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
                grey = np.asarray(flat.convert("L")) / 255
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{path} cannot be read as an image ({type(error).__name__}); save it as PNG or JPEG"
        ) from error
    if not 0 <= grey.min() <= grey.max() <= 1:
        raise ValueError(f"{path} has no standard range of grey levels; save it with 8 or 16 bits")
    return torch.from_numpy(grey).float()


def _files(source: str | Path | None) -> list[Path]:
    if source is None:
        import matplotlib

        return [Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")]
    if not Path(source).is_dir():
        return [Path(source)]
    visible = (path for path in sorted(Path(source).iterdir()) if path.is_file() and not path.name.startswith("."))
    files = [path for path in visible if path.suffix.lower() in _SUFFIXES]
    if not files:
        raise ValueError(f"the folder {source} holds no images")
    return files


def crops(source: str | Path | None, size: int) -> tuple[Callable[[], Tensor], str]:
    """A Pyro program for a square crop, uniform over all positions in all pictures, and the pool in words.

    `source` is a picture or a folder of them. The default is the photograph that ships with matplotlib.
    """
    files, images, total = _files(source), [], 0
    for path in files:
        images.append(read_image(path))
        total += images[-1].numel()
        if min(images[-1].shape) < size:
            raise ValueError(f"{path} is smaller than {size} × {size} pixels; remove it or use a larger one")
        if total > MAX_PIXELS:
            raise ValueError(f"{source} holds more than {MAX_PIXELS:,} pixels; use fewer or smaller pictures")
    pixels = torch.cat([image.flatten() for image in images])
    heights, widths = torch.tensor([image.shape for image in images]).T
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
