"""Digests by which a run knows its data again.

Format 1 hashed only a sample of large data. A fingerprint begins with that digest still, and
where the sample is not all of the data, goes on with ``+`` and a digest of the whole.
"""

import hashlib
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.scenes.scene import Scene

_SAMPLED_ROWS = 16
_SAMPLED_IMAGES = 256
_SMALL_CUBE = 1 << 23
_STRIP_BYTES = 8 << 20


def fingerprint(arrays: Iterable[NDArray[Any]]) -> str:
    """Return a digest of the arrays' values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()


def cube_fingerprint(scene: Scene) -> str:
    """Identify a cube by all of its values, in any format or type."""
    if math.prod(scene.shape) <= _SMALL_CUBE:
        return _hash_sampled_rows(scene)
    whole = fingerprint(_read_floats(scene, rows) for rows in scene.strips(_STRIP_BYTES))
    return f"{_hash_sampled_rows(scene)}+{whole}"


def images_fingerprint(images: ImageSet) -> str:
    """Identify a set by its labels and all of its images."""
    step = max(1, len(images) // _SAMPLED_IMAGES)
    sampled = fingerprint([images.labels, images.images[::step]])
    return sampled if step == 1 else f"{sampled}+{fingerprint(images.images)}"


def sign_images(images: ImageSet) -> NDArray[np.int64]:
    """Return a digest of each image at 8 bits, which is the same in any lossless format."""

    def digest(image: NDArray[Any]) -> bytes:
        levels = image if image.dtype == np.uint8 else np.rint(image * 255).astype(np.uint8)
        return hashlib.blake2b(levels.tobytes(), digest_size=8).digest()

    return np.frombuffer(b"".join(map(digest, images.images)), np.int64).copy()


def is_same_data(stored: str | None, found: str | None) -> bool:
    """Compare fingerprints, or several joined, of which the stored may be of format 1."""
    return stored in (found, re.sub(r"\+[0-9a-f]{64}", "", found or ""))


def is_fingerprint_of(stored: str | None, data: Scene | ImageData) -> bool:
    """Whether ``stored`` identifies this cube or set. Another cube is seldom read whole."""
    if isinstance(data, ImageData):
        return is_same_data(stored, images_fingerprint(data.train))
    sampled, has_whole, _ = (stored or "").partition("+")
    if sampled != _hash_sampled_rows(data):
        return False
    return not has_whole or stored == cube_fingerprint(data)


def _hash_sampled_rows(scene: Scene) -> str:
    strips = [slice(None)]
    if math.prod(scene.shape) > _SMALL_CUBE:
        rows = np.unique(np.linspace(0, scene.shape[0] - 1, _SAMPLED_ROWS).astype(int))
        strips = [slice(row, row + 1) for row in rows]
    lines = [np.nan_to_num(_read_floats(scene, strip)) for strip in strips]
    return fingerprint([np.array(scene.shape), *lines])


def _read_floats(scene: Scene, rows: slice) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        values = scene.read(rows).astype(np.float32)
    values[np.isnan(values)] = np.nan  # NaN has many bit patterns.
    return values
