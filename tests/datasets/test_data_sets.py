import gzip
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import capsule_zoo as cz
from capsule_zoo.images.samples import ImageAugmentSettings, ImageSamples
from capsule_zoo_datasets.digits import Digits
from capsule_zoo_datasets.idx import read_array
from capsule_zoo_datasets.mnist import MNIST, AffineMNIST, FashionMNIST, MultiMNIST
from capsule_zoo_datasets.smallnorb import SmallNORB
from support.images import TINY_CNN, idx_bytes, norb_bytes, write_mnist

NORB_SIDES = ("5x46789x9x18x6x2x96x96-training", "5x01235x9x18x6x2x96x96-testing")
VIEWS = np.array(list(product(range(9), range(0, 36, 2))))


@pytest.fixture
def mnist(tmp_path):
    return write_mnist(tmp_path)


@pytest.fixture
def norb(tmp_path):
    """One pair per viewpoint. The first 50 brighten downwards (left) and rightwards (right).

    The test pairs are their negatives.
    """
    ramp = np.broadcast_to(2 * np.arange(96, dtype=np.uint8), (96, 96))
    pairs = np.random.default_rng(0).integers(256, size=(len(VIEWS), 2, 96, 96), dtype=np.uint8)
    pairs[:50] = ramp.T, ramp
    arrays = {
        "dat": pairs,
        "cat": VIEWS[:, 0] % 5,
        "info": np.column_stack([np.full(len(VIEWS), 4), VIEWS, np.zeros(len(VIEWS), int)]),
    }
    for side, (kind, values) in product(NORB_SIDES, arrays.items()):
        is_other = kind == "dat" and side == NORB_SIDES[1]
        stored = 255 - values if is_other else values
        (tmp_path / f"smallnorb-{side}-{kind}.mat").write_bytes(norb_bytes(stored))
    return tmp_path


def drawn(images, indices):
    return ImageSamples(images, ImageAugmentSettings(), "cpu").batch(indices, augment=True)


def corners(images):
    """Return the top row and left column of each image's ink."""
    ink = torch.as_tensor(images).flatten(0, -3) > 0
    return torch.stack([ink.any(dim=axis).int().argmax(dim=1) for axis in (2, 1)], dim=1)


def test_digits_are_centred_as_mnists_are():
    digits = Digits().load()
    assert (len(digits.train), len(digits.tests["test"])) == (1442, 355)
    assert digits.input_shape == (1, 28, 28)
    assert digits.train.images[..., 4:24, 4:24].sum() == pytest.approx(digits.train.images.sum())
    assert digits.train.images.max() == 1


def test_the_real_mnist_files_are_read(public_data, caplog):
    data = MNIST(public_data / "mnist").load()
    assert (len(data.train), len(data.tests["test"])) == (60_000, 10_000)
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.train.images.mean() / 255 == pytest.approx(0.1307, abs=1e-4)
    assert "checksum" not in caplog.text


def test_fashion_mnist_names_its_classes(mnist):
    data = FashionMNIST(mnist).load()
    assert data.class_names[9] == "Ankle boot"
    assert data.tests["test"].images[3, 0, 4, 8] == 203


@given(cut=st.integers(0, 1000), extra=st.binary(max_size=3), zipped=st.booleans())
@pytest.mark.parametrize("write", [idx_bytes, norb_bytes])
def test_a_file_is_read_exactly_or_refused(tmp_path, write, cut, extra, zipped):
    values, path = np.arange(24, dtype=np.uint8).reshape(2, 3, 4), tmp_path / "array"
    whole = write(values)
    content = whole[:cut] if cut < len(whole) else whole + extra
    path.write_bytes(gzip.compress(content) if zipped else content)
    if content == whole:
        np.testing.assert_array_equal(read_array(path), values)
    else:
        with pytest.raises(cz.InputError, match="array: "):
            read_array(path)


@pytest.mark.parametrize("magic", [b"\0\0\x08", b"\x55\x4c\x3d\x1e"])
@given(rank=st.integers(0, 2**32 - 1), rest=st.binary(max_size=24))
def test_a_wild_header_is_refused(tmp_path, magic, rank, rest):
    (tmp_path / "wild").write_bytes(magic + (rank | 0x80).to_bytes(4, "little") + rest)
    with pytest.raises(cz.InputError, match="wild: "):
        read_array(tmp_path / "wild")


def test_labels_of_another_set_are_refused(mnist):
    (mnist / "train-labels-idx1-ubyte").write_bytes((mnist / "t10k-labels-idx1-ubyte").read_bytes())
    with pytest.raises(cz.InputError, match="train-labels.*60 labels"):
        MNIST(mnist).load()


@pytest.mark.parametrize("dataset", [MultiMNIST, AffineMNIST])
def test_test_images_do_not_depend_on_the_seed(mnist, dataset):
    first = dataset(mnist).load().tests["test"].images
    torch.manual_seed(1)
    np.testing.assert_array_equal(dataset(mnist).load().tests["test"].images, first)


def test_multimnist_adds_two_shifted_digits_of_different_classes(mnist):
    batch = drawn(MultiMNIST(mnist).load().train, torch.arange(60).repeat(30))
    assert batch.inputs.shape == (1800, 1, 36, 36)
    torch.testing.assert_close(batch.inputs, batch.targets.sum(dim=1).clamp(max=1))
    assert torch.equal((255 * batch.targets.amax(dim=(2, 3, 4))).round().long(), 100 + batch.labels)
    assert set(map(tuple, batch.labels.tolist())) == {
        (a, b) for a, b in product(range(10), repeat=2) if a != b
    }
    shifts = corners(batch.targets) - torch.tensor([8, 12])
    assert set(map(tuple, shifts.tolist())) == set(product(range(-4, 5), repeat=2))


def test_multimnist_tests_on_test_digits_only_and_clips_their_sum(mnist):
    test = MultiMNIST(mnist, test_pairs=3).load().tests["test"]
    assert len(test) == 90
    for image, labels in zip(test.images, test.labels, strict=True):
        assert set(np.unique(image)) <= {0, 255, *(200 + labels)}
        assert image.max() == 255


def test_multimnist_takes_no_partner_from_outside_the_training_side(mnist):
    train = MultiMNIST(mnist).load().train
    batch = drawn(train.subset(train.labels[:, 0] < 3), torch.arange(18).repeat(10))
    assert batch.labels.unique().tolist() == [0, 1, 2]


def test_affine_mnist_trains_on_shifts_alone(mnist):
    batch = drawn(AffineMNIST(mnist).load().train, torch.arange(60).repeat(40))
    assert batch.inputs.shape == (2400, 1, 40, 40)
    assert ((batch.inputs > 0).sum(dim=(1, 2, 3)) == 240).all()
    assert torch.equal((255 * batch.inputs.amax(dim=(1, 2, 3))).round().long(), 100 + batch.labels)
    shifts = corners(batch.inputs) - torch.tensor([10, 14])
    assert set(map(tuple, shifts.tolist())) == set(product(range(-6, 7), repeat=2))


def test_affine_mnist_distorts_within_its_ranges_and_keeps_the_digit_in_frame(tmp_path):
    tests = AffineMNIST(write_mnist(tmp_path, test=500)).load().tests
    assert ((tests["translated"].images > 0).sum(axis=(1, 2, 3)) == 240).all()
    ink = tests["test"].images[:, 0] / (200 + tests["test"].labels[:, None, None])
    area = ink.sum(axis=(1, 2)) / 240
    assert 0.8**2 - 0.01 < area.min() < 0.72 and 1.33 < area.max() < 1.2**2 + 0.01
    rims = np.concatenate([ink[:, [0, -1]], ink.transpose(0, 2, 1)[:, [0, -1]]], axis=1)
    assert (rims.max(axis=(0, 2)) > 0).all()
    assert rims.sum(axis=2).max() < 12
    points = np.indices((40, 40)).reshape(2, -1)
    moments = np.array([np.cov(points, aweights=image.ravel()) for image in ink])
    tilt = np.degrees(np.arctan2(2 * moments[:, 0, 1], moments[:, 0, 0] - moments[:, 1, 1]) / 2)
    assert tilt.min() < -20 and tilt.max() > 20 and np.median(np.abs(tilt)) < 20


def test_smallnorb_keeps_both_eyes_upright_and_standardised(norb):
    data = SmallNORB(norb).load()
    assert (data.input_shape, list(data.tests)) == ((2, 32, 32), ["test"])
    ramp = np.tile(np.arange(32.0), (32, 1))
    expected = 0.5 + (np.stack([ramp.T, ramp]) - ramp.mean()) / (12 * ramp.std())
    np.testing.assert_allclose(data.tests["test"].images[7], 1 - expected, atol=1e-6)
    batch = drawn(data.train, torch.arange(50))
    assert batch.labels.tolist() == (VIEWS[:50, 0] % 5).tolist()
    np.testing.assert_allclose(batch.inputs.std(dim=(1, 2, 3)), 1 / 12, atol=1e-4)
    assert len(batch.inputs[:, 0, 0, 0].unique()) > 5


@pytest.mark.parametrize(
    ("novel", "column", "codes"),
    [("elevation", 0, [0, 1, 2]), ("azimuth", 1, [0, 2, 4, 30, 32, 34])],
)
def test_smallnorb_holds_out_two_thirds_of_the_viewpoints(norb, novel, column, codes):
    data, familiar = SmallNORB(norb, novel=novel).load(), np.isin(VIEWS[:, column], codes)
    parts = {"train": data.train, **data.tests}
    rows = {"train": familiar, "test": slice(None), "familiar": familiar, "novel": ~familiar}
    assert {name: part.labels.tolist() for name, part in parts.items()} == {
        name: (VIEWS[chosen, 0] % 5).tolist() for name, chosen in rows.items()
    }


@pytest.mark.parametrize(("kind", "message"), [("info", "azimuth"), ("cat", "labels")])
def test_smallnorb_files_that_do_not_belong_together_are_refused(norb, kind, message):
    (norb / f"smallnorb-{NORB_SIDES[1]}-{kind}.mat").write_bytes(norb_bytes(np.arange(7)))
    with pytest.raises(cz.InputError, match=f"testing-{kind}.*{message}"):
        SmallNORB(norb, novel="azimuth").load()


@pytest.mark.parametrize(
    ("name", "options", "sizes", "metric"),
    [
        ("multimnist", {}, {"test": 30}, "exact_set_match"),
        ("affine-mnist", {}, {"test": 30, "translated": 30}, "accuracy"),
        ("smallnorb", {"dataset.novel": "azimuth"}, {"familiar": 54, "novel": 108}, "accuracy"),
    ],
)
def test_a_protocol_trains_and_reports_its_own_figures(mnist, norb, name, options, sizes, metric):
    model = {
        "model": {"name": "original-capsnet", "primary_types": 2},
        "frontend": TINY_CNN["frontend"],
        "decoder": {"hidden": [8]},
    }
    run = cz.train(name, data_dir=mnist, epochs=1, options=options, out=mnist / "run", **model)
    again = cz.evaluate(run.folder)
    for part, size in sizes.items():
        assert (run.metrics[part]["samples"], run.metrics[part]["metric"]) == (size, metric)
        assert again[part] == run.metrics[part]
