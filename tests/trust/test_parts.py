"""The arithmetic of confidence, novelty and proposals."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from capsule_zoo.evaluation.reliability import add_reliabilities, measure_reliability
from capsule_zoo.scenes.features.committee import (
    REGIONS,
    HeldOut,
    Member,
    Pixels,
    _find_regions,
    vote,
)
from capsule_zoo.scenes.features.learners import Discriminant
from capsule_zoo.scenes.features.preprocessing import Preprocessor, PreprocessSettings
from capsule_zoo.scenes.inference import Tile
from capsule_zoo.scenes.trust import novelty, proposals
from capsule_zoo.scenes.trust.calibration import fit_temperature
from capsule_zoo.scenes.trust.gauge import favour, view_scales


def test_the_calibration_error_of_a_worked_example_and_of_its_parts():
    confidence, right = [0.9, 0.9, 0.9, 0.9, 0.5, 1.0], [1, 1, 0, 0, 1, 1]
    whole = measure_reliability(confidence, right)
    assert whole["calibration_error"] == pytest.approx((4 * 0.4 + 0.5) / 6)
    assert [(row["bin"], row["samples"]) for row in whole["bins"]] == [(7, 1), (13, 4), (14, 1)]
    halves = [measure_reliability(confidence[k::2], right[k::2]) for k in (0, 1)]
    added = add_reliabilities(halves)
    assert added["bins"] == [pytest.approx(row) for row in whole["bins"]]


@given(st.integers(2, 40), st.sampled_from([0.1, 3.0, 200.0]), st.integers(0, 99))
def test_the_mapped_class_leads_and_keeps_its_probability(classes, sharpness, seed):
    torch.manual_seed(seed)
    before = (sharpness * torch.randn(200, classes)).softmax(dim=1)
    mapped = torch.cat([before[:100].argmax(dim=1), torch.randint(classes, (100,))])
    after = favour(before, mapped)
    assert torch.equal(after.argmax(dim=1), mapped)
    assert after.min() >= 0
    torch.testing.assert_close(after.sum(dim=1), torch.ones(200))
    own = before.gather(1, mapped[:, None])[:, 0]
    torch.testing.assert_close(after.amax(dim=1), own.clamp(min=1 / classes), atol=2e-3, rtol=0)
    torch.testing.assert_close(after[:100], before[:100], atol=2e-3, rtol=0)


def test_distances_are_those_to_the_nearest_reference():
    points, references = torch.randn(2100, 5) + 9, torch.randn(40, 5) + 9
    expected = torch.cdist(points.double(), references.double()).amin(dim=1).float()
    torch.testing.assert_close(
        novelty.measure_distance(points, references), expected, atol=1e-4, rtol=0
    )


def test_one_scale_is_widened_by_means_over_the_window():
    preprocessor = Preprocessor(2, PreprocessSettings(window=7))
    features = torch.randn(1, 2, 9, 8)
    views, patch = view_scales(features, preprocessor), features[0, :, 2:, 1:]
    assert views.shape == (1, 3, 2, 3, 2)
    expected = [patch[:, 1:6, 1:6].mean(dim=(1, 2)), patch.mean(dim=(1, 2)), patch[:, 3, 3]]
    torch.testing.assert_close(views[0, 2, 1], torch.stack(expected))


def test_a_field_is_held_out_whole_so_its_own_look_does_not_help():
    field = torch.arange(160) // 20
    places = torch.stack([10 * field, torch.arange(160) % 20], dim=1)
    known = Pixels(9 * torch.eye(8)[field] + torch.randn(160, 8), places)
    held = vote([Member(0, Discriminant, torch.eye(8))], known, field % 2, known, 0).held_out
    for own in field[held.indices] == torch.arange(8)[:, None]:
        assert len(held.folds[REGIONS, own].unique()) == 1
    accuracies = (held.probabilities.argmax(dim=-1) == held.labels).float().mean(dim=1)
    assert accuracies[0] == 1
    assert accuracies[REGIONS] < 0.8


def test_the_even_vote_hears_a_member_whom_the_weights_silence():
    labels, generator = torch.arange(200) % 2, torch.Generator().manual_seed(0)
    places = torch.stack([3 * torch.arange(200), labels], dim=1)
    features = torch.randn(200, 2, generator=generator)
    features[:, 1] += 20 * labels
    known = Pixels(features, places)
    members = [Member(scale, Discriminant, torch.eye(1)) for scale in (0, 1)]
    verdict = vote(members, known, labels, known, 0)
    pixels, held = torch.arange(200), verdict.held_out
    assert verdict.probabilities[pixels, labels].mean() > 0.98
    assert verdict.vote_evenly(known)[pixels, labels].mean() == pytest.approx(0.75, abs=0.02)
    assert held.even[:, pixels, held.labels].mean() == pytest.approx(0.75, abs=0.02)


def test_the_temperature_follows_accuracy_as_it_falls_with_distance():
    distances = torch.tensor([[0.1], [1.0]]).expand(2, 1000)
    labels = torch.arange(1000) % 2
    answers = torch.where(torch.rand(2, 1000) < torch.tensor([[0.97], [0.65]]), labels, 1 - labels)
    claimed = 0.1 + 0.8 * torch.eye(2)[answers]
    numbers = torch.arange(1000)
    temper = fit_temperature(
        HeldOut(numbers, labels, numbers, numbers, numbers, claimed, claimed), distances
    )
    confidence = temper(claimed, distances).amax(dim=-1).mean(dim=1)
    assert confidence.tolist() == pytest.approx([0.97, 0.65], abs=0.05)


def propose(sure, kinds, count):
    """Return the places of points in a tile with two classes, and pixels of some kinds."""
    scores = np.stack([sure, 1 - sure], axis=-1).astype(np.float32)
    everywhere, at = np.ones(sure.shape, bool), [slice(0, side) for side in sure.shape]
    tile = Tile(*at, scores, everywhere, scores, np.ones_like(sure), np.eye(kinds.max() + 1)[kinds])
    candidates = proposals.gather_candidates([tile], everywhere, count, 0)
    return proposals.choose_points(candidates, count, 1.0).places


def test_proposals_are_uncertain_and_spread_out(monkeypatch):
    monkeypatch.setattr(proposals, "FEWEST_CANDIDATES", 300)
    sure = np.where(np.arange(40) < 20, 0.55, 0.99) * np.ones((40, 1))
    sure[:3, :3] = 0.5
    places = propose(sure, np.zeros((40, 40), int), 8)
    assert (places[:, 1] < 20).all()
    assert np.sort(np.linalg.norm(places[:, None] - places, axis=2))[:, 1].min() > 5


def test_proposals_are_unlike_each_other():
    kinds = np.random.default_rng(0).choice(4, (30, 30), p=[0.91, 0.03, 0.03, 0.03])
    places = propose(np.where(kinds == 0, 0.5, 0.7), kinds, 4)
    assert sorted(kinds[tuple(places.T)]) == [0, 1, 2, 3]


def test_regions_are_the_connected_pixels_of_one_class():
    ids = np.random.default_rng(0).integers(3, size=(15, 12))
    places = np.random.default_rng(1).permutation(np.argwhere(ids))
    found = _find_regions(torch.from_numpy(places), torch.from_numpy(ids[*places.T])).numpy()
    expected = sum(ndimage.label(ids == k, np.ones((3, 3)))[0] * 1000**k for k in (1, 2))[*places.T]
    assert ((found[:, None] == found) == (expected[:, None] == expected)).all()
