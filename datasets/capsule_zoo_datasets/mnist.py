"""MNIST, and the data set of clothes in the same format."""

from pathlib import Path

import numpy as np

from capsule_zoo import Dataset
from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo_datasets.download import RemoteFile, obtain
from capsule_zoo_datasets.idx import damaged, read_idx

_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


class MNIST(Dataset):
    """Handwritten digits, 28x28: 60,000 to train on and 10,000 to test.

    By Y. LeCun, C. Cortes and C. J. C. Burges, from NIST Special Databases 1 and 3.
    """

    _name = "mnist"
    _address = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    _mirror = "https://storage.googleapis.com/cvdf-datasets/mnist/"
    _checksums = (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    )
    _classes = tuple("0123456789")

    def fetch(self) -> list[Path]:
        files = [
            RemoteFile(self._address + name, f"md5:{checksum}", (self._mirror + name,))
            for name, checksum in zip(_FILES, self._checksums, strict=True)
        ]
        return obtain(self._name, files, self.data_dir)

    def load(self) -> ImageData:
        paths = self.fetch()
        train, test = _read_set(*paths[:2]), _read_set(*paths[2:])
        names = dict(enumerate(self._classes))
        return ImageData(train, {"test": test}, tuple(names), names, self._name)


class FashionMNIST(MNIST):
    """Ten kinds of clothing, 28x28: 60,000 to train on and 10,000 to test.

    By H. Xiao, K. Rasul and R. Vollgraf of Zalando Research (2017), arXiv:1708.07747.
    """

    _name = "fashion-mnist"
    _address = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    _mirror = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/"
    _checksums = (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    )
    _classes = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )


def _read_set(images_path: Path, labels_path: Path) -> ImageSet:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.shape[1:] != (28, 28) or images.dtype != np.uint8 or not len(images):
        raise damaged(images_path, f"it holds {images.shape} {images.dtype}, not 28x28 bytes")
    if labels.shape != images.shape[:1] or not np.isin(labels, range(10)).all():
        raise damaged(labels_path, f"it does not hold {len(images):,} labels from 0 to 9")
    return ImageSet(images[:, None], labels)
