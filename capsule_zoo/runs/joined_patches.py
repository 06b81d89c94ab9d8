"""The samples of several scenes as one set, whose features stay on disk if they are many."""

import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from capsule_zoo._base.errors import InputError
from capsule_zoo.maps.refiner import IN_MEMORY_BYTES, unload
from capsule_zoo.scenes.features.patches import ScenePatches

# Between the places of two scenes, so that neither is taken for the other's neighbour.
_GAP = 1000
_CENTRES_AT_ONCE = 64


class JoinedPatches(ScenePatches):
    """The labelled pixels of all parts, then the unlabelled. Each keeps its own scene's window."""

    def __init__(self, parts: Iterable[ScenePatches]) -> None:
        labels, samples, known, filled, top = [], [], [], 0, 0
        with tempfile.TemporaryFile() as file:
            for part in parts:
                self.augment, self._offsets = part.augment, part._offsets
                labels.append(part.labels)
                known.append(torch.arange(len(part.places)) < len(part))
                own = torch.column_stack([part.places, part._centres, part._widths])
                samples.append(own + torch.tensor([top, 0, filled, 0]))
                top += int(part.places[:, 0].max()) + _GAP
                filled, features = filled + len(part._table), part._table.shape[1]
                try:
                    file.write(part._table.contiguous().numpy().data)
                    file.flush()
                except OSError as error:
                    raise InputError(
                        f"{tempfile.gettempdir()}: cannot hold the scenes' features "
                        f"({error.strerror}). Free some space, or set TMPDIR to another folder."
                    ) from error
                del part
            stored = np.memmap(file, np.float32, "r+", shape=(filled, features))
        self._stored = stored if stored.nbytes > IN_MEMORY_BYTES else np.array(stored)
        self._table, self.labels = torch.from_numpy(self._stored), torch.cat(labels)
        self._labelled, self._weights = len(self.labels), self._weigh(self.labels)
        found = torch.cat(samples)[torch.cat(known).argsort(descending=True, stable=True)]
        self.places, self._centres, self._widths = found[:, :2], found[:, 2], found[:, 3]

    def read_centres(self, indices: Tensor) -> Tensor:
        centres = []
        for run in indices.split(_CENTRES_AT_ONCE):
            centres.append(super().read_centres(run))
            unload(self._stored)
        return torch.cat(centres)

    def cut(self, indices: Tensor, *, augment: bool) -> Tensor:
        patches = super().cut(indices, augment=augment)
        unload(self._stored)
        return patches
