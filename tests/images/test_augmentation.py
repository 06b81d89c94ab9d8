from itertools import product

import numpy as np
import pytest
import torch

import capsule_zoo as cz
from capsule_zoo.images import Batch, ImageSet
from capsule_zoo.images.samples import ImageAugmentSettings, ImageSamples, augment_batch, warp

EVERYTHING = ImageAugmentSettings(
    shift=1, rotation=20, scale=0.1, flip=True, erase=2, brightness=0.1, contrast=0.1
)


def dots(count):
    images = torch.zeros(count, 1, 9, 13)
    images[:, 0, 3, 8] = 1
    return images


def changed(images, targets=None, **settings):
    batch = Batch(images, torch.zeros(len(images)), targets)
    return augment_batch(batch, ImageAugmentSettings(**settings))


def test_warp_moves_a_point_as_its_matrix_says():
    # The dot is at (x, y) = (2, -1). A quarter turn takes it to (1, 2), and the offset to (4, 1).
    moved = warp(dots(1), torch.tensor([[[0.0, -1], [1, 0]]]), torch.tensor([[3.0, -1]]))
    assert (moved[0, 0] > 0.01).nonzero().tolist() == [[5, 10]]


def test_shifts_are_whole_pixels_drawn_for_each_image():
    moved = changed(dots(400), shift=2).inputs
    assert (moved.sum(dim=(1, 2, 3)) == 1).all()
    places = set(map(tuple, moved.nonzero()[:, 2:].tolist()))
    assert places == set(product(range(1, 6), range(6, 11)))


def test_flips_mirror_left_to_right():
    places = changed(dots(50), flip=True).inputs.nonzero()[:, 2:]
    assert places.unique(dim=0).tolist() == [[3, 4], [3, 8]]


def test_erasing_blanks_one_whole_square():
    assert ((changed(torch.ones(50, 2, 9, 13), erase=4).inputs == 0).sum(dim=(2, 3)) == 16).all()


def test_the_decoders_targets_move_with_the_image():
    apart = torch.rand(6, 2, 3, 9, 13) / 2
    batch = changed(apart.sum(dim=1), apart, shift=2, rotation=30, scale=0.2, flip=True)
    torch.testing.assert_close(batch.inputs, batch.targets.sum(dim=1))
    assert not torch.allclose(batch.targets, apart)


def test_only_training_batches_are_augmented_and_the_set_is_never_changed():
    images = np.random.default_rng(0).random((5, 1, 9, 13), np.float32)
    samples = ImageSamples(ImageSet(images.copy(), np.arange(5)), EVERYTHING, "cpu")
    varied = samples.batch(torch.arange(5), augment=True).inputs
    assert varied.min() >= 0 and varied.max() <= 1 and not np.allclose(varied, images)
    np.testing.assert_array_equal(samples.batch(torch.arange(5), augment=False).inputs, images)


def test_a_batch_stays_on_its_device():
    samples = ImageSamples(ImageSet(np.zeros((5, 1, 9, 9), np.uint8), range(5)), EVERYTHING, "meta")
    batch = samples.batch(samples.order()[:3], augment=True)
    assert batch.inputs.is_meta and batch.labels.is_meta


@pytest.mark.parametrize("settings", [{"shift": -1}, {"shift": 9}, {"scale": 1}, {"erase": 12}])
def test_settings_that_would_blank_an_image_are_refused(settings):
    with pytest.raises(cz.InputError, match=f"augment.{next(iter(settings))}"):
        ImageSamples(ImageSet(dots(2).numpy(), [0, 1]), ImageAugmentSettings(**settings), "cpu")
