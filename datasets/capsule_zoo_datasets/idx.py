"""The binary array formats of MNIST and smallNORB, gzipped or not."""

import gzip
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo import InputError
from capsule_zoo.scenes.io.limits import reading, shape_text

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NORB_TYPES = {0x51: "<f4", 0x53: "<f8", 0x54: "<i4", 0x55: "u1", 0x56: "<i2"}
_NORB_MAGIC = b"\x4c\x3d\x1e"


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
        if content[:2] == b"\0\0" and content[2] in _IDX_TYPES:
            dtype, header = _IDX_TYPES[content[2]], f">4x{content[3]}I"
        elif content[1:4] == _NORB_MAGIC and content[0] in _NORB_TYPES:
            dtype, header = (
                _NORB_TYPES[content[0]],
                f"<8x{content[4]}I{4 * max(0, 3 - content[4])}x",
            )
        else:
            raise explain_damage(path, "it does not begin as an IDX or a smallNORB file does")
        values = np.frombuffer(content, dtype, offset=struct.calcsize(header))
        values = values.reshape(struct.unpack_from(header, content))
    return values.astype(values.dtype.newbyteorder("="))


def explain_damage(path: Path, cause: str) -> InputError:
    """Return the error for a data set's file that is not what its name says."""
    return InputError(f"{path}: {cause}. Delete it and fetch it again, or put a whole copy there.")
