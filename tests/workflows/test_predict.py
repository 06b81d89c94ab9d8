"""``predict`` on a scene, as an analyst calls it."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
from PIL import Image

import capsule_zoo as cz
from support.inference import patch_by_patch
from support.runs import train_quickly
from support.scenes import make_scene, write_scene

IDS = np.array([1, 2, 5, 9])
PLACE = {"crs": "EPSG:32616", "transform": (500_000.0, 20.0, 0.0, 4_480_000.0, 0.0, -20.0)}


class ShowPins(cz.Refiner):
    """Give each pinned pixel its label, and all others the last class."""

    def refine(self, scores, scene, pinned, valid):
        assert scene.labels is None
        return np.eye(scores.shape[2], dtype=np.float32)[pinned]


@pytest.fixture(scope="module")
def survey(scene_run, tmp_path_factory):
    """Another scene, on the map and with a gap; its expected ids; and its expected scores."""
    scene = make_scene(12, 17, seed=1, nodata=0, labels=None, **PLACE)
    scene.cube[:3, :4] = 0
    gap = ~scene.cube.any(axis=-1, keepdims=True)
    scores = np.where(
        gap, np.nan, patch_by_patch(cz.load(scene_run), np.where(gap, np.nan, scene.cube))
    )
    path = write_scene(tmp_path_factory.mktemp("survey") / "survey.h5", scene)
    return path, np.where(gap[..., 0], 0, IDS[scores.argmax(axis=-1)]), scores


def read_map(path):
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".png":
        with Image.open(path) as image:
            return np.array(image)
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return file["labels" if "labels" in file else "scores"][:]
    rasterio = pytest.importorskip("rasterio")
    with rasterio.open(path.with_suffix(".img") if path.suffix == ".hdr" else path) as file:
        assert (file.crs.to_epsg(), file.transform.to_gdal()) == (32616, PLACE["transform"])
        return file.read().transpose(1, 2, 0).squeeze()


@pytest.mark.parametrize("suffix", [".npy", ".h5", ".png", ".tif", ".hdr"])
def test_every_format_holds_the_models_classes_and_scores(scene_run, survey, tmp_path, suffix):
    if suffix == ".tif":
        pytest.importorskip("rasterio")
    data, ids, scores = survey
    out, confidence = tmp_path / f"map{suffix}", tmp_path / f"scores{suffix.replace('png', 'npy')}"
    cz.predict(scene_run, data, out=out, confidence=confidence, raw_scores=True)
    np.testing.assert_array_equal(read_map(out), ids)
    np.testing.assert_allclose(read_map(confidence), scores, atol=1e-4)


def test_pixels_and_areas_are_those_of_the_map(cli, scene_run, survey, tmp_path):
    data, ids, _ = survey
    command = ("predict", scene_run, "--data", data, "--out", tmp_path / "map.npy", "--patchwise")
    command += ("--force",)
    summary, counts = json.loads(cli(*command, "--json").stdout), np.bincount(ids.ravel(), None, 10)
    assert (summary["shape"], summary["no_data"]) == ([12, 17], 12)
    assert summary["classes"] == [
        {"id": i, "name": f"crop {i}", "pixels": counts[i], "area_m2": 400 * counts[i]} for i in IDS
    ]
    row = next(line for line in cli(*command).stdout.splitlines() if "crop 5" in line).split()
    assert row[3:] == [str(counts[5]), f"{counts[5] / 1.92:.2f}", f"{counts[5] * 0.04:.2f}"]


def test_labels_are_pinned_on_the_training_cube_alone(scene_run, tmp_path, caplog):
    scene, out = make_scene(), tmp_path / "map.npy"
    with np.load(scene_run / "split.npz") as split:
        expected = np.where(split["train"], scene.labels, 9)
    np.save(tmp_path / "same.npy", scene.cube.astype(np.float32))
    cz.predict(scene_run, tmp_path / "same.npy", out=out, refiner=ShowPins)
    np.testing.assert_array_equal(np.load(out), expected)
    assert "pins no labels" not in caplog.text

    out.unlink()
    cz.predict(
        scene_run, write_scene(tmp_path / "b.h5", make_scene(seed=1)), out=out, refiner=ShowPins
    )
    assert (np.load(out) == 9).all()
    assert "pins no labels" in caplog.text


@pytest.mark.parametrize(
    "refiner", [["majority", "--set", "refiner.size=3"], ["random-walker"]], ids=lambda r: r[0]
)
def test_a_refined_map_keeps_its_gaps_and_fits_its_scores(
    cli, scene_run, survey, tmp_path, refiner
):
    data, ids, unrefined = survey
    files = ("--out", tmp_path / "map.npy", "--confidence", tmp_path / "scores.npy")
    assert cli("predict", scene_run, "--data", data, *files, "--refiner", *refiner).exit_code == 0
    scores = np.load(tmp_path / "scores.npy")
    np.testing.assert_array_equal(np.isnan(scores), np.isnan(unrefined))
    assert np.nanmax(np.abs(scores - unrefined)) > 0.01
    expected = np.where(ids > 0, IDS[scores.argmax(axis=-1)], 0)
    np.testing.assert_array_equal(np.load(tmp_path / "map.npy"), expected)


@pytest.mark.parametrize("fault", [lambda s: s[..., :2], lambda s: s * np.nan, lambda s: None])
def test_a_faulty_refiner_leaves_the_earlier_map(scene_run, tmp_path, fault):
    class Faulty(cz.Refiner):
        def refine(self, scores, scene, pinned, valid):
            return fault(scores)

    cz.predict(scene_run, out=tmp_path / "map.npy")
    earlier = (tmp_path / "map.npy").read_bytes()
    with pytest.raises(cz.InputError, match="Faulty did not return finite scores"):
        cz.predict(scene_run, out=tmp_path / "map.npy", refiner=Faulty, force=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


def test_other_bands_are_matched_by_wavelength_or_refused(cli, scene_run, tmp_path):
    scene, out = make_scene(bands=39, labels=None), tmp_path / "map.npy"
    finer = write_scene(tmp_path / "finer.h5", scene)
    result = cli("predict", scene_run, "--data", finer, "--out", out)
    assert "matched by wavelength" in result.stderr
    expected = patch_by_patch(cz.load(scene_run), scene.cube[..., ::2]).argmax(axis=-1)
    np.testing.assert_array_equal(np.load(out), IDS[expected])

    unknown = write_scene(tmp_path / "unknown.h5", replace(scene, wavelengths=None))
    result = cli("predict", scene_run, "--data", unknown, "--out", out, "--force")
    assert result.exit_code == 2
    assert "39 bands and the run was trained on 20" in result.stderr


@pytest.fixture(scope="module")
def own_files(tmp_path_factory):
    """A folder with a run that dropped a band, and the cube, labels and masks that it read."""
    folder, scene = tmp_path_factory.mktemp("own"), make_scene()
    train = (scene.labels > 0) & (np.arange(31) % 2 == 0)
    masks = {"train": train, "test": (scene.labels > 0) & ~train}
    for name, values in {"cube": scene.cube, "labels": scene.labels, **masks}.items():
        np.save(folder / name, values)
    split = f"mask:{folder / 'train.npy'},{folder / 'test.npy'}"
    how = {"labels": folder / "labels.npy", "split": split, "drop_bands": "1"}
    train_quickly(folder / "cube.npy", folder / "run", {"train.epochs": 1}, **how)
    return folder


@pytest.mark.parametrize("name", ["cube", "labels", "train", "test"])
def test_no_map_replaces_what_the_run_was_trained_on(own_files, survey, name):
    before = (own_files / f"{name}.npy").read_bytes()
    with pytest.raises(cz.InputError, match="would destroy the input"):
        cz.predict(own_files / "run", survey[0], out=own_files / f"{name}.npy", force=True)
    assert (own_files / f"{name}.npy").read_bytes() == before


def test_a_band_that_the_run_dropped_may_hold_anything(own_files, tmp_path):
    cube = np.load(own_files / "cube.npy").astype(np.float32)
    cube[::2, :, 0] = np.nan
    np.save(tmp_path / "other.npy", cube)
    expected = cz.predict(own_files / "run", out=tmp_path / "map.npy")
    assert (
        cz.predict(own_files / "run", tmp_path / "other.npy", out=tmp_path / "map.npy", force=True)
        == expected
    )
