"""The common form of capsule models: front end, primary capsules, capsule layers, decoder."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor, nn

from capsule_zoo.contracts import Capsules, Decoder, Frontend, InputShape, Output, Squash
from capsule_zoo.functional import class_mask, has_class_columns
from capsule_zoo.layers.calibration import calibrate
from capsule_zoo.layers.conv import ConvCapsules
from capsule_zoo.layers.primary import PrimaryCapsules
from capsule_zoo.layers.residual import ResidualCapsules
from capsule_zoo.layers.routed import RoutedLayer
from capsule_zoo.layers.scaling import holds_values
from capsule_zoo.models.model import Model
from capsule_zoo.models.parts import Parts
from capsule_zoo.models.stack import build_stack
from capsule_zoo.models.summary import list_routed_layers

# Votes routed at once while scanning, so that routings that store them stay within memory.
_SCAN_VOTES = 1 << 23
_CALIBRATION_SAMPLES = 4


class CapsuleNetwork(Model):
    """A model made of the given layers, the last of which has one capsule per class.

    Its activations are the scores. Where the squash leaves lengths without meaning, one linear
    map shared by all classes turns each pose into a logit.
    """

    stack = staticmethod(build_stack)

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int,
        parts: Parts,
        frontend: Frontend,
        primary: PrimaryCapsules,
        layers: Sequence[RoutedLayer | ResidualCapsules],
    ) -> None:
        super().__init__(input_shape, num_classes, parts)
        self.frontend = frontend
        self.primary = primary
        self.layers = nn.Sequential(*layers)
        *hidden, classes = list_routed_layers(self.layers)
        dim = classes.shape.out_dim
        self.head = None if classes.bounded else nn.Linear(dim, 1)
        self.decoder: Decoder = parts["decoder"].build(num_classes, dim, input_shape)
        self._measured: dict[str, float] = {}
        # A lone layer with a squash starts well as its routing draws it.
        is_squashed = isinstance(classes.routing.squash, Squash)
        if (hidden or not is_squashed) and holds_values(classes.weight):
            parts_in_order = OrderedDict(frontend=frontend, primary=primary, layers=self.layers)
            noise = torch.rand(_CALIBRATION_SAMPLES, *input_shape)
            self._measured = calibrate(nn.Sequential(parts_in_order), noise)
        self.rate_factors |= self._measured

    def list_format_1_rate_factors(self) -> dict[str, float]:
        return dict(self.rate_factors.items() - self._measured.items())

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Output:
        self.check_inputs(inputs)
        output = self.classify(self.primary(self.frontend(inputs)))
        if labels is None or not self.training:
            labels = output.scores.argmax(dim=1)
        assert output.poses is not None
        output.reconstruction = self.decode(output.poses, labels)
        return output

    def classify(self, primary: Capsules) -> Output:
        """Route primary capsules to the classes."""
        classes: Capsules = self.layers(primary)
        scores, logits = classes.activation, classes.logits
        if self.head is not None:
            logits = self.head(classes.pose).squeeze(-1)
            scores = logits.softmax(dim=1)
        return Output(scores, classes.pose, None, logits, classes.loss, classes.figures)

    def decode(self, poses: Tensor, labels: Tensor) -> Tensor | None:
        """Rebuild the input from one class's pose, or each of ``(batch, objects)`` in turn.

        One-hot, multi-hot and soft rows weigh the poses, and give one reconstruction.
        """
        if labels.ndim == 1 or has_class_columns(labels, self.num_classes):
            mask = class_mask(labels, self.num_classes).to(poses.dtype)
            return self.decoder(poses * mask[..., None])
        rebuilt = self.decode(poses.repeat_interleave(labels.shape[1], dim=0), labels.flatten())
        return None if rebuilt is None else rebuilt.unflatten(0, labels.shape)

    @property
    def can_scan(self) -> bool:
        return self.frontend.slidable and self.primary.conv.padding in ((0, 0), "valid")

    def scan(self, features: Tensor) -> Tensor:
        rows = features.shape[2] - self.input_shape[1] + 1
        cols = features.shape[3] - self.input_shape[2] + 1
        field = self.primary.everywhere(self.frontend(features))
        assert field.grid is not None
        poses = self._view_windows(field.pose[0], field.grid, rows, cols)
        activations = self._view_windows(field.activation[0, :, None], field.grid, rows, cols)
        grid = (poses.shape[3], poses.shape[4])
        # No convolutional layer has many more positions than the primary capsules.
        layers = list_routed_layers(self.layers)
        positions = grid[0] * grid[1] if isinstance(layers[0], ConvCapsules) else 1
        shapes = [layer.shape for layer in layers]
        votes = positions * max(s.in_capsules * s.out_capsules * s.out_dim for s in shapes)
        step = max(1, _SCAN_VOTES // (votes * cols))
        scores = []
        for pose, activation in zip(poses.split(step), activations.split(step), strict=True):
            children = Capsules(
                rearrange(pose, "r c t h w d -> (r c) (t h w) d"),
                rearrange(activation, "r c t h w 1 -> (r c) (t h w)"),
                grid=grid,
            )
            scores.append(self.classify(children).scores)
        return torch.cat(scores).unflatten(0, (rows, cols))

    def _view_windows(self, field: Tensor, grid: tuple[int, int], rows: int, cols: int) -> Tensor:
        """View a tile's capsules as those that each of its windows would have, without a copy."""
        down, across = self.primary.conv.stride
        tile = rearrange(field, "(t h w) d -> t h w d", h=grid[0], w=grid[1])
        windows = tile.unfold(1, grid[0] - rows + 1, 1).unfold(2, grid[1] - cols + 1, 1)
        return rearrange(windows[..., ::down, ::across], "t r c d h w -> r c t h w d")
