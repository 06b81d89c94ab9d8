"""Small image data sets, written in their real formats."""

import struct

import numpy as np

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
