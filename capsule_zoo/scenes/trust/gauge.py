"""What a run stores to say, of any pixel, how probable each class is and how novel the pixel."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.trust.novelty import embed, measure_distance

_NEAR_SIDE = 5
# The head was fitted on no input further out than about this many standard deviations.
_WIDEST_INPUT = 5.0


class Reading(NamedTuple):
    """Pixels' (pixels, classes) probabilities, their novelty, and the points it is measured by."""

    probabilities: Tensor
    novelty: Tensor
    embedded: Tensor


def view_scales(features: Tensor, preprocessor: Preprocessor) -> Tensor:
    """Map (batch, features, H, W) to each window's (batch, H', W', scales, channels).

    A model with one scale sees a pixel's surroundings through its window, so means over that
    window stand in for the other scales.
    """
    width, window = preprocessor.components + preprocessor.texture, preprocessor.settings.window
    scales = len(preprocessor.settings.kept_passes)
    sides = [1] if scales > 1 else dict.fromkeys([min(window, _NEAR_SIDE), window, 1])
    means = []
    for side in sides:
        border = (window - side) // 2
        rows, cols = (slice(border, length - border) for length in features.shape[2:])
        mean = features[:, : scales * width, rows, cols]
        if side > 1:
            mean = F.avg_pool2d(F.avg_pool2d(mean, (side, 1), stride=1), (1, side), stride=1)
        means.append(mean.permute(0, 2, 3, 1))
    return torch.cat(means, dim=3).unflatten(3, (-1, width))


class Gauge(nn.Module):
    """A small head on a pixel's scores, features and novelty. It is empty until it is fitted.

    Attributes:
        whitening: Of the first scale's features; see ``novelty``.
        references: Embedded training pixels.
        limit: The distance from them at which novelty is 1, and beyond which a pixel is unknown.
        held_out: (pixels, 2): the confidence of held-out training pixels, and 1 if it was right.
    """

    whitening: Tensor
    references: Tensor
    limit: Tensor
    held_out: Tensor
    centre: Tensor
    spread: Tensor
    hidden_weight: Tensor
    hidden_bias: Tensor
    class_weight: Tensor
    class_bias: Tensor
    score_weight: Tensor

    @property
    def is_fitted(self) -> bool:
        """False for a model that was never trained, or was trained before there were gauges."""
        return bool(self._buffers)

    def adopt(self, **tensors: Tensor) -> None:
        """Keep these under their names."""
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, views: Tensor, scores: Tensor) -> Reading:
        """Read pixels from their (pixels, scales, channels) views and the network's scores."""
        embedded = embed(views[:, 0], self.whitening)
        novelty = measure_distance(embedded, self.references) / self.limit
        logits = self.classify(self.standardise(join_inputs(views, scores, novelty)), scores)
        return Reading(logits.softmax(dim=1), novelty, embedded)

    def standardise(self, inputs: Tensor) -> Tensor:
        """Bring what ``join_inputs`` gave into the range that the head was fitted on."""
        return (inputs - self.centre).div_(self.spread).clamp_(-_WIDEST_INPUT, _WIDEST_INPUT)

    def classify(self, inputs: Tensor, scores: Tensor) -> Tensor:
        """Return logits: the network's scores, scaled, and what the head adds to them."""
        hidden = F.linear(inputs, self.hidden_weight, self.hidden_bias).relu()
        return F.linear(hidden, self.class_weight, self.class_bias) + self.score_weight * scores

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        self._buffers.clear()
        stored = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        self.adopt(**{name: tensor.clone() for name, tensor in stored.items()})


def join_inputs(views: Tensor, scores: Tensor, novelty: Tensor) -> Tensor:
    """Return what the head reads of each pixel."""
    strangeness = novelty.log()[:, None]
    return torch.cat([views.flatten(1), scores, scores * strangeness, strangeness], dim=1)


def favour(probabilities: Tensor, mapped: Tensor) -> Tensor:
    """Make the ``mapped`` class each pixel's likeliest, with as little change to it as can be.

    It keeps its probability, unless that is below an equal share. Where another class is
    likelier, the others are evened out until none is.
    """
    classes, index, lead = probabilities.shape[-1], mapped[..., None], 1e-3
    own = probabilities.gather(-1, index).clamp(min=(1 + 2 * lead) / classes)
    others = probabilities.scatter(-1, index, 0)
    others = others * (1 - own) / others.sum(dim=-1, keepdim=True).clamp(min=1e-30)
    even = (1 - own) / (classes - 1)
    excess = (others.amax(dim=-1, keepdim=True) - even).clamp(min=1e-30)
    kept = ((own * (1 - lead) - even) / excess).clamp(0, 1)
    return (even + kept * (others - even)).clamp(min=0).scatter(-1, index, own)
