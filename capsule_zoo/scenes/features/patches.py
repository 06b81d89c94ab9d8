"""Labelled pixels of a scene as samples: features are computed once, patches cut per batch."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes.features.augment import AugmentSettings, orientations, paste_context
from capsule_zoo.scenes.features.committee import Verdict
from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.inference import tile_features, tile_side
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import Block, blocks, bounding_block
from capsule_zoo.training.batches import Batch


class ScenePatches:
    """The pixels that ``mask`` marks, in row-major order, as ``training.batches.Samples``.

    The features around them lie in one table with a row per pixel, made of rectangular pieces of
    the scene. A sample is its centre's place in the table and the width of its piece, so that
    one gather cuts, flips and pastes a whole batch.

    Any ``unlabelled`` pixels follow the labelled ones. ``len`` does not count them, and ``order``
    draws them only after ``adopt_verdict``.

    Attributes:
        labels: Each sample's index into ``class_ids``.
        places: Each sample's row and column.
        verdict: The teacher's, on the unlabelled pixels.
    """

    verdict: Verdict | None = None

    def __init__(
        self,
        scene: Scene,
        preprocessor: Preprocessor,
        mask: NDArray[np.bool_],
        class_ids: Sequence[int],
        augment: AugmentSettings,
        unlabelled: NDArray[np.bool_] | None = None,
    ) -> None:
        self.augment = augment
        self.labels = torch.from_numpy(_class_indices(scene, mask, class_ids))
        self._labelled, self._weights = len(self.labels), self._weigh(self.labels)
        radius = preprocessor.settings.window // 2
        pieces, samples, filled = [], [], 0
        wanted = mask if unlabelled is None else mask | unlabelled
        for piece, pixels, inside in _pieces(scene, preprocessor, wanted, radius):
            height, width = piece.shape[:2]
            centres = filled + (inside[:, 0] + radius) * width + inside[:, 1] + radius
            samples.append(np.column_stack([pixels, centres, np.full_like(centres, width)]))
            pieces.append(piece.flatten(0, 1))
            filled += height * width
        found = np.concatenate(samples)
        found = found[np.lexsort((found[:, 1], found[:, 0], ~mask[found[:, 0], found[:, 1]]))]
        self.places = torch.from_numpy(found[:, :2])
        self._table = torch.cat(pieces)
        self._centres, self._widths = torch.from_numpy(found[:, 2:]).unbind(1)
        self._offsets = orientations(2 * radius + 1)

    def __len__(self) -> int:
        return self._labelled

    def to(self, device: torch.device | str) -> Self:
        """Move to the training device."""
        for name in ("labels", "_table", "_centres", "_widths", "_offsets"):
            setattr(self, name, getattr(self, name).to(device))
        return self

    def read_centres(self, indices: Tensor) -> Tensor:
        """Return the (samples, features) of those samples' own pixels."""
        return self._table[self._centres[indices]]

    def adopt_verdict(self, verdict: Verdict) -> None:
        """Give the unlabelled pixels their likeliest classes, and their share of each epoch."""
        self.verdict, share = verdict, self.augment.unlabelled
        taught = verdict.classes[verdict.probabilities.argmax(dim=1)]
        self._weights = torch.cat([(1 - share) * self._weights, share * self._weigh(taught)])
        self.labels = torch.cat([self.labels, taught])

    def _weigh(self, labels: Tensor) -> Tensor:
        weights = labels.bincount()[labels].double() ** -self.augment.balance
        return weights / weights.sum()

    def order(self) -> Tensor:
        """Return an epoch in which each pixel occurs as often as its weight asks, to within one."""
        device, length = self.labels.device, self.augment.epoch_length(len(self))
        shuffled = torch.randperm(len(self.labels))
        if length == len(self) == len(shuffled) and not self.augment.balance:
            return shuffled.to(device)
        marks = torch.arange(length, dtype=torch.float64)
        marks = (marks + torch.rand(())) / length
        drawn = torch.searchsorted(self._weights[shuffled].cumsum(0), marks)
        return shuffled[drawn.clamp(max=len(shuffled) - 1)][torch.randperm(length)].to(device)

    def batch(self, indices: Tensor, *, augment: bool) -> Batch:
        """Return those samples' patches and labels."""
        return Batch(self.cut(indices, augment=augment), self.labels[indices])

    def cut(self, indices: Tensor, *, augment: bool) -> Tensor:
        """Cut the patches around those samples."""
        settings = self.augment if augment else AugmentSettings()
        count, device = indices.shape[0], indices.device
        offsets = self._offsets[:1]
        if settings.flips:
            offsets = self._offsets[torch.randint(8, (count,), device=device)]
        places = self._centres[indices, None, None] + offsets[:, 1]
        places = places + self._widths[indices, None, None] * offsets[:, 0]
        if settings.paste:
            places = paste_context(places, self._offsets[0], settings.paste)
        patches = self._table.index_select(0, places.flatten()).unflatten(0, places.shape)
        if settings.noise:
            shift = torch.randn(count, 1, 1, patches.shape[3], device=device)
            patches.add_(shift, alpha=settings.noise)
        return patches.permute(0, 3, 1, 2)


def _class_indices(
    scene: Scene, mask: NDArray[np.bool_], class_ids: Sequence[int]
) -> NDArray[np.int64]:
    if scene.labels is None or not mask.any():
        raise InputError(f"{scene.source}: there is no labelled pixel to cut patches around.")
    matches = scene.labels[mask][:, None] == np.asarray(class_ids)
    unknown = np.unique(scene.labels[mask][~matches.any(axis=1)])
    if unknown.size:
        raise InputError(
            f"{scene.source}: the split uses pixels labelled {unknown.tolist()}, but the classes "
            f"are {[int(class_id) for class_id in class_ids]}. Use the labels that go with it."
        )
    return matches.argmax(axis=1).astype(np.int64)


def _pieces(
    scene: Scene, preprocessor: Preprocessor, mask: NDArray[np.bool_], radius: int
) -> Iterator[tuple[Tensor, NDArray[np.int64], NDArray[np.int64]]]:
    """Yield (height, width, features) pieces that hold every marked pixel's window.

    With each come its marked pixels' (row, col) in the scene, and their windows' corners in it.
    """
    window = 2 * radius + 1
    for block in _blocks_to_read(scene, mask, radius + preprocessor.margin):
        piece = tile_features(scene, preprocessor, block, radius)[0].permute(1, 2, 0)
        inside = np.argwhere(mask[block])
        pixels = inside + np.array([block[0].start, block[1].start])
        if len(inside) * window**2 >= piece.shape[0] * piece.shape[1]:
            yield piece, pixels, inside
            continue
        # The windows alone take less room than the block: stack them into one narrow piece.
        stacked = torch.cat(
            [piece[top : top + window, left : left + window] for top, left in inside]
        )
        tops = np.arange(len(inside)) * window
        yield stacked, pixels, np.column_stack([tops, np.zeros_like(tops)])


def _blocks_to_read(scene: Scene, mask: NDArray[np.bool_], reach: int) -> Iterator[Block]:
    """Yield the marked part of each tile, or its pixels one by one where that reads less."""
    for tile in blocks(*scene.shape[:2], tile_side(scene)):
        block = bounding_block(tile, mask)
        if block is None:
            continue
        height, width = mask[block].shape
        pixels = np.argwhere(mask[block]) + np.array([block[0].start, block[1].start])
        if len(pixels) * (2 * reach + 1) ** 2 >= (height + 2 * reach) * (width + 2 * reach):
            yield block
        else:
            yield from ((slice(row, row + 1), slice(col, col + 1)) for row, col in pixels.tolist())
