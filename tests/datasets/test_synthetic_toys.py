import numpy as np
import pytest
import torch

import capsule_zoo as cz
from capsule_zoo_datasets.synthetic_toys import SyntheticToys, draw_toys, render


def find_centre(image):
    return np.argwhere(image.numpy()[0] > 0).mean(axis=0)


def test_a_ball_is_drawn_where_the_camera_sees_it():
    ahead_and_up = torch.tensor([[0.5, 0, 0.3, 0.2, 0.2, 0.2]])
    # Elevations of 30 and 70 degrees from the front, then 30 degrees from the left.
    images = render(ahead_and_up, torch.tensor([[0, 0, 0, 0], [0, 8, 0, 0], [0, 0, 9, 0]]))
    low, high = np.radians([30, 70])
    ups = [0.3 * np.cos(a) - 0.5 * np.sin(a) for a in (low, high)] + [0.3 * np.cos(low)]
    expected = 15.5 + 15.5 * np.column_stack([-np.array(ups), [0, 0, -0.5]])
    np.testing.assert_allclose([find_centre(image) for image in images], expected, atol=0.4)


def test_the_nearer_part_hides_the_other_and_lights_differ():
    near, far = [0.43, 0, 0.25, 0.3, 0.3, 0.3], [-0.43, 0, -0.25, 0.2, 0.2, 0.2]
    views = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 3]])
    both = render(torch.tensor([far, near]), views)
    assert torch.equal(both, render(torch.tensor([near]), views))
    assert torch.equal(both[0] > 0, both[1] > 0)
    assert not torch.equal(both[0], both[1])


@pytest.mark.parametrize(
    ("novel", "column", "codes"),
    [("elevation", 1, [0, 1, 2]), ("azimuth", 2, [0, 2, 4, 30, 32, 34])],
)
def test_training_sees_no_novel_view_and_no_held_out_toy(novel, column, codes):
    data = SyntheticToys(novel=novel, hold_out=True, instances=2).load()
    images, _, factors = draw_toys(2, (0, 0))
    familiar = np.isin(factors[:, column], codes)
    assert familiar.mean() == pytest.approx(1 / 3)
    assert np.array_equal(data.train.images, images[familiar & (factors[:, 0] == 1)])
    assert np.array_equal(data.tests["held-out"].images, images[familiar & (factors[:, 0] == 0)])
    assert (len(data.tests["familiar"]), len(data.tests["novel"])) == (180, 360)


def test_holding_out_needs_a_novel_factor():
    with pytest.raises(cz.InputError, match="needs dataset.novel"):
        SyntheticToys(hold_out=True, instances=2).load()
