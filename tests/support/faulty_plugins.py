"""Components that each make one mistake, most of them seen in public implementations."""

import struct

import numpy as np
import torch
from torch import nn

import capsule_zoo as cz
from capsule_zoo.functional import class_mask, length
from capsule_zoo.images import ImageData, ImageSet
from capsule_zoo.scenes import Scene, Variable


def agreement(votes, pose):
    return torch.einsum("bijd,bjd->bij", votes, pose)


class SoundRouting(cz.Routing):
    def start(self, votes):
        return votes.new_zeros(votes.shape[:3])

    def logits(self, votes):
        return self.start(votes) + agreement(votes, self.squash(votes.mean(dim=1)))

    def couple(self, logits, compete):
        return compete(logits)

    def result(self, pose, couplings):
        return cz.Routed(pose, length(pose), couplings)

    def forward(self, votes, inputs, compete):
        couplings = self.couple(self.logits(votes), compete)
        return self.result(self.squash((couplings[..., None] * votes).sum(dim=1)), couplings)


class SoftmaxOverChildren(SoundRouting):
    def couple(self, logits, compete):
        return logits.softmax(dim=1)


class LogitsAveragedOverBatch(SoundRouting):
    def logits(self, votes):
        return self.start(votes) + super().logits(votes).mean(dim=0)


class LogitsKept(SoundRouting):
    def __init__(self, shape, squash):
        super().__init__(shape, squash)
        self.register_buffer("kept", torch.zeros(shape.in_capsules, shape.out_capsules))

    def logits(self, votes):
        logits = super().logits(votes) + self.kept
        self.kept = logits.detach()[0]
        return logits


class CountsItsCalls(SoundRouting):
    def start(self, votes):
        self.register_buffer("calls", getattr(self, "calls", votes.new_zeros(())) + 1)
        return super().start(votes)


class FixedBatch(SoundRouting):
    def start(self, votes):
        return votes.new_zeros(100, *votes.shape[1:3])


class SqueezeWithoutAxis(SoundRouting):
    def result(self, pose, couplings):
        return cz.Routed(pose, length(pose, keepdim=True).squeeze(), couplings)


class HardCodedCuda(SoundRouting):
    def start(self, votes):
        return torch.zeros(votes.shape[:3]).cuda()


class HardCodedCpu(SoundRouting):
    def start(self, votes):
        return torch.zeros(votes.shape[:3], dtype=votes.dtype)


class HardCodedDtype(SoundRouting):
    def logits(self, votes):
        return super().logits(votes).float()


class HardCodedChildren(SoundRouting):
    def start(self, votes):
        return votes.new_zeros(len(votes), 1152, votes.shape[2])


class BareNormInRouting(SoundRouting):
    def result(self, pose, couplings):
        return cz.Routed(pose, pose.square().sum(dim=-1).sqrt(), couplings)


class UnregisteredBeta(SoundRouting):
    def __init__(self, shape, squash):
        super().__init__(shape, squash)
        self.betas = [nn.Parameter(torch.zeros(shape.out_capsules))]

    def start(self, votes):
        return super().start(votes) + self.betas[0].to(votes)


class ScaledParameter(SoundRouting):
    def __init__(self, shape, squash):
        super().__init__(shape, squash)
        self.theta = 0.1 * nn.Parameter(torch.ones(shape.out_capsules))

    def start(self, votes):
        return super().start(votes) + self.theta.to(votes)


class UnsavedRandomTheta(SoundRouting):
    def __init__(self, shape, squash):
        super().__init__(shape, squash)
        self.register_buffer("theta", torch.randn(shape.out_capsules), persistent=False)

    def start(self, votes):
        return super().start(votes) + self.theta


class DetachedVotes(SoundRouting):
    def forward(self, votes, inputs, compete):
        return super().forward(votes.detach(), inputs, compete)


class ReturnsATuple(SoundRouting):
    def result(self, pose, couplings):
        return pose, length(pose)


class UnboundedActivation(SoundRouting):
    def result(self, pose, couplings):
        return cz.Routed(pose, 3 * length(pose), couplings)


class HiddenCouplings(SoundRouting):
    def result(self, pose, couplings):
        return cz.Routed(pose, length(pose))


class FadesInAStack(SoundRouting):
    def forward(self, votes, inputs, compete):
        return super().forward(0.1 * votes + 0.9 * votes.detach(), inputs, compete)


class WrongFastPath(SoundRouting):
    def route(self, sweep, inputs):
        # sweep(None) divides by the parents, and the mean in forward by the children.
        return self.result(self.squash(sweep(self.squash(sweep(None)))), None)


class WrongFastGradient(SoundRouting):
    def route(self, sweep, inputs):
        mean = sweep(None).detach() * self.shape.out_capsules / self.shape.in_capsules
        return self.result(self.squash(sweep(self.squash(mean))), None)


class NeverCompetes(SoundRouting):
    competition = "positions"

    def couple(self, logits, compete):
        return logits.softmax(dim=2)


class DividesByActivation(SoundRouting):
    def forward(self, votes, inputs, compete):
        present = inputs.activation[..., None, None]
        return super().forward(votes / torch.where(present.any(), present, 1), inputs, compete)


class WeightNotInPlace(SoundRouting):
    def init_weight(self, weight):
        return 0.01 * torch.randn_like(weight)


class SquashOnWrongAxis(cz.Squash):
    def forward(self, poses):
        n = (poses.square().sum(dim=1, keepdim=True) + 1e-12).sqrt()
        return poses * n / (1 + n.square())


class BareNormInSquash(cz.Squash):
    def forward(self, poses):
        square = poses.square().sum(dim=-1, keepdim=True)
        return square / (1 + square) * poses / square.sqrt()


class SquashInPlace(cz.Squash):
    def forward(self, poses):
        return poses.div_(1 + length(poses.detach(), keepdim=True))


class UndeclaredUnbounded(cz.Squash):
    def forward(self, poses):
        return 2 * poses


class OverflowsInFloat16(cz.Squash):
    def forward(self, poses):
        return poses / (1 + poses.square().sum(dim=-1, keepdim=True)).sqrt()


class SoundModel(cz.Model):
    """A whole CapsNet by hand, as public implementations write it."""

    defaults = {"loss": "margin"}
    default_input_shape = (1, 9, 11)

    def __init__(self, input_shape, num_classes, parts):
        super().__init__(input_shape, num_classes, parts)
        channels, height, width = input_shape
        self.conv = nn.Conv2d(channels, 3 * 4, 3, stride=2, padding=1)
        self.classes = cz.DenseCapsules(self.children_for(height, width), 4, num_classes, 6)
        self.decoder = nn.Linear(num_classes * 6, channels * height * width)

    def children_for(self, height, width):
        return 3 * ((height + 1) // 2) * ((width + 1) // 2)

    def primary(self, maps):
        return maps.unflatten(1, (3, 4)).movedim(2, -1).flatten(1, 3)

    def shown(self, scores, labels):
        return labels if self.training else scores.argmax(dim=1)

    def forward(self, inputs, labels=None):
        out = self.classes(self.primary(self.conv(inputs)))
        mask = class_mask(self.shown(out.activation, labels), self.num_classes)
        rebuilt = self.decoder((out.pose * mask[..., None]).flatten(1)).view(inputs.shape)
        return cz.Output(out.activation, out.pose, rebuilt)


class ReshapeMixesPositions(SoundModel):
    def primary(self, maps):
        return maps.reshape(len(maps), -1, 4)


class LabelLeak(SoundModel):
    def shown(self, scores, labels):
        return scores.argmax(dim=1) if labels is None else labels


class HardCodedGrid(SoundModel):
    def children_for(self, height, width):
        return 90


class LogitsAsScores(SoundModel):
    def forward(self, inputs, labels=None):
        return cz.Output(super().forward(inputs, labels).scores.log())


class WrongScan(SoundModel):
    can_scan = True

    def scan(self, features):
        _, height, width = self.input_shape
        rows, cols = features.shape[2] - height + 1, features.shape[3] - width + 1
        return self(features[..., :height, :width]).scores.expand(rows, cols, -1)


class PaddedButSlidable(cz.Frontend):
    slidable = True

    def __init__(self, input_shape):
        super().__init__(input_shape)
        self.conv = nn.Conv2d(input_shape[0], 4, 3, padding=1)

    def forward(self, inputs):
        return self.conv(inputs)


class FlatFeatures(cz.Frontend):
    def forward(self, inputs):
        return inputs.flatten(1)


class DropoutInEvaluation(cz.Frontend):
    def forward(self, inputs):
        return nn.functional.dropout(inputs, 0.5)


class HardCoded784(cz.Decoder):
    def __init__(self, num_classes, dim, output_shape):
        super().__init__(num_classes, dim, output_shape)
        self.linear = nn.Linear(num_classes * dim, 784)

    def forward(self, poses):
        return self.linear(poses.flatten(1)).view(-1, 1, 28, 28)


class SummedOverBatch(cz.Loss):
    def forward(self, output, targets, progress):
        return (output.scores - class_mask(targets, output.scores.shape[1]).int()).square().sum()


class RewardsMistakes(SummedOverBatch):
    def forward(self, output, targets, progress):
        return -super().forward(output, targets, progress) / len(targets)


class OneObjectOnly(cz.Loss):
    def forward(self, output, targets, progress):
        return nn.functional.cross_entropy(output.scores, targets)


class SoundRefiner(cz.Refiner):
    def refine(self, scores, scene, pinned, valid):
        return scores.copy()


class OverwritesScores(cz.Refiner):
    def refine(self, scores, scene, pinned, valid):
        return np.square(scores, out=scores)


class ReturnsClasses(cz.Refiner):
    def refine(self, scores, scene, pinned, valid):
        return scores.argmax(axis=-1)


class SpreadsNoData(cz.Refiner):
    def refine(self, scores, scene, pinned, valid):
        return scores * scene.read().mean()


class NeedsPinnedPixels(cz.Refiner):
    def refine(self, scores, scene, pinned, valid):
        return scores[..., : pinned.max() + 1]


class SoundImages(cz.Dataset):
    def images(self):
        return np.random.default_rng(0).random((20, 1, 4, 4), dtype=np.float32)

    def load(self):
        return self.split(ImageSet(self.images(), np.arange(20) % 2))

    def split(self, everything):
        return ImageData(
            everything.subset(slice(15)), {"test": everything.subset(slice(15, 20))}, (0, 1)
        )


class UnscaledImages(SoundImages):
    def images(self):
        return 255 * super().images()


class UnseededImages(SoundImages):
    def images(self):
        return torch.rand(20, 1, 4, 4).numpy()


class TestsOnTrainingImages(SoundImages):
    def split(self, everything):
        return ImageData(everything, {"test": everything.subset(slice(5))}, (0, 1))


class LabelsFromOne(SoundImages):
    def load(self):
        return self.split(ImageSet(self.images(), 1 + np.arange(20) % 2))


class BandsFirst(cz.Dataset):
    def load(self):
        return Scene(np.ones((3, 5, 7), np.float32), np.ones((5, 7), np.int32))


SAMPLE = b"TINY" + struct.pack("<3B", 4, 5, 6) + bytes(range(120))


class SoundReader(cz.Reader):
    def recognises(self, path, head):
        return head.startswith(b"TINY")

    def values(self, path, content, shape):
        if len(content) != np.prod(shape):
            raise cz.InputError(f"{path}: is cut short. Copy it again.")
        return np.frombuffer(content, np.uint8).reshape(shape)

    def read(self, path):
        content = path.read_bytes()
        return {"cube": Variable(self.values(path, content[7:], tuple(content[4:7])))}


class ClaimsEveryFile(SoundReader):
    def recognises(self, path, head):
        return True


class PadsACutFile(SoundReader):
    def values(self, path, content, shape):
        return np.resize(np.frombuffer(content, np.uint8), shape)


class IgnoresTheWindow(SoundReader):
    def values(self, path, content, shape):
        class Whole(np.ndarray):
            def __getitem__(self, window):
                return np.asarray(self)[tuple(slice(part.stop) for part in window)]

        return super().values(path, content, shape).view(Whole)


class LeavesFiveParents(SoundRouting):
    def couple(self, logits, compete):
        return compete(logits + logits.new_zeros(5))


class GoesThroughNumPy(SoundRouting):
    def forward(self, votes, inputs, compete):
        votes.detach().cpu().numpy()  # NumPy has no bfloat16
        return super().forward(votes, inputs, compete)


class HardCodedWidth(cz.Frontend):
    def forward(self, inputs):
        return inputs.reshape(len(inputs), -1, 28, 32)


class NeedsLogits(cz.Loss):
    def forward(self, output, targets, progress):
        present = class_mask(targets, output.scores.shape[1])
        return -(output.logits.log_softmax(dim=1) * present).sum(dim=1).mean()


class ReversesClasses(cz.Refiner):
    def refine(self, scores, scene, pinned, valid):
        return scores[..., ::-1].copy()


class LoadsAnArray(SoundImages):
    def load(self):
        return self.images()


class ListsAbsentFiles(SoundImages):
    def fetch(self):
        return ["absent.npz"]


class PriorityAsText(SoundReader):
    priority = "high"


class EmptiesItsFile(SoundReader):
    def read(self, path):
        found = super().read(path)
        path.write_bytes(b"")
        return found


def kind_of(cls):
    return next(k for k in cz.registry.KINDS if issubclass(cls, getattr(cz, k.capitalize())))
