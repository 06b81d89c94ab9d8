"""CIFAR and SVHN. CIFAR is read from its binary archives, as its Python ones hold pickles."""

import tarfile
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat

from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.scenes.io.limits import reading
from capsule_zoo_datasets.download import CLASSES, DownloadedDataset
from capsule_zoo_datasets.idx import explain_damage

_SHAPE, _PIXELS = (3, 32, 32), 3 * 32 * 32


class CIFAR10(DownloadedDataset):
    """Ten kinds of animal and vehicle, 32x32 in colour: 50,000 to train on and 10,000 to test.

    By A. Krizhevsky (2009), Learning Multiple Layers of Features from Tiny Images.
    """

    name = "cifar10"
    train_files: ClassVar[tuple[str, ...]] = tuple(f"data_batch_{n}.bin" for n in range(1, 6))
    test_file, names_file, label_bytes = "test_batch.bin", "batches.meta.txt", 1

    def load(self) -> ImageData:
        (path,) = self.fetch()
        wanted = {*self.train_files, self.test_file, self.names_file}
        files = {}
        with reading(path), tarfile.open(path) as archive:
            for member in archive:
                if Path(member.name).name in wanted and (file := archive.extractfile(member)):
                    files[Path(member.name).name] = file.read()
            if missing := sorted(wanted - set(files)):
                raise explain_damage(path, f"it holds no {missing[0]}")
            names = dict(enumerate(files[self.names_file].decode().split()))
            sides = b"".join(files[name] for name in self.train_files), files[self.test_file]
            train, test = (self._read_records(side, len(names), path) for side in sides)
        return ImageData(train, {"test": test}, tuple(names), names, self.name)

    def _read_records(self, content: bytes, classes: int, path: Path) -> ImageSet:
        """A record is its labels, the finest last, and then the red, green and blue planes."""
        records = np.frombuffer(content, np.uint8).reshape(-1, self.label_bytes + _PIXELS)
        images = records[:, self.label_bytes :].reshape(-1, *_SHAPE)
        return _check_set(images, records[:, self.label_bytes - 1], classes, path)


class CIFAR100(CIFAR10):
    """A hundred kinds of object, 32x32 in colour: 50,000 to train on and 10,000 to test.

    The classes are the fine ones. By A. Krizhevsky (2009), Learning Multiple Layers of Features
    from Tiny Images.
    """

    name = "cifar100"
    train_files = ("train.bin",)
    test_file, names_file, label_bytes = "test.bin", "fine_label_names.txt", 2


class SVHN(DownloadedDataset):
    """Digits of house numbers, 32x32 in colour: 73,257 to train on and 26,032 to test.

    The cropped digits, without the extra set. Each class's id is its digit. By Y. Netzer, T. Wang,
    A. Coates, A. Bissacco, B. Wu and A. Y. Ng (2011), for non-commercial use.
    """

    name = "svhn"

    def load(self) -> ImageData:
        names = dict(enumerate(CLASSES[self.name]))
        train, test = map(_read_house_numbers, self.fetch())
        return ImageData(train, {"test": test}, tuple(names), names, self.name)


def _read_house_numbers(path: Path) -> ImageSet:
    with reading(path):
        arrays = loadmat(path, variable_names=("X", "y"))
        images, labels = arrays["X"].transpose(3, 2, 0, 1), arrays["y"].ravel()
    # The files call the digit 0 class 10.
    return _check_set(images, np.where(labels == 10, 0, labels), 10, path)


def _check_set(images: NDArray[Any], labels: NDArray[Any], classes: int, path: Path) -> ImageSet:
    if images.shape != (len(labels), *_SHAPE) or not np.isin(labels, range(classes)).all():
        raise explain_damage(path, f"it holds no 32x32 colour images of {classes} classes")
    return ImageSet(np.ascontiguousarray(images), labels)
