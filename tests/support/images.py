"""Small image data sets, written in their real formats."""

import io
import struct
import tarfile

import numpy as np
from scipy.io import savemat

TINY_CNN = {
    "model": {"name": "baseline-cnn", "hidden": []},
    "frontend": {"name": "conv", "channels": [4], "kernel_size": [3], "padding": [0]},
}


def idx_bytes(values):
    return (
        struct.pack(f">3xB{values.ndim}I", values.ndim, *values.shape).replace(
            b"\0\0\0", b"\0\0\x08", 1
        )
        + values.astype(np.uint8).tobytes()
    )


def norb_bytes(values):
    magic = 0x1E3D4C55 if values.dtype == np.uint8 else 0x1E3D4C54
    sizes = (*values.shape, 1, 1)[: max(3, values.ndim)]
    body = values if values.dtype == np.uint8 else values.astype("<i4")
    return struct.pack(f"<{2 + len(sizes)}i", magic, values.ndim, *sizes) + body.tobytes()


def write_mnist(folder, train=60, test=30):
    """Write digits that are 20x12 bars whose brightness tells their class and their side."""
    for name, count, base in (("train", train, 100), ("t10k", test, 200)):
        labels = np.arange(count) % 10
        images = np.zeros((count, 28, 28), np.uint8)
        images[:, 4:24, 8:20] = (base + labels)[:, None, None]
        (folder / f"{name}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return folder


def stripes(labels, height=8, width=10, seed=0):
    """Return uint8 noise in which the row at each image's label is bright."""
    images = np.random.default_rng(seed).integers(0, 60, (len(labels), height, width), np.uint8)
    images[np.arange(len(labels)), labels] = 255
    return images


def write_tar(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"folder/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_colour_sets(folder):
    """Write 20 + 10 pictures as CIFAR-10, CIFAR-100 and SVHN. Return them, channels last."""
    pictures = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(30) * 7 % 10
    planes = [b"".join(picture[..., c].tobytes() for c in range(3)) for picture in pictures]
    records = [bytes([label]) + plane for label, plane in zip(labels, planes, strict=True)]
    names = [f"kind_{n}\n".encode() for n in range(100)]
    files = {f"data_batch_{n + 1}.bin": b"".join(records[4 * n :][:4]) for n in (3, 0, 4, 2, 1)}
    files |= {"test_batch.bin": b"".join(records[20:]), "batches.meta.txt": b"".join(names[:10])}
    write_tar(folder / "cifar-10-binary.tar.gz", files)
    both = [b"\x13" + record for record in records]
    files = {"train.bin": b"".join(both[:20]), "test.bin": b"".join(both[20:])}
    write_tar(folder / "cifar-100-binary.tar.gz", files | {"fine_label_names.txt": b"".join(names)})
    for side, rows in (("train", slice(20)), ("test", slice(20, None))):
        digits = np.where(labels[rows] == 0, 10, labels[rows]).astype(np.uint8)[:, None]
        savemat(
            folder / f"{side}_32x32.mat", {"X": np.moveaxis(pictures[rows], 0, -1), "y": digits}
        )
    return pictures, labels
