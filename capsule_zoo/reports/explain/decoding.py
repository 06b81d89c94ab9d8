"""What the decoder makes of the class capsules: reconstructions, and perturbed poses."""

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from capsule_zoo.models.network import CapsuleNetwork
from capsule_zoo.reports.explain.subjects import NotApplicableError, Subject

# The range and step of Figure 4 in Sabour, Frosst and Hinton (2017).
OFFSETS = np.linspace(-0.25, 0.25, 11)
MOST_DIMENSIONS = 32


@torch.no_grad()
def draw_reconstructions(subject: Subject) -> Figure:
    """Each input beside what the decoder rebuilds from the winning capsule alone."""
    return subject.draw_rebuilt(_decode(subject, _find_poses(subject), subject.winners))


@torch.no_grad()
def draw_perturbations(subject: Subject) -> Figure:
    """The first sample, rebuilt as each dimension of its winning pose is moved in turn."""
    pose, winner = _find_poses(subject)[0], subject.winners[0, 0]
    # The offsets are meant for poses shorter than 1, and grow with one that is longer.
    offsets = OFFSETS * max(1.0, float(pose[winner].norm()))
    shifts = torch.eye(pose.shape[1])[:MOST_DIMENSIONS, None] * pose.new_tensor(offsets)[:, None]
    labels = winner.expand(len(offsets))
    rebuilt = torch.stack([_decode(subject, pose + shift[:, None], labels) for shift in shifts])
    title = f"Moving one dimension of the winning pose at a time ({subject.describe(0, ', ')})"
    return subject.draw_variations(title, rebuilt, offsets)


def _find_poses(subject: Subject) -> Tensor:
    if (poses := subject.classifier(subject.inputs).poses) is None:
        raise NotApplicableError("The model has no capsules.")
    return poses


def _decode(subject: Subject, poses: Tensor, labels: Tensor) -> Tensor:
    network = subject.classifier.network
    if not isinstance(network, CapsuleNetwork):
        raise NotApplicableError("The model is no CapsuleNetwork, so its decoder cannot be driven.")
    if (rebuilt := network.decode(poses, labels)) is None:
        raise NotApplicableError("The model has no decoder. Train it with a --decoder.")
    return rebuilt
