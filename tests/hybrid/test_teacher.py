from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from sklearn.covariance import LedoitWolf

import capsule_zoo as cz
from capsule_zoo.scenes.features import teacher
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.learners import Discriminant, KernelRidge, fit_discriminant
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.stratified import draw
from capsule_zoo_plugins.model.hybrid_capsnet import HybridCapsNet
from support.runs import train_quickly, weights
from support.scenes import fit_preprocessor, make_scene, write_scene

RNG = np.random.default_rng(0)
LABELS = torch.arange(60) % 3
POINTS = torch.tensor(RNG.normal(size=(60, 6)) @ RNG.normal(size=(6, 6))).float() + LABELS[:, None]
FOLDS = torch.arange(60)[None] // 20
FIELDS = np.kron(np.arange(9).reshape(3, 3) % 4 % 3 + 1, np.ones((16, 16), int))
SPECKS = RNG.integers(1, 4, FIELDS.shape)


def draw_scene(labels, contrast, bands=8):
    noise = np.random.default_rng(1).normal(size=(*labels.shape, bands))
    return Scene((noise + contrast * np.eye(bands)[labels]).astype(np.float32), labels)


def teach(scene, per_class):
    classes = np.unique(scene.labels)
    train = draw(scene.labels.ravel(), np.full(len(classes), per_class), np.random.default_rng(2))
    train = train.reshape(scene.labels.shape)
    settings = PreprocessSettings(**HybridCapsNet.preprocessing)
    preprocessor = fit_preprocessor(scene, train, settings)
    others, augment = (
        teacher.choose_unlabelled(scene, train, 0),
        AugmentSettings(unlabelled=0.75, min_epoch=400),
    )
    patches = ScenePatches(scene, preprocessor, train, classes, augment, others)
    lesson = teacher.teach_patches(patches, preprocessor, 0)
    right = classes[patches.labels] == scene.labels[tuple(patches.places.T)]
    return lesson, right.mean(), patches


def test_the_discriminant_shrinks_as_ledoit_and_wolf_do():
    means = torch.stack([POINTS[k::3].mean(dim=0) for k in range(3)]).double()
    covariance = LedoitWolf(assume_centered=True).fit(POINTS - means[LABELS]).covariance_
    expected = np.linalg.solve(covariance, means.T.numpy())
    found, biases = fit_discriminant(POINTS, LABELS, 3)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(
        biases, -np.diag(means.numpy() @ expected) / 2 - np.log(3), atol=1e-5
    )


@pytest.mark.parametrize(("power", "reach"), [(1, 0), (2, 0), (1, 3)])
def test_kernel_ridge_scores_a_fold_as_a_fit_without_it_does(power, reach):
    fitted = KernelRidge(POINTS, LABELS, FOLDS, power=power, ridge=0.02, reach=reach)
    points = POINTS.double()
    spectra = points[:, :-2] if reach else points
    kernel = torch.exp(-((torch.cdist(spectra, spectra) / fitted.width) ** power))
    if reach:
        kernel *= 0.75 + 0.25 * torch.exp(-torch.cdist(points[:, -2:], points[:, -2:]) / reach)
    targets = torch.eye(3).double()[LABELS] - 1 / 3
    rest = torch.linalg.solve(kernel[20:, 20:] + 0.02 * torch.eye(40), targets[20:])
    expected = (kernel[:20, 20:] @ rest + 1 / 3).float()
    torch.testing.assert_close(fitted.held_out[0, :20], expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("learner", [Discriminant, partial(KernelRidge, power=1)])
def test_held_out_scores_do_not_know_their_own_labels(learner):
    others = torch.cat([LABELS[:20].flip(0), LABELS[20:]])
    first, second = (learner(POINTS, each, FOLDS).held_out[0, :20] for each in (LABELS, others))
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


def test_noisy_fields_are_taught_from_smoothed_spectra():
    lesson, accuracy, _ = teach(draw_scene(FIELDS, 1.2), 10)
    assert lesson.scale_reaches == [0, 3, 10]
    assert lesson.scale_weights[0] < 0.15
    assert accuracy > 0.85


def test_classes_that_change_by_the_pixel_are_taught_from_single_pixels():
    lesson, accuracy, _ = teach(draw_scene(SPECKS, 3), 40)
    assert lesson.scale_weights[0] > 0.6
    assert accuracy > 0.92


def test_taught_pixels_get_their_share_of_an_epoch_and_count_as_no_sample():
    lesson, _, patches = teach(draw_scene(FIELDS, 4), 1)
    assert (len(patches), lesson.taught_pixels) == (3, 48 * 48 - 3)
    assert (patches.order() >= 3).sum() == pytest.approx(300, abs=3)


def test_unlabelled_pixels_have_data_and_are_bounded(monkeypatch):
    monkeypatch.setattr(teacher, "MOST_TAUGHT", 300)
    scene = make_scene(nodata=0)
    scene.cube[:5] = 0
    chosen = teacher.choose_unlabelled(scene, scene.labels == 1, 0)
    assert chosen.sum() == 300
    assert not chosen[:5].any()
    assert not chosen[scene.labels == 1].any()


def test_a_line_one_pixel_wide_survives_in_the_map(tmp_path):
    labels = FIELDS.copy()
    labels[21], labels[:, 7] = 4, 4
    cube = draw_scene(FIELDS, 1.5, bands=80).cube
    cube[labels == 4, 40:48] += 3
    file = write_scene(tmp_path / "line.h5", Scene(cube, labels))
    run = cz.train(file, split="per-class:5", epochs=3, out=tmp_path / "run")
    cz.predict(run, out=tmp_path / "map.npy")
    line = np.load(tmp_path / "map.npy") == 4
    assert line[labels == 4].mean() > 0.9
    assert line[labels != 4].mean() < 0.02


def test_the_choice_is_told_and_saved_and_test_labels_have_no_say(tmp_path, caplog):
    scene = make_scene(noise=600)
    train = (scene.labels > 0) & (RNG.random(scene.labels.shape) < 0.1)
    np.savez(tmp_path / "split.npz", train=train, test=(scene.labels > 0) & ~train)
    shuffled = np.where(train | (scene.labels == 0), scene.labels, 1)
    for name, labels in (("true", scene.labels), ("false", shuffled)):
        file = write_scene(tmp_path / f"{name}.h5", replace(scene, labels=labels))
        train_quickly(file, tmp_path / name, split=f"mask:{tmp_path / 'split.npz'}")
    torch.testing.assert_close(weights(tmp_path / "true"), weights(tmp_path / "false"))
    config = yaml.safe_load((tmp_path / "true" / "config.yaml").read_text())
    assert sum(config["chosen"]["scale_weights"]) == pytest.approx(1, abs=0.02)
    assert f"{config['chosen']['scale_weights'][0]:.0%} on single pixels" in caplog.text
    assert config["frontend"]["scales"] == 3


def test_explicit_settings_win(scene_file, tmp_path):
    options = {"preprocess.smoothing": [1], "augment.unlabelled": 0, "train.epochs": 1}
    config = cz.load(train_quickly(scene_file, tmp_path / "run", options)).config
    assert "chosen" not in config
    assert config["frontend"]["scales"] == 2
