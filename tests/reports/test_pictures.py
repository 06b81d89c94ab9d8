"""The numbers behind the pictures, on models whose workings are known."""

import numpy as np
import pytest
import torch
from torch import nn

import capsule_zoo as cz
from capsule_zoo.reports.explain import band_importance, open_subject
from capsule_zoo.reports.explain.decoding import draw_perturbations, draw_reconstructions
from capsule_zoo.reports.explain.routing import (
    draw_couplings,
    draw_votes,
    map_votes,
    measure_lead_lost,
    record_routing,
)
from capsule_zoo.reports.explain.subjects import ImageSubject, NotApplicableError, SceneSubject
from capsule_zoo.runs.classifier import ImageClassifier, TrainingImages
from capsule_zoo.scenes.scene import Scene


def subject_of(network, inputs, kind=ImageSubject, **more):
    ids = range(network.num_classes)
    classifier = ImageClassifier(torch.nn.Identity(), network, ids, {}, {}, TrainingImages()).eval()
    return kind(classifier, inputs, ["here"] * len(inputs), [[]] * len(inputs), **more)


def capsules(objects=1, **parts):
    """An untrained network with 2 types of primary capsule on a 3x4 grid, and 3 classes."""
    network = cz.create_model(
        "original-capsnet",
        input_shape=(1, 9, 12),
        num_classes=3,
        frontend={"channels": [8], "kernel_size": [3]},
        primary_types=2,
        primary_kernel=3,
        class_dim=4,
        **{"decoder": {"hidden": [16]}} | parts,
    )
    return subject_of(network, torch.rand(2, 1, 9, 12), objects=objects)


class Watcher(nn.Module):
    """Chooses between two classes by one value of its input."""

    num_classes = 2

    def __init__(self, input_shape, place):
        super().__init__()
        self.input_shape, self.place = input_shape, place

    def forward(self, inputs, labels=None):
        first = inputs[(slice(None), *self.place)].sigmoid()
        return cz.Output(torch.stack([first, 1 - first], dim=1))


def test_covering_finds_the_pixel_that_decides():
    image = torch.zeros(1, 1, 9, 12)
    image[0, 0, 8, 3] = image[0, 0, 2, 9] = 1
    lost = measure_lead_lost(subject_of(Watcher((1, 9, 12), (0, 8, 3)), image), 0)
    assert lost[8, 3] == lost.max() == pytest.approx(np.tanh(0.5))
    assert not lost[:7].any() and not lost[:, 5:].any()


def test_band_importance_finds_the_band_that_nothing_replaces():
    cube = np.random.default_rng(0).normal(size=(30, 30, 5)).astype(np.float32) * [1, 3, 1, 1, 1]
    cube[..., 3], cube[..., 4] = 50 * cube[..., 2] + 7, np.nan
    scene = Scene(cube, good_bands=np.arange(5) < 4)
    pool = [(row, col) for row in range(30) for col in (4, 9)]

    def lost(band):
        subject = subject_of(
            Watcher((5, 1, 1), (band, 0, 0)), [], SceneSubject, scene=scene, pool=pool
        )
        return band_importance.measure_lead_lost(subject, [np.array([b]) for b in range(4)]).mean(
            axis=1
        )

    alone, twinned = lost(1), lost(2)
    assert alone[1] > 0.5 and not alone[[0, 2, 3]].any()
    assert np.abs(twinned).max() < 1e-3


def test_votes_by_position_add_up_to_the_winning_capsule():
    subject = capsules()
    found = map_votes(subject, 1)
    assert found.shape == (3, 4)
    assert found.sum() ** 2 / (1 + found.sum() ** 2) == pytest.approx(
        float(subject.score(subject.inputs)[1].max()), rel=1e-4
    )
    with torch.no_grad():
        by_place = subject.classifier.network.layers[-1].weight.unflatten(0, (2, 3, 4))
        by_place[:, :2] = by_place[:, :, 2:] = by_place[:, :, 0] = 0
    assert np.argwhere(map_votes(subject, 1)).tolist() == [[2, 1]]


def test_the_couplings_drawn_are_those_of_each_pass():
    subject = capsules(routing={"name": "dynamic", "iterations": 2})
    network = subject.classifier.network
    with torch.no_grad():
        children = network.primary(network.frontend(subject.inputs[:1])).pose[0]
        cast = torch.einsum("ijdk,ik->ijd", network.layers[-1].weight, children)
        first = network.layers[-1].routing.squash(cast.sum(dim=0) / 3)
    second = (cast * first).sum(dim=-1).softmax(dim=1)[:, subject.winners[0, 0]]
    dots = [axes.collections[0].get_offsets() for axes in draw_couplings(subject).axes[2:4]]
    np.testing.assert_allclose(dots[0][:, 1], 1 / 3, rtol=1e-6)
    np.testing.assert_allclose(dots[1][:, 1], second, rtol=1e-5)


@pytest.mark.parametrize("routing", cz.list_components("routing"))
def test_every_routing_shows_the_couplings_that_it_used(routing):
    subject = capsules(routing=routing)
    shown = [*record_routing(subject, 0).couplings.values()]
    with subject.classifier.network.layers[-1].recording() as record:
        subject.score(subject.inputs[:1])
    np.testing.assert_array_equal(shown[-1], record.routed.couplings[0])
    assert len(shown) >= len(record.passes)


def test_the_perturbation_grid_moves_one_dimension_in_each_column():
    subject = capsules()
    mosaic = draw_perturbations(subject).axes[0].images[0].get_array()[..., 0]
    tiles = mosaic.reshape(11, 9, 4, 12)
    with torch.no_grad():
        output, winner = subject.classifier(subject.inputs[:1]), subject.winners[0]
        output.poses[0, winner, 2] += 0.25
        moved = subject.classifier.network.decode(output.poses, winner)
    np.testing.assert_allclose(tiles[5, :, 3], output.reconstruction[0, 0], atol=1e-6)
    np.testing.assert_allclose(tiles[10, :, 2], moved[0, 0], atol=1e-6)
    assert np.abs(tiles[10, :, 2] - tiles[10, :, 1]).max() > 1e-4


def test_each_of_two_objects_is_rebuilt():
    subject = capsules(objects=2)
    pictures = [axes.images[0].get_array()[..., 0] for axes in draw_reconstructions(subject).axes]
    with torch.no_grad():
        output = subject.classifier(subject.inputs)
        runner_up = subject.classifier.network.decode(output.poses, output.scores.argsort()[:, 1])
    expected = torch.cat([subject.inputs, output.reconstruction, runner_up])[:, 0]
    np.testing.assert_allclose(pictures, expected, atol=1e-6)


def test_the_networks_input_is_drawn_as_a_spectrum_of_the_scene(explained_scene):
    subject = open_subject(explained_scene.folder, samples=[(3, 3)])
    drawn = draw_reconstructions(subject).axes[0].lines[0].get_ydata()
    around = subject.scene.read(slice(2, 5), slice(2, 5)).astype(float)
    assert np.isnan(drawn).tolist() == [band == 7 for band in range(20)]
    # Smoothing gives a weighted mean of the neighbours.
    assert not (drawn < around.min(axis=(0, 1)) - 1).any()
    assert not (drawn > around.max(axis=(0, 1)) + 1).any()


class Mute(cz.Routing):
    """Averages the votes."""

    def forward(self, votes, inputs, compete):
        pose = self.squash(votes.mean(dim=1))
        return cz.Routed(pose, pose.norm(dim=-1))


def test_pictures_that_do_not_apply_say_why():
    plain = subject_of(Watcher((1, 3, 3), (0, 1, 1)), torch.rand(1, 1, 3, 3))
    for draw, subject, reason in [
        (draw_couplings, capsules(routing=Mute), "neither returns couplings"),
        (draw_perturbations, capsules(decoder="none"), "--decoder"),
        (draw_reconstructions, plain, "no capsules"),
        (draw_couplings, plain, "no capsules"),
        (band_importance.draw_band_importance, plain, "no spectrum"),
    ]:
        with pytest.raises(NotApplicableError, match=reason):
            draw(subject)
    assert len(draw_votes(plain).axes) == 2
