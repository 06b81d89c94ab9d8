"""What a model remembers of the scene that it was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.scenes.features.spectra import draw_sample
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.windows import read_values

LANDMARKS = 256


@dataclass(frozen=True)
class Sensor:
    """A scene's bands, their units and its place, as ``Scene`` has them but in plain lists."""

    bands: int
    wavelengths: list[float] | None
    good_bands: list[bool] | None
    scale: float | list[float]
    offset: float | list[float]
    nodata: float | None
    crs: str | None = None
    transform: Sequence[float] | None = None
    band_ids: Sequence[str] = ()

    @classmethod
    def from_scene(cls, scene: Scene) -> "Sensor":
        names = [each.name for each in fields(cls) if each.name != "bands"]
        facts = {name: np.asarray(getattr(scene, name)).tolist() for name in names}
        return cls(bands=scene.shape[2], **facts)


@dataclass
class TrainingScene:
    """All that another scene is held against. Format 1 has no landmarks and no signatures.

    Attributes:
        trained_on: A fingerprint of the cube.
        training_pixels: ``(n, 3)``: the row, column and class index of each.
        band_covariance: Of its spectra, to estimate bands that another scene lacks.
        landmarks: Some of those spectra, to measure how far another scene lies from them.
        signatures: The grain around the training pixels, to know them again in another cube.
        ids_from_names: Whether the labels gave only names, which were then numbered.
        colours: The id, red, green and blue of each class that the user gave a colour.
        scenes: If there were several, for each its ``name``, ``trained_on``, ``crs`` and
            ``transform``, and how many ``test`` and training ``pixels`` and ``signatures`` it has.
    """

    sensor: Sensor
    trained_on: str
    training_pixels: NDArray[np.int64]
    band_covariance: NDArray[np.float32]
    landmarks: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    signatures: NDArray[np.int8] = field(default_factory=lambda: np.zeros(0, np.int8))
    ids_from_names: bool = False
    colours: list[list[int]] = field(default_factory=list)
    scenes: list[dict[str, Any]] = field(default_factory=list)

    def list_parts(self) -> list["TrainingScene"]:
        """Return what is remembered of each scene by itself."""
        parts, pixels, signatures = [], self.training_pixels, self.signatures
        for scene in self.scenes:
            own, pixels = np.split(pixels, [scene["pixels"]])
            signed, signatures = np.split(signatures, [scene["signatures"]])
            sensor = replace(self.sensor, crs=scene["crs"], transform=scene["transform"])
            part = replace(self, sensor=sensor, trained_on=scene["trained_on"], scenes=[])
            parts.append(replace(part, training_pixels=own, signatures=signed))
        return parts or [self]

    @property
    def split_key(self) -> object:
        """Equal for two models that learned from the same pixels and labels."""
        return self.training_pixels.tobytes()


def choose_landmarks(scene: Scene, train_mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return spectra that stand for a scene: some at random, and a training pixel of each class."""
    spectra = np.random.default_rng(0).permutation(draw_sample(scene, train_mask, False, 0).spectra)
    _, firsts = np.unique(np.asarray(scene.labels)[train_mask], return_index=True)
    places = np.argwhere(train_mask)[firsts].tolist()
    classes = [read_values(scene, np.s_[row : row + 1, col : col + 1])[0] for row, col in places]
    return np.where(scene.usable_bands, np.concatenate([spectra[:LANDMARKS], *classes]), 0)
