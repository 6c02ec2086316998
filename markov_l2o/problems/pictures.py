"""Reading pictures as they are displayed, in grey levels from 0 to 1."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, TiffImagePlugin
from torch import Tensor

from ..utils.errors import caller_level
from ..utils.isolation import LOCK

MAX_PIXELS = 1_000_000_000
"""All pictures are held in memory, and so many pixels take 4 GB."""

_NOT_PICTURES = {".txt", ".md", ".json", ".csv", ".xml", ".xmp", ".db", ".ini"}
"""Files that commonly lie beside pictures, and are passed over without a word."""

_SIGNED, _WHITE_IS_ZERO = 2, 0
"""Values of TIFF's SampleFormat and PhotometricInterpretation."""


def _report(message: str) -> None:
    warnings.warn(message, stacklevel=caller_level())


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Pillow's own limit on a picture's size is lifted meanwhile, since `MAX_PIXELS` is checked in its place."""
    with LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            with path.open("rb") as stream, Image.open(stream) as image:  # By name, Pillow garbles rotated TIFFs.
                yield image
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise ValueError(
                f"{path} cannot be read as an image ({type(error).__name__}); remove it, or save it as PNG or JPEG"
            ) from error
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _deep_levels(image: Image.Image, tags: dict[int, Any]) -> NDArray[np.float32]:
    """Pillow hands over more than 8 bits as they are stored, so the file's tags give the scale and the polarity."""
    levels = np.asarray(image)
    if image.mode != "F":
        bits = int(np.ravel(tags.get(TiffImagePlugin.BITSPERSAMPLE, 16))[0])
        signed = np.ravel(tags.get(TiffImagePlugin.SAMPLEFORMAT, 1))[0] == _SIGNED
        white = np.float32(2 ** (bits - int(signed)) - 1)
        levels = (levels if signed else levels.astype(np.uint32)).astype(np.float32) / white
    return 1 - levels if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else np.array(levels)


def read_picture(path: Path) -> Tensor:
    """The picture upright, on white where transparent, in float32."""
    with _opened(path) as image:
        pages, tags = getattr(image, "n_frames", 1), dict(getattr(image, "tag_v2", {}))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I") or image.mode == "F":
            grey = _deep_levels(image, tags)
        else:
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            grey = np.asarray(image if image.mode == "L" else image.convert("RGB").convert("L")) / np.float32(255)
    if not 0 <= grey.min() <= grey.max() <= 1:
        raise ValueError(f"{path} has no standard range of grey levels; save it with 8 or 16 bits")
    if pages > 1:
        _report(f"{path} has {pages} pages, and only the first is used; save the others as files of their own")
    return torch.from_numpy(grey)


def picture_files(source: str | Path | None) -> dict[Path, int]:
    """A picture or those in a folder, with the pixels that their headers give. The default ships with matplotlib."""
    if source is None:
        import matplotlib

        source = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
    files = [Path(source)]
    if Path(source).is_dir():
        entries = [path for path in sorted(Path(source).iterdir()) if not path.name.startswith(".")]
        readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        files = [path for path in entries if path.is_file() and path.suffix.lower() in readable]
        others = sorted(set(entries) - set(files))
        if skipped := [path.name for path in others if path.suffix.lower() not in _NOT_PICTURES]:
            names = ", ".join(skipped[:5]) + ", …" * (len(skipped) > 5)
            _report(f"{len(skipped):,} entries of {source} are skipped, being folders or of no known format: {names}")
        if not files:
            raise ValueError(f"the folder {source} holds no images")
    pixels = {}
    for path in files:
        with _opened(path) as image:
            pixels[path] = image.width * image.height
    if sum(pixels.values()) > MAX_PIXELS:
        raise ValueError(f"{source} holds more than {MAX_PIXELS:,} pixels; use fewer or smaller pictures")
    return pixels
