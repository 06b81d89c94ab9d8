import errno
import io
import tempfile
from dataclasses import replace

import numpy as np
import pytest

import capsule_zoo as cz
from capsule_zoo.maps import refiner as contract
from capsule_zoo.registry.components import resolve
from support.refining import noisy_case


@pytest.fixture(params=["random-walker", "majority"])
def refiner(request):
    return resolve("refiner", request.param).build()


def test_a_scene_without_data_gets_no_scores(refiner):
    case, _ = noisy_case()
    assert not replace(case, valid=~case.valid).refined(refiner).any()


def test_large_scores_go_to_disk_unchanged(refiner, monkeypatch):
    case, _ = noisy_case()
    expected = case.refined(refiner)
    monkeypatch.setattr(contract, "IN_MEMORY_BYTES", 100)
    refined = case.refined(refiner)
    assert isinstance(refined, np.memmap)
    np.testing.assert_array_equal(refined, expected)


def test_unloading_loses_no_score(monkeypatch, tmp_path):
    monkeypatch.setattr(contract, "IN_MEMORY_BYTES", 100)
    np.save(tmp_path / "own.npy", np.zeros((40, 50, 3), np.float32))
    for scores in (contract.scratch_scores((40, 50, 3)), np.load(tmp_path / "own.npy", "c")):
        scores[:] = 0.5
        contract.unload(scores)
        assert (scores == 0.5).all()


def test_a_full_disk_is_named(monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(cz.InputError, match="6.4 GB .*No space left.*TMPDIR"):
        contract.scratch_scores((10_000, 10_000, 16))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("majority", "size", 4),
        ("majority", "size", 1),
        ("random-walker", "radius", 0),
        ("random-walker", "radius", 1e6),
        ("random-walker", "sharpness", -1),
        ("random-walker", "components", 0),
        ("random-walker", "trust", -1),
    ],
)
def test_bad_options_are_refused(name, option, value):
    with pytest.raises(cz.InputError, match=f"{name}.*{option} must (be|lie)"):
        resolve("refiner", {"name": name, option: value}).build()
