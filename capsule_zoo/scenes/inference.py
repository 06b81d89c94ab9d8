"""Class scores for a whole scene, one tile at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.models.model import Model, scan_matches_forward
from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.features.smoothing import crop
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import Block, as_values, blocks, read_each

LARGEST_SIDE = 192
TILE_VALUES = 1 << 23
# Spectra are reduced in runs of about this many values, which stay in the processor's cache.
RUN_VALUES = 1 << 18
BATCH_VALUES = 1 << 21
LARGEST_BATCH = 256


@dataclass(frozen=True)
class Tile:
    """A part of the class map.

    Attributes:
        rows: Where it lies in the scene.
        cols: Likewise.
        scores: (height, width, classes); zero where not ``valid``.
        valid: (height, width): the pixels that were scored, which are those that have data.
    """

    rows: slice
    cols: slice
    scores: NDArray[np.float32]
    valid: NDArray[np.bool_]

    def best_ids(self, class_ids: Sequence[int]) -> NDArray[np.int32]:
        """Return the id of each pixel's best class, and 0 where there is no data."""
        best = np.array(class_ids, np.int32)[self.scores.argmax(axis=-1)]
        return np.where(self.valid, best, np.int32(0))


def tile_side(scene: Scene) -> int:
    """Return the largest side of a tile, which shrinks if the bands are very many."""
    return max(16, min(LARGEST_SIDE, math.isqrt(TILE_VALUES // scene.shape[2])))


def list_tiles(scene: Scene, only: NDArray[np.bool_] | None = None) -> list[Block]:
    """Return the scene's tiles, without those in which the mask ``only`` marks no pixel."""
    tiles = blocks(*scene.shape[:2], tile_side(scene))
    return [tile for tile in tiles if only is None or only[tile].any()]


def score_tiles(
    scene: Scene, tiles: list[Block], preprocessor: Preprocessor, network: Model, patchwise: bool
) -> Iterator[Tile]:
    """Score every pixel of these tiles that has data, on the modules' device.

    ``patchwise`` smooths and classifies each pixel's own patch of reduced spectra, as the loaded
    model does. The scores are the same, for far more work.
    """
    network.eval()
    scans = network.can_scan
    if scans and not patchwise and not scan_matches_forward(network, preprocessor.mean.device):
        notice("The model's scan differs from its forward, so the scene goes patch by patch.")
        scans = False
    reach = network.input_shape[1] // 2 + preprocessor.margin
    for block, stored in zip(tiles, read_each(scene, tiles, reach), strict=True):
        reduced, has_data = _project(scene, preprocessor, stored)
        valid = crop(has_data, reach)[0, ..., 0]
        scores = _score(preprocessor, network, reduced, has_data, valid, patchwise, scans)
        tile = Tile(*block, scores.cpu().numpy(), valid.cpu().numpy())
        _require_finite(scene, tile)
        yield tile


@torch.no_grad()
def tile_features(scene: Scene, preprocessor: Preprocessor, block: Block, radius: int) -> Tensor:
    """Return the (1, features, height, width) features of a block grown by ``radius``."""
    stored = next(read_each(scene, [block], radius + preprocessor.margin))
    return preprocessor.smoothed(*_project(scene, preprocessor, stored))


@torch.no_grad()
def _project(
    scene: Scene, preprocessor: Preprocessor, stored: NDArray[Any]
) -> tuple[Tensor, Tensor]:
    """Return ``preprocessor.project`` of a tile, as a batch of one.

    Testing every value for a gap costs more than reducing it, so a pixel is tested only if the
    range of its values could hold one.
    """
    height, width, bands = stored.shape
    device, (low, high) = preprocessor.mean.device, preprocessor.nodata.tolist()
    reduced = preprocessor.mean.new_empty(height * width, preprocessor.projection.shape[1])
    has_data = torch.ones(height * width, 1, dtype=torch.bool, device=device)
    # What a bad band holds must not put every pixel in doubt.
    unused, first_used = (~preprocessor.used).nonzero()[:, 0], preprocessor.used.nonzero()[0]
    step = max(1, RUN_VALUES // bands) if device.type == "cpu" else height * width
    for start in range(0, height * width, step):
        run = slice(start, start + step)
        spectra = torch.from_numpy(as_values(scene, stored.reshape(-1, bands)[run])).to(device)
        spectra[:, unused] = spectra[:, first_used]
        reduced[run] = preprocessor.reduce(spectra)
        least, most = spectra.amin(dim=1), spectra.amax(dim=1)
        doubtful = ~(most - least).isfinite() | ((least <= high) & (most >= low) & (low <= high))
        if doubtful.any():
            reduced[run][doubtful], has_data[run][doubtful] = preprocessor.project(
                spectra[doubtful]
            )
    return reduced.view(1, height, width, -1), has_data.view(1, height, width, 1)


@torch.no_grad()
def _score(
    preprocessor: Preprocessor,
    network: Model,
    reduced: Tensor,
    has_data: Tensor,
    valid: Tensor,
    patchwise: bool,
    scans: bool,
) -> Tensor:
    scores = reduced.new_zeros(*valid.shape, network.num_classes)
    if not valid.any():
        return scores
    if patchwise:
        scores[valid] = _by_patch(
            lambda *batch: network(preprocessor.smoothed(*batch)).scores, valid, reduced, has_data
        )
        return scores
    features = preprocessor.smoothed(reduced, has_data)
    if scans:
        return torch.where(valid[..., None], network.scan(features).float(), scores)
    scores[valid] = _by_patch(
        lambda batch: network(batch.permute(0, 3, 1, 2)).scores, valid, features.permute(0, 2, 3, 1)
    )
    return scores


def _by_patch(classify: Callable[..., Tensor], wanted: Tensor, *images: Tensor) -> Tensor:
    """Score the windows of (1, height, width, channels) images at the ``wanted`` corners."""
    side = images[0].shape[1] - wanted.shape[0] + 1
    windows = [x[0].unfold(0, side, 1).unfold(1, side, 1).permute(0, 1, 3, 4, 2) for x in images]
    batch = max(1, min(LARGEST_BATCH, BATCH_VALUES // (side * side * images[0].shape[3])))
    scores = [
        classify(*(each[corners[:, 0], corners[:, 1]] for each in windows))
        for corners in wanted.nonzero().split(batch)
    ]
    return torch.cat(scores).float()


def _require_finite(scene: Scene, tile: Tile) -> None:
    """A score that is NaN would be written as the first class."""
    if np.isfinite(tile.scores).all():
        return
    row, col, _ = np.argwhere(~np.isfinite(tile.scores))[0]
    raise InputError(
        f"{scene.source}: the model's scores are not finite near row {tile.rows.start + row}, "
        f"column {tile.cols.start + col} (counted from 0). Look at its values there with "
        "`capsule-zoo inspect`; with a plugin of your own, run `capsule-zoo check` on it."
    )
