"""Every built-in component passes the checks that a stranger's faces, with no warning."""

import numpy as np
import pytest
from scipy.io import savemat

from capsule_zoo.testing import check_component
from capsule_zoo_datasets.download import FILES, RemoteFile
from support import formats
from support.components import built_in, small_model
from support.images import idx_bytes, norb_bytes, write_colour_sets

SAMPLES = {
    "envi": lambda folder, cube: formats.write_envi(folder / "a.img", cube),
    "gdal": lambda folder, cube: formats.write_tiff(folder / "a.img", cube, driver="HFA"),
    "geotiff": lambda folder, cube: formats.write_tiff(folder / "a.tif", cube),
    "hdf5": lambda folder, cube: formats.write_hdf5(folder / "a.h5", {"cube": cube}),
    "matlab": lambda folder, cube: formats.write_v5(folder / "a.mat", {"cube": cube}),
    "numpy": lambda folder, cube: formats.write_npy(folder / "a.npy", cube),
}
NORB_SIDES = ("5x46789x9x18x6x2x96x96-training", "5x01235x9x18x6x2x96x96-testing")


def outcomes(kind, component, **arguments):
    results = check_component(kind, component, **arguments)
    assert [result for result in results if result.status == "warning"] == []
    return {result.name: result.status for result in results}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """Noise in the files of every data set that is not bundled."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for side in ("train", "t10k"):
        images = np.pad(random.integers(256, size=(20, 16, 16)), ((0, 0), (6, 6), (6, 6)))
        (folder / f"{side}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        (folder / f"{side}-labels-idx1-ubyte").write_bytes(idx_bytes(np.arange(20) % 10))
    for side in NORB_SIDES:
        pairs = random.integers(256, size=(5, 2, 96, 96), dtype=np.uint8)
        for part, values in {"dat": pairs, "cat": np.arange(5), "info": np.zeros((5, 4))}.items():
            (folder / f"smallnorb-{side}-{part}.mat").write_bytes(norb_bytes(values))
    for name in ("pavia-university", "salinas", "ksc", "botswana"):
        for file, values in zip(FILES[name], formats.crop(), strict=True):
            savemat(folder / file.name, {"values": values})
    write_colour_sets(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (kind, name)
        for kind in ("routing", "squash", "frontend", "decoder", "loss", "refiner")
        for name in built_in(kind)
    ],
)
def test_part(kind, name):
    found = outcomes(kind, name)
    assert found["shapes"] == found.get("device", "passed") == "passed"


@pytest.mark.parametrize("name", built_in("model"))
def test_model(name):
    found = outcomes("model", small_model(name))
    assert found["device"] == found["no-label-leak"] == "passed"


@pytest.mark.parametrize("name", built_in("reader"))
def test_reader(name, tmp_path):
    sample = SAMPLES[name](tmp_path, formats.crop()[0])
    assert set(outcomes("reader", name, data=sample).values()) == {"passed"}


@pytest.mark.parametrize("name", built_in("dataset"))
def test_dataset(name, data_dir, monkeypatch):
    monkeypatch.setattr(RemoteFile, "matches", lambda file, path: True)
    dataset = {"name": name, "instances": 2} if name == "synthetic-toys" else name
    assert outcomes("dataset", dataset, data=data_dir)["repeatable"] == "passed"


@pytest.mark.parametrize(
    "routing",
    [
        {"name": "dynamic", "leaky": True, "bias": True, "iterations": 4},
        {"name": "dynamic", "detach": True, "bias": True},
        {"name": "max-min", "lower": 0.1, "upper": 0.7},
    ],
    ids=str,
)
def test_options_keep_the_fast_path_equal_to_the_reference(routing):
    assert outcomes("routing", routing)["fast-path"] == "passed"
