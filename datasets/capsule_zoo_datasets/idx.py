"""The binary array formats of MNIST and smallNORB, gzipped or not."""

import gzip
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo import InputError
from capsule_zoo.scenes.io.limits import reading, shape_text

_IDX_BYTES = b"\0\0\x08"
_NORB_TYPES = {b"\x55\x4c\x3d\x1e": "u1", b"\x54\x4c\x3d\x1e": "<i4"}


def read_labelled(
    images_path: Path, labels_path: Path, shape: tuple[int, ...], classes: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Read a file of 8-bit images of this shape, and the file of their labels."""
    images, labels = read_array(images_path), read_array(labels_path)
    if images.shape[1:] != shape or images.dtype != np.uint8 or not len(images):
        raise explain_damage(images_path, f"it holds no 8-bit images of {shape_text(shape)}")
    if labels.shape != images.shape[:1] or not np.isin(labels, range(classes)).all():
        raise explain_damage(labels_path, f"it holds no {len(images):,} labels below {classes}")
    return images, labels


def read_array(path: Path) -> NDArray[Any]:
    """Read a big-endian IDX file, or a little-endian NORB matrix, which has three sizes or more."""
    with reading(path):
        content = path.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        if content.startswith(_IDX_BYTES):
            dtype, header = "u1", f">4x{content[3]}I"
        elif content[:4] in _NORB_TYPES:
            dtype, rank = _NORB_TYPES[content[:4]], content[4]
            header = f"<8x{rank}I{4 * max(0, 3 - rank)}x"
        else:
            raise explain_damage(path, "it does not begin as an IDX or a smallNORB file does")
        values = np.frombuffer(content, dtype, offset=struct.calcsize(header))
        return values.reshape(struct.unpack_from(header, content)).copy()


def explain_damage(path: Path, cause: str) -> InputError:
    """Return the error for a data set's file that is not what its name says."""
    return InputError(f"{path}: {cause}. Delete it and fetch it again, or put a whole copy there.")
