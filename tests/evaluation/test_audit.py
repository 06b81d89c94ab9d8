import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from capsule_zoo.evaluation import baselines
from capsule_zoo.evaluation.audit import audit
from capsule_zoo.scenes import open_scene
from capsule_zoo.scenes.features.outliers import Fences
from support.scenes import make_scene, make_split


def audited(scene, spec, *, predicted=None, window=3, inductive=False, **options):
    if spec.startswith("blocks"):
        options["buffer"] = window
    split, scene = make_split(spec, scene, seed=0, window=window, **options)
    predicted = scene.labels if predicted is None else predicted
    facts = {"window": window, "inductive": inductive, "split_spec": spec, "seed": 0}
    return audit(scene, split, predicted, **facts), split


def accuracies(found):
    return [100 * score["overall_accuracy"] for score in found["baselines"].values()]


def test_position_only_copies_a_euclidean_nearest_pixel():
    known = np.random.default_rng(0).random((17, 23)) < 0.05
    copied = baselines.nearest_labels(np.cumsum(known).reshape(known.shape) - 1, known, ~known)
    distances = cdist(np.argwhere(~known), np.argwhere(known))
    np.testing.assert_allclose(distances[np.arange(len(copied)), copied], distances.min(axis=1))


@pytest.mark.parametrize("classes", [2, 3, 6])
def test_the_svm_predicts_as_scikit_learn_does(classes):
    rng = np.random.default_rng(classes)
    labels = rng.integers(classes, size=500)
    spectra = (rng.normal(size=(500, 7)) + rng.normal(size=(classes, 7))[labels]).astype(np.float32)
    plain = make_pipeline(StandardScaler(), SVC(C=100)).fit(spectra[:150], 3 * labels[:150])
    with_constant_band = np.column_stack([spectra, np.full(500, 9, np.float32)])
    found = baselines.classify(
        baselines.fit_svm, with_constant_band[:150], 3 * labels[:150], with_constant_band[150:]
    )
    np.testing.assert_array_equal(found, plain.predict(spectra[150:]))


def test_smoothing_is_a_gaussian_over_the_pixels_that_have_data(monkeypatch):
    monkeypatch.setattr(baselines, "_STRIP_BYTES", 4000)
    scene = make_scene(rows=30, cols=33, bands=6, nodata=0, good_bands=np.arange(6) != 0)
    scene.cube[12:15, 10:20] = 0
    present = scene.cube[..., 1:2] > 0
    wanted = np.zeros((30, 33), bool)
    wanted[8:-8, 8:-8] = present[8:-8, 8:-8, 0]
    values = scene.cube[..., 1:].astype(float)
    total, weight = (ndimage.gaussian_filter(x, (2, 2, 0)) for x in (values, present * 1.0))
    plain, smoothed = baselines.read_spectra(scene, wanted, Fences(-np.inf, np.inf))
    np.testing.assert_array_equal(plain, values[wanted])
    np.testing.assert_allclose(smoothed, (total / weight)[wanted], rtol=1e-5)


def test_leakage_counts_distances_from_training_and_validation_pixels():
    scene = make_scene()
    predicted = np.where(np.arange(31) % 3, scene.labels, 1)
    found, split = audited(scene, "random:3%", predicted=predicted, window=5, validation="30%")
    known = np.argwhere(split.train | split.validation)
    distance = cdist(np.argwhere(split.test), known, "chebyshev").min(axis=1)
    leakage, right = found["leakage"], (predicted == scene.labels)[split.test]
    assert leakage["test_pixels_near_training"] == (distance <= 2).mean()
    assert leakage["test_patches_overlapping_training"] == (distance <= 4).mean()
    assert sum(row["samples"] for row in leakage["accuracy_by_distance"]) == split.test.sum()
    for row in leakage["accuracy_by_distance"]:
        assert row["network"] == right[(distance >= row["from"]) & (distance <= row["to"])].mean()
    json.dumps(found, allow_nan=False)


@pytest.mark.parametrize(
    ("spec", "wrong", "meaning", "advice"),
    [
        ("random:30%", 0, "filling in between labelled pixels", "blocks:50%"),
        ("blocks:50%", 0, "fair estimate for new ground", "fields:50%"),
        ("blocks:50%", 0.15, "a simpler model does better", "fields:50%"),
        ("blocks:50%", 1, "has not shown that it knows more", "fields:50%"),
        ("fields:50%", 0, "nearness may still flatter", "blocks:50%"),
    ],
)
def test_the_verdict_is_two_sentences_that_follow_the_figures(spec, wrong, meaning, advice):
    scene = make_scene()
    predicted = np.where(np.random.default_rng(0).random((24, 31)) < wrong, 0, scene.labels)
    verdict = audited(scene, spec, predicted=predicted)[0]["leakage"]["verdict"]
    assert meaning in verdict
    assert verdict.endswith(f"--split {advice}.")
    assert verdict.count(". ") == 1


def test_scattered_points_are_not_sent_to_a_split_that_refuses_them():
    scene = make_scene()
    points = np.zeros_like(scene.labels)
    points[::2, ::2] = scene.labels[::2, ::2]
    verdict = audited(replace(scene, labels=points), "blocks:50%")[0]["leakage"]["verdict"]
    assert verdict.endswith("a second labelled scene.")


@pytest.mark.parametrize("inductive", [False, True])
def test_it_says_what_the_preprocessing_saw(inductive):
    leakage = audited(make_scene(), "random:10%", inductive=inductive)[0]["leakage"]
    assert leakage["preprocessing_saw_unlabelled_pixels"] is not inductive


def test_a_large_scene_is_sampled_for_the_svms_only(monkeypatch, caplog):
    monkeypatch.setattr(baselines, "MAX_TRAIN", 40)
    monkeypatch.setattr(baselines, "MAX_TEST", 50)
    found, split = audited(make_scene(), "random:50%")
    svm = found["baselines"]["svm"]
    assert (svm["training_samples"], svm["samples"], svm["overall_accuracy"]) == (40, 50, 1)
    assert found["baselines"]["position_only"]["samples"] == split.test.sum()
    assert "use a sample" in caplog.text


def test_no_test_pixels_give_no_audit_and_a_constant_cube_gives_the_largest_class():
    scene = make_scene()
    assert audited(scene, "all")[0] == {}
    found, _ = audited(replace(scene, cube=np.full((24, 31, 20), 0.1, np.float32)), "random:10%")
    for name in ("svm", "smoothed_svm", "lda", "random_forest"):
        assert found["baselines"][name]["average_accuracy"] == 0.25


def test_a_baseline_that_fails_costs_no_other(monkeypatch, caplog):
    monkeypatch.setattr(baselines, "TREES", -1)
    found, _ = audited(make_scene(), "random:10%")
    assert list(found["baselines"]) == ["position_only", "svm", "smoothed_svm", "lda"]
    assert "random_forest is left out" in caplog.text


def test_baselines_on_indian_pines(full_runs):
    found, _ = audited(open_scene("indian-pines"), "random:10%", window=25)
    assert accuracies(found) == pytest.approx([97.7, 80.6, 96.3, 74.3, 75], abs=1)
    assert found["leakage"]["verdict"].endswith("--split blocks:50%.")


@pytest.mark.parametrize(
    ("name", "expected"), [("fixed695", [91.8, 73.5, 91.6]), ("disjoint", [75.2, 84.0, 90.0])]
)
def test_baselines_on_the_public_masks(public_data, name, expected):
    folder, scene = public_data / "indian_pines_splits", open_scene("indian-pines")
    if name == "fixed695":
        scene = replace(scene, labels=np.load(folder / "fixed695_labels.npy"))
    found, _ = audited(scene, f"mask:{folder / name}.npz")
    assert accuracies(found)[:3] == pytest.approx(expected, abs=0.2)
