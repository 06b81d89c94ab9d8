"""Class scores for a whole scene, one tile at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from capsule_zoo.scenes.trust.gauge import Gauge, favour, view_scales
from capsule_zoo.scenes.windows import Block, as_values, blocks, read_each

LARGEST_SIDE = 192
TILE_VALUES = 1 << 23
# Spectra are reduced in runs of about this many values, which stay in the processor's cache.
RUN_VALUES = 1 << 18
BATCH_VALUES = 1 << 21
LARGEST_BATCH = 256
_GAUGED_ROWS = 16


@dataclass(frozen=True)
class Tile:
    """A part of the class map.

    Attributes:
        rows: Where it lies in the scene.
        cols: Likewise.
        scores: (height, width, classes); zero where not ``valid``.
        valid: (height, width): the pixels that were scored, which are those that have data.
        probabilities: Like ``scores``, from a gauge. This and the next two are None without one.
        novelty: (height, width): above 1 where a pixel is unlike all training pixels.
        embedded: (height, width, n): the points between which novelty is measured.
    """

    rows: slice
    cols: slice
    scores: NDArray[np.float32]
    valid: NDArray[np.bool_]
    probabilities: NDArray[np.float32] | None = None
    novelty: NDArray[np.float32] | None = None
    embedded: NDArray[np.float32] | None = None

    @property
    def confidence(self) -> NDArray[np.float32]:
        """Probabilities in which the best of ``scores`` leads; without any, the scores."""
        if self.probabilities is None:
            return self.scores
        mapped = torch.from_numpy(self.scores.argmax(axis=-1))
        return favour(torch.from_numpy(self.probabilities), mapped).numpy() * self.valid[..., None]

    @property
    def unknown(self) -> NDArray[np.bool_]:
        """The pixels that are unlike all training pixels; none without a gauge."""
        return self.valid & (self.novelty is not None and self.novelty > 1)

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


@torch.no_grad()
def score_tiles(
    scene: Scene,
    tiles: list[Block],
    preprocessor: Preprocessor,
    network: Model,
    patchwise: bool,
    gauge: Gauge | None = None,
) -> Iterator[Tile]:
    """Score every pixel of these tiles that has data, on the modules' device.

    ``patchwise`` smooths and classifies each pixel's own patch of reduced spectra, as the loaded
    model does. The scores are the same, for far more work.
    """
    network.eval()
    scans = network.can_scan and not patchwise
    if scans and not scan_matches_forward(network, preprocessor.mean.device):
        notice("The model's scan differs from its forward, so the scene goes patch by patch.")
        scans = False
    reach = network.input_shape[1] // 2 + preprocessor.margin
    for block, stored in zip(tiles, read_each(scene, tiles, reach), strict=True):
        reduced, has_data = _project(scene, preprocessor, stored)
        valid = crop(has_data, reach)[0, ..., 0]
        scores = reduced.new_zeros(*valid.shape, network.num_classes)
        features = None
        if valid.any():
            features = preprocessor.smoothed(reduced, has_data)
        if features is not None and scans:
            scores = torch.where(valid[..., None], network.scan(features).float(), scores)
        elif features is not None:
            images = [reduced, has_data] if patchwise else [features.permute(0, 2, 3, 1)]
            patches = _cut_patches(preprocessor, images, valid, patchwise)
            scores[valid] = torch.cat([network(batch).scores for batch in patches]).float()
        tile = Tile(*block, scores.cpu().numpy(), valid.cpu().numpy())
        _require_finite(scene, tile)
        if gauge is not None:
            tile = _read_gauge(tile, gauge, preprocessor, features, scores)
        yield tile


def _read_gauge(
    tile: Tile, gauge: Gauge, preprocessor: Preprocessor, features: Tensor | None, scores: Tensor
) -> Tile:
    """Add the gauge's readings. ``features`` is None if no pixel has data."""
    shape = tile.valid.shape
    shapes = [scores.shape, shape, (*shape, gauge.references.shape[1])]
    probabilities, novelty, embedded = found = [np.zeros(each, np.float32) for each in shapes]
    if features is not None:
        views = view_scales(features, preprocessor)[0]
        for top in range(0, shape[0], _GAUGED_ROWS):
            run = slice(top, top + _GAUGED_ROWS)
            reading = gauge(views[run].flatten(0, 1), scores[run].flatten(0, 1))
            for whole, values in zip(found, reading, strict=True):
                whole[run] = values.unflatten(0, (-1, shape[1])).cpu().numpy()
    return replace(tile, probabilities=probabilities, novelty=novelty, embedded=embedded)


@torch.no_grad()
def tile_features(scene: Scene, preprocessor: Preprocessor, block: Block, radius: int) -> Tensor:
    """Return the (1, features, height, width) features of a block grown by ``radius``."""
    stored = next(read_each(scene, [block], radius + preprocessor.margin))
    return preprocessor.smoothed(*_project(scene, preprocessor, stored))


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
            checked = preprocessor.project(spectra[doubtful])
            reduced[run][doubtful], has_data[run][doubtful] = checked
    return reduced.view(1, height, width, -1), has_data.view(1, height, width, 1)


def _cut_patches(
    preprocessor: Preprocessor, images: list[Tensor], valid: Tensor, patchwise: bool
) -> Iterator[Tensor]:
    """Yield batches of the ``valid`` pixels' features, smoothed patch by patch or all at once."""
    side = images[0].shape[1] - valid.shape[0] + 1
    windows = [x[0].unfold(0, side, 1).unfold(1, side, 1).permute(0, 1, 3, 4, 2) for x in images]
    batch = max(1, min(LARGEST_BATCH, BATCH_VALUES // (side * side * images[0].shape[3])))
    for corners in valid.nonzero().split(batch):
        cut = [each[corners[:, 0], corners[:, 1]] for each in windows]
        yield preprocessor.smoothed(*cut) if patchwise else cut[0].permute(0, 3, 1, 2)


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
