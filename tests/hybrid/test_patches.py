from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.features import patches as patches_module
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings
from support.scenes import fit_preprocessor, make_scene

CLASS_IDS = (9, 1, 5, 2)
SETTINGS = PreprocessSettings(window=5, components=4, smoothing=(1, 1), detail=2)
SCENE = make_scene(rows=37, cols=41, bands=6)
LABELLED = SCENE.labels > 0
PREPROCESSOR = fit_preprocessor(SCENE, LABELLED, SETTINGS)


def samples_of(mask=LABELLED, scene=SCENE, class_ids=CLASS_IDS, **augment):
    settings = AugmentSettings(**augment)
    return ScenePatches(scene, PREPROCESSOR, mask, class_ids, settings)


def plain_and_varied(indices, **augment):
    samples = samples_of(**augment)
    plain, varied = (samples.batch(indices, augment=flag) for flag in (False, True))
    assert torch.equal(plain.labels, varied.labels)
    return plain.inputs, varied.inputs


@given(st.sampled_from([0.001, 0.02, 0.1, 1]), st.sampled_from([7, 20, 64]), st.integers(0))
def test_patches_are_those_of_the_mirrored_cube(share, tile, seed):
    mask = LABELLED & (np.random.default_rng(seed).random(LABELLED.shape) < share)
    mask[0, 0] = mask[-1, -1] = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches_module, "tile_side", lambda _: tile)
        samples = samples_of(mask)
    batch = samples.batch(torch.arange(len(samples)), augment=False)

    padded = np.pad(SCENE.read().astype(np.float32), ((4, 4), (4, 4), (0, 0)), "reflect")
    stored = np.stack([padded[row : row + 9, col : col + 9] for row, col in np.argwhere(mask)])
    expected = PREPROCESSOR(torch.from_numpy(stored).permute(0, 3, 1, 2))
    torch.testing.assert_close(batch.inputs, expected, atol=1e-4, rtol=1e-4)
    assert [CLASS_IDS[index] for index in batch.labels] == SCENE.labels[mask].tolist()


def test_flips_give_all_eight_orientations_and_nothing_else():
    plain, varied = plain_and_varied(torch.full((100,), 500), flips=True)
    turned = [side.rot90(turns, (1, 2)) for side in (plain[0], plain[0].mT) for turns in range(4)]
    matches = torch.tensor([[torch.equal(patch, one) for one in turned] for patch in varied])
    assert (matches.sum(dim=1) == 1).all()
    assert matches.any(dim=0).all()


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_paste_takes_one_side_from_another_patch(share):
    plain, varied = plain_and_varied(torch.arange(0, 1200, 3), paste=share)
    replaced = (varied != plain).any(dim=1)
    assert torch.equal(varied, torch.where(replaced[:, None], plain.roll(1, 0), plain))
    # A half-plane that misses the centre never holds two opposite pixels.
    assert not (replaced & replaced.flip(1, 2)).any()
    assert replaced.flatten(1).any(dim=1).float().mean() == pytest.approx(share, abs=0.08)


def test_noise_shifts_a_whole_patch_and_spares_the_stored_features():
    samples, indices = samples_of(noise=0.2), torch.arange(500)
    plain = samples.batch(indices, augment=False).inputs
    shift = samples.batch(indices, augment=True).inputs - plain
    assert shift.std(dim=(2, 3)).max() < 1e-5
    assert shift.std() == pytest.approx(0.2, rel=0.05)
    assert torch.equal(samples.batch(indices, augment=False).inputs, plain)


@given(st.sampled_from([0, 0.5, 1]), st.sampled_from([0, 3000]), st.sampled_from([0, 100]))
def test_an_epoch_draws_each_pixel_as_its_class_size_asks(balance, least, most):
    mask = LABELLED & ((SCENE.labels != 5) | (np.arange(41) % 8 == 0))
    samples = samples_of(mask, balance=balance, min_epoch=least, max_epoch=most)
    order, labels = samples.order(), samples.labels.numpy()
    weights = np.bincount(labels)[labels] ** -float(balance)
    assert len(order) == (most or least or mask.sum())
    expected = len(order) * weights / weights.sum()
    assert np.abs(np.bincount(order, minlength=len(labels)) - expected).max() < 1
    assert not torch.equal(order, samples.order())


def test_labels_outside_the_mask_change_nothing():
    mask = LABELLED & (np.arange(41) % 2 == 0)
    other = replace(SCENE, labels=np.where(mask, SCENE.labels, 77))
    assert torch.equal(samples_of(mask, other).labels, samples_of(mask).labels)


def test_an_unknown_class_or_an_empty_mask_is_refused():
    with pytest.raises(InputError, match=r"labelled \[9\]"):
        samples_of(class_ids=(1, 2, 5))
    with pytest.raises(InputError, match="no labelled pixel"):
        samples_of(np.zeros_like(LABELLED))


@pytest.mark.parametrize(
    ("option", "value"), [("paste", 1.5), ("balance", -1), ("noise", np.nan), ("min_epoch", -1)]
)
def test_a_bad_setting_is_named(option, value):
    with pytest.raises(InputError, match=rf"augment\.{option}"):
        AugmentSettings(**{option: value})
