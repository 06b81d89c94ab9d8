"""A run meets other data: unfamiliar spectra are refused, and training samples are not scored."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from rasterio.crs import CRS

import capsule_zoo as cz
from capsule_zoo.images import ImageSet
from capsule_zoo.runs.classifier import Job
from capsule_zoo.runs.mapping import as_trained
from capsule_zoo.runs.tasks.reopened_scene import ReopenedScene
from capsule_zoo.scenes import Scene, open_scene
from capsule_zoo.scenes.transfer.recognition import find_by_grain, read_grain
from capsule_zoo.sources.fingerprints import (
    cube_fingerprint,
    images_fingerprint,
    is_fingerprint_of,
    is_same_data,
)
from capsule_zoo.training.world import World
from support.runs import train_quickly
from support.scenes import make_scene, write_scene

OWN = make_scene()
BRIEF = {"train.epochs": 1}
PINES = open_scene("indian-pines")
EVEN = replace(PINES, cube=PINES.read()[:60, :, ::2], labels=PINES.labels[:60])
EVEN = replace(EVEN, wavelengths=PINES.wavelengths[::2])


@pytest.fixture(scope="module")
def pines_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pines")
    data = write_scene(folder / "even.h5", EVEN)
    return cz.load(train_quickly(data, folder / "run", {"train.epochs": 1}, split="all"))


@pytest.fixture(params=["stored", "format 1"])
def model(request, pines_model, monkeypatch):
    if request.param == "format 1":
        monkeypatch.setattr(pines_model.origin, "landmarks", np.zeros(0))
    return pines_model


def screen(model, cube, **facts):
    scene = replace(EVEN, cube=np.asarray(cube, np.float32), labels=None, **facts)
    return as_trained(model, scene, familiar_only=True).read()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda cube: cube * 5.0, "about 5 times"),
        (lambda cube: cube * 2.0, "about 2 times"),
        (lambda cube: cube / 1e4, "about 0.0001 times"),
        (lambda cube: cube + 1000.0, "offset"),
        (lambda cube: cube + 3000.0, "offset"),
        (lambda cube: cube[..., ::-1], "reverse order"),
        (lambda cube: np.roll(cube, 30, axis=2), "another order"),
    ],
)
def test_an_unfamiliar_cube_is_refused_with_its_cause(model, change, cause):
    with pytest.raises(cz.InputError, match=f"{cause}.*--allow-unfamiliar"):
        screen(model, change(EVEN.cube))


def test_bands_that_resample_badly_are_refused(model):
    with pytest.raises(cz.InputError, match="cannot be resampled well"):
        screen(model, PINES.read()[:60, :, 1::2], wavelengths=PINES.wavelengths[1::2])


def test_other_ground_one_class_and_cloud_pass_unchanged(model):
    cloudy = EVEN.cube.copy()
    cloudy[:25] = 9000
    for cube in (PINES.read()[60:, :, ::2], EVEN.cube[EVEN.labels == 16][None], cloudy):
        np.testing.assert_array_equal(screen(model, cube), cube)


@pytest.mark.parametrize("gain", [0.85, 1.03, np.linspace(1, 1.2, 100)])
def test_a_mild_change_of_light_is_undone(model, gain):
    np.testing.assert_allclose(screen(model, EVEN.cube * gain), EVEN.cube, rtol=0.005)


def test_crops_of_any_size_and_place_pass_unchanged(model):
    whole, rng = PINES.read()[..., ::2], np.random.default_rng(0)
    for side in (3, 10, 10, 10, 40, 40):
        top, left = rng.integers(145 - side, size=2)
        crop = whole[top : top + side, left : left + side]
        np.testing.assert_array_equal(screen(model, crop), crop)


def test_brighter_light_on_a_flat_spectrum_is_not_taken_for_an_offset(tmp_path):
    rng = np.random.default_rng(0)
    cube = 80 + rng.normal(0, 12, (24, 31, 1)) + rng.normal(0, 4, (24, 31, 5)) + np.arange(5)
    own = replace(OWN, cube=cube.astype(np.float32), wavelengths=None)
    run = train_quickly(write_scene(tmp_path / "own.h5", own), tmp_path / "run", BRIEF)
    # The ground varies a little less than in training, which favours an offset over a gain.
    brighter = replace(own, cube=1.1 * (0.95 * own.cube + 0.05 * own.cube.mean(axis=(0, 1))))
    assert as_trained(cz.load(run), brighter, familiar_only=True).shape == own.shape


def test_allow_unfamiliar_goes_on(scene_run, tmp_path):
    data = write_scene(tmp_path / "bright.h5", replace(OWN, cube=OWN.cube * 5.0))
    for call in (cz.evaluate, lambda *a, **k: cz.predict(*a, out=tmp_path / "map.npy", **k)):
        with pytest.raises(cz.InputError, match="5 times"):
            call(scene_run, data)
        assert call(scene_run, data, allow_unfamiliar=True)


def training_mask(run):
    return np.load(Path(run) / "split.npz")["train"]


@pytest.mark.parametrize(
    ("move", "edit"),
    [
        (lambda a: a[3:, 2:-4], lambda cube: cube),
        (lambda a: a[1:6, 1:6], lambda cube: cube),
        (lambda a: a[::-1], lambda cube: cube * 1.1),
        (lambda a: np.rot90(a[2:]), lambda cube: cube // 8 * 8),
        (lambda a: np.hstack([a, a]), lambda cube: cube),
        (lambda a: a, lambda cube: cube + np.random.default_rng(5).normal(0, 15, cube.shape)),
    ],
    ids=["crop", "tiny crop", "flipped and brighter", "turned and rounded", "mosaic", "noisy"],
)
def test_training_pixels_of_a_copy_are_not_scored(scene_run, tmp_path, move, edit):
    copy = replace(OWN, cube=edit(move(OWN.cube)), labels=move(OWN.labels))
    metrics = cz.evaluate(scene_run, write_scene(tmp_path / "copy.h5", copy))
    trained = move(training_mask(scene_run)).sum()
    assert metrics["left_out"]["trained_on"] == trained > 0
    assert metrics["test"]["samples"] == (copy.labels > 0).sum() - trained


def test_a_seam_in_a_mosaic_costs_a_few_test_pixels_and_leaks_none(scene_run, tmp_path):
    """A piece's extent is unknown, so the columns that were cut from it are taken to be there."""
    cube, labels, trained = (
        np.hstack([a, a[:, 5:]]) for a in (OWN.cube, OWN.labels, training_mask(scene_run))
    )
    data = write_scene(tmp_path / "mosaic.h5", replace(OWN, cube=cube, labels=labels))
    job = Job(cz.load(scene_run), World("cpu"))
    _, findings = ReopenedScene.test(scene_run, job, {"data": data})
    tested = findings.exhibits["split"].test
    assert not (tested & trained).any()
    assert set(np.nonzero((labels > 0) & ~trained & ~tested)[1]) <= set(range(26, 31))


def test_a_training_pixel_that_has_lost_its_data_counts_as_a_gap(scene_run, tmp_path):
    cube = OWN.cube.astype(np.float32)
    cube[:3] = np.nan
    metrics = cz.evaluate(scene_run, write_scene(tmp_path / "gaps.h5", replace(OWN, cube=cube)))
    trained, gaps = training_mask(scene_run)[3:].sum(), (OWN.labels[:3] > 0).sum()
    assert metrics["left_out"] == {"trained_on": trained, "no_data": gaps}


def test_the_runs_cube_is_scored_by_the_labels_that_it_comes_with(scene_run, tmp_path):
    labels = np.where(OWN.labels == 9, 0, OWN.labels)
    metrics = cz.evaluate(scene_run, write_scene(tmp_path / "new.h5", replace(OWN, labels=labels)))
    assert metrics["test"]["samples"] == ((labels > 0) & ~training_mask(scene_run)).sum()
    bare = write_scene(tmp_path / "bare.h5", replace(OWN, labels=None, class_names={}))
    assert cz.evaluate(scene_run, bare)["test"] == cz.evaluate(scene_run)["test"]


def test_another_scene_is_scored_whole_but_for_its_gaps(scene_run, tmp_path):
    cube = make_scene(seed=1).read().astype(np.float32)
    cube[:3] = np.nan
    metrics = cz.evaluate(scene_run, write_scene(tmp_path / "other.h5", replace(OWN, cube=cube)))
    assert metrics["left_out"] == {"trained_on": 0, "no_data": (OWN.labels[:3] > 0).sum()}
    assert metrics["test"]["samples"] == (OWN.labels[3:] > 0).sum()


@pytest.mark.parametrize("bands", [1, 3])
def test_equal_8_bit_spectra_are_not_taken_for_training_pixels(bands):
    rng, used = np.random.default_rng(0), np.ones(bands, bool)
    own, other = rng.integers(1, 5, (2, 40, 40, bands), np.uint8)
    mask, asked = rng.random((40, 40)) < 0.1, np.ones((40, 40), bool)
    known = np.argwhere(mask), read_grain(Scene(own), used, np.argwhere(mask))
    assert not find_by_grain(Scene(other), used, asked, *known).any()
    assert (find_by_grain(Scene(own[7:]), used, asked[7:], *known) == mask[7:]).all()


def test_a_resampled_copy_is_known_by_its_ground(tmp_path):
    own = replace(OWN, crs=CRS.from_epsg(32616).to_wkt(), transform=(5e5, 30, 0, 4e6, 0, -30))
    run = train_quickly(write_scene(tmp_path / "own.h5", own), tmp_path / "run")
    cube, labels = (a.repeat(2, 0).repeat(2, 1) for a in (own.cube, own.labels))
    fine = replace(own, cube=cube, labels=labels, transform=(5e5, 15, 0, 4e6, 0, -15))
    metrics = cz.evaluate(run, write_scene(tmp_path / "fine.h5", fine))
    assert metrics["left_out"]["trained_on"] == 4 * training_mask(run).sum()
    # On the run's own grid, other values are another date, and are scored whole.
    later = write_scene(tmp_path / "later.h5", replace(own, cube=make_scene(seed=1).cube))
    assert cz.evaluate(run, later)["left_out"]["trained_on"] == 0


def test_a_format_1_run_needs_its_cube_to_know_its_pixels(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/v1", tmp_path / "v1"))
    own = open_scene("scene.h5")
    write_scene("crop.h5", replace(own, cube=own.read()[1:], labels=own.labels[1:]))
    tested = np.load("finished/split.npz")["test"][1:].sum()
    assert cz.evaluate("finished", "crop.h5")["test"]["samples"] == tested
    Path("scene.h5").unlink()
    with pytest.raises(cz.InputError, match="cannot be told.*--assume-unseen"):
        cz.evaluate("finished", "crop.h5")
    assert cz.evaluate("finished", "crop.h5", assume_unseen=True)["test"]["samples"] > tested


def test_copied_training_images_are_not_scored(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (50, 5, 5), np.uint8)
    labels = np.arange(50) % 2
    np.savez(tmp_path / "own.npz", images=images[:40], labels=labels[:40])
    np.savez(tmp_path / "more.npz", images=images[::-1] / 255, labels=labels[::-1])
    small = {"frontend.channels": [4], "frontend.kernel_size": [1], "model.primary_kernel": 1}
    run = cz.train(tmp_path / "own.npz", options=small, epochs=1, out=tmp_path / "run")
    metrics = cz.evaluate(run, tmp_path / "more.npz")
    assert (metrics["left_out"]["trained_on"], metrics["test"]["samples"]) == (32, 18)


def test_a_run_without_names_is_scored_by_id_and_never_by_made_up_ids(tmp_path):
    data = write_scene(tmp_path / "own.h5", replace(OWN, class_names={}))
    run = train_quickly(data, tmp_path / "run")
    names = {1: "Soy", 2: "Hay", 5: "Wheat", 9: "Corn"}
    points = [(*pixel, key, names[key]) for pixel, key in np.ndenumerate(OWN.labels) if key]
    for name, header in (("both", "id"), ("names", "note")):
        rows = [f"{r},{c},{key if name == 'both' else 'x'},{text}" for r, c, key, text in points]
        (tmp_path / f"{name}.csv").write_text("\n".join([f"row,col,{header},class", *rows]))
    assert cz.evaluate(run, labels=tmp_path / "both.csv")["test"]["overall_accuracy"] > 0.9
    with pytest.raises(cz.InputError, match="only class names"):
        cz.evaluate(run, labels=tmp_path / "names.csv")


def test_any_change_in_large_data_changes_its_fingerprint():
    cube = np.ones((210, 200, 200), np.uint8)
    before = cube_fingerprint(Scene(cube))
    cube[1, 0, 0] = 2
    format_1 = before.partition("+")[0]
    assert not is_fingerprint_of(before, Scene(cube))
    assert is_fingerprint_of(format_1, Scene(cube))
    assert is_same_data(format_1 + "split", before + "split")
    images = ImageSet(np.zeros((600, 1, 2, 2), np.uint8), np.zeros(600))
    before = images_fingerprint(images)
    images.images[1] = 1
    assert not is_same_data(before, images_fingerprint(images))
