import pickle

import numpy as np
import pytest
from scipy.io import savemat

import capsule_zoo as cz
from capsule_zoo_datasets.colour_images import CIFAR10, CIFAR100, SVHN
from capsule_zoo_datasets.download import RemoteFile
from support.images import TINY_CNN, write_colour_sets, write_tar


@pytest.fixture
def truth(tmp_path, monkeypatch):
    monkeypatch.setattr(RemoteFile, "matches", lambda file, path: True)
    return write_colour_sets(tmp_path)


@pytest.mark.parametrize("cls", [CIFAR10, CIFAR100, SVHN])
def test_every_pixel_and_label_is_in_its_place(cls, truth, tmp_path):
    data, (pictures, labels) = cls(tmp_path).load(), truth
    for part, rows in ((data.train, slice(20)), (data.tests["test"], slice(20, None))):
        np.testing.assert_array_equal(np.moveaxis(part.images, 1, -1), pictures[rows])
        np.testing.assert_array_equal(part.labels, labels[rows])
    assert len(data.class_ids) == (100 if cls is CIFAR100 else 10)
    assert data.class_names[3] == ("3" if cls is SVHN else "kind_3")


def test_it_trains_by_name(truth, tmp_path):
    run = cz.train("cifar10", data_dir=tmp_path, **TINY_CNN, epochs=1, out=tmp_path / "run")
    assert run.metrics["samples"]["test"] == 10
    assert cz.load(run).input_shape == (3, 32, 32)


@pytest.mark.parametrize(
    "files",
    [
        {"train": pickle.dumps({}), "test": pickle.dumps({})},
        {"train.bin": bytes(3000), "test.bin": bytes(3074), "fine_label_names.txt": b"a b"},
        {"train.bin": b"\2" * 3074, "test.bin": bytes(3074), "fine_label_names.txt": b"a b"},
    ],
    ids=["pickles", "cut short", "unknown class"],
)
def test_another_archive_is_refused(files, truth, tmp_path):
    write_tar(tmp_path / "cifar-100-binary.tar.gz", files)
    with pytest.raises(cz.InputError, match="cifar-100-binary.tar.gz"):
        CIFAR100(tmp_path).load()


def test_other_house_numbers_are_refused(truth, tmp_path):
    savemat(tmp_path / "test_32x32.mat", {"X": np.zeros((32, 32, 3, 2), np.uint8), "y": [1, 11]})
    with pytest.raises(cz.InputError, match="test_32x32.mat.*10 classes"):
        SVHN(tmp_path).load()
