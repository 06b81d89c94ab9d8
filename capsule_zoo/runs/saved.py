"""A trained model with all that it needs to predict, and its file."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath, user_path
from capsule_zoo.contracts import InputShape, Output
from capsule_zoo.models.assembly import Blueprint
from capsule_zoo.models.model import Model, require_input_shape
from capsule_zoo.registry.config import MODEL_SECTIONS, saved_sections
from capsule_zoo.registry.options import settings_from
from capsule_zoo.runs.folder import MODEL
from capsule_zoo.runs.tensorfiles import prefixed, read_tensors, under, write_tensors
from capsule_zoo.scenes.features.preprocessing import Preprocessor, PreprocessSettings
from capsule_zoo.training.devices import choose_device
from capsule_zoo.training.seeding import own_randomness

_ARRAYS = ("training_pixels", "band_covariance", "landmarks", "signatures")


@dataclass(frozen=True)
class Sensor:
    """The bands of the scene that a model was trained on, their units, and its place."""

    bands: int
    wavelengths: list[float] | None
    good_bands: list[bool] | None
    scale: float | list[float]
    offset: float | list[float]
    nodata: float | None
    crs: str | None = None
    transform: Sequence[float] | None = None


class Classifier(nn.Module):
    """A network with its preprocessing: images in [0, 1] or stored cube values in, scores out.

    Attributes:
        class_ids: The user's id of each column of ``scores``, ascending.
        class_names: The names of those that have one.
        config: The run's config.
        sensor: The training scene's bands; None for a model of images.
        trained_on: A fingerprint of the training cube or images.
        held_out: A fingerprint of which of those images were kept for testing.
        training_pixels: ``(n, 3)``: row, column and class index of each training pixel.
        band_covariance: Of the training scene's spectra, to estimate bands that another lacks.
        landmarks: Some of those spectra, to measure how far another scene lies from them.
        signatures: Of the training pixels or images, to know them again in other data.
    """

    def __init__(
        self,
        network: Model,
        preprocessor: Preprocessor | None,
        *,
        class_ids: Sequence[int],
        class_names: Mapping[int, str],
        config: Mapping[str, Any],
        sensor: Sensor | None = None,
        trained_on: str | None = None,
        held_out: str | None = None,
        training_pixels: NDArray[np.int64] | None = None,
        band_covariance: NDArray[np.float32] | None = None,
        landmarks: NDArray[np.float32] | None = None,
        signatures: NDArray[Any] | None = None,
    ) -> None:
        super().__init__()
        self.preprocessor = preprocessor
        self.network = network
        self.class_ids = tuple(int(value) for value in class_ids)
        self.class_names = {int(key): str(name) for key, name in class_names.items()}
        self.config = dict(config)
        self.sensor = sensor
        self.trained_on = trained_on
        self.held_out = held_out
        self.training_pixels = training_pixels
        self.band_covariance = band_covariance
        self.landmarks = landmarks
        self.signatures = signatures

    @property
    def input_shape(self) -> InputShape:
        """Channels, height and width of what ``forward`` takes."""
        if self.preprocessor is None:
            return self.network.input_shape
        side = self.network.input_shape[1] + 2 * self.preprocessor.margin
        return self.preprocessor.bands, side, side

    def forward(self, inputs: Tensor, labels: Tensor | None = None) -> Output:
        output = self.network(self.features(inputs), labels)
        if self.preprocessor is not None and output.reconstruction is not None:
            # The decoder rebuilds the middle of a patch; the smoothing's margin repeats its edge.
            middle = self.preprocessor.spectra(output.reconstruction)
            output.reconstruction = F.pad(middle, [self.preprocessor.margin] * 4, "replicate")
        return output

    def features(self, inputs: Tensor) -> Tensor:
        """Return what the network reads."""
        require_input_shape(inputs, self.input_shape)
        return inputs if self.preprocessor is None else self.preprocessor(inputs)


def save(classifier: Classifier, path: Path) -> None:
    """Write weights, preprocessing and config as one file."""
    tensors = prefixed("state", classifier.state_dict())
    for name in _ARRAYS:
        if (array := getattr(classifier, name)) is not None:
            tensors[name] = torch.from_numpy(array)
    header = {
        "config": classifier.config,
        "network_input_shape": classifier.network.input_shape,
        "class_ids": classifier.class_ids,
        "class_names": classifier.class_names,
        "sensor": asdict(classifier.sensor) if classifier.sensor else None,
        "trained_on": classifier.trained_on,
        "held_out": classifier.held_out,
    }
    write_tensors(path, tensors, header)


def load(run: StrPath, *, device: str = "cpu", backend: str = "auto") -> Classifier:
    """Load a run folder, or its ``model.safetensors``, as a module in evaluation mode."""
    path = model_file(run)
    place = choose_device(device)
    tensors, header = read_tensors(path)
    try:
        with own_randomness(torch.device("cpu")):
            classifier = _rebuild(header, path, backend)
        classifier.load_state_dict(under("state", tensors))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{path}: its weights and description do not fit the installed components ({cause}). "
            "Install the plugin versions that the run's config.yaml lists, or copy the file again."
        ) from error
    for name in tensors.keys() & _ARRAYS:
        setattr(classifier, name, tensors[name].numpy())
    return classifier.to(place).eval()


def model_file(run: StrPath) -> Path:
    """Return the model file that ``run`` is or holds."""
    path = user_path(run)
    if path.is_file():
        return path
    if (path / MODEL).is_file():
        return path / MODEL
    if (path / "config.yaml").is_file():
        raise InputError(f"{run}: this run is unfinished. Run: capsule-zoo train --resume {run}")
    cause = f"holds no {MODEL}" if path.is_dir() else "no such run"
    raise InputError(f"{run}: {cause}. Pass a folder that `capsule-zoo train` wrote.")


def _rebuild(header: Mapping[str, Any], path: Path, backend: str) -> Classifier:
    config = header["config"]
    # Predicting needs neither the data set's plugin nor the refiner's.
    needed = ("format_version", "providers", "preprocess", *MODEL_SECTIONS)
    sections = saved_sections({key: config[key] for key in needed if key in config}, path)
    sensor = Sensor(**header["sensor"]) if header["sensor"] else None
    data_kind = "image" if sensor is None else "scene"
    blueprint = Blueprint.from_sections(sections, data_kind=data_kind, backend=backend)
    channels, height, width = header["network_input_shape"]
    network = blueprint.for_restoring().build((channels, height, width), len(header["class_ids"]))
    preprocessor = None
    if sensor is not None:
        settings = settings_from(PreprocessSettings, "preprocess", sections["preprocess"])
        preprocessor = Preprocessor(sensor.bands, settings)
    return Classifier(
        network,
        preprocessor,
        class_ids=header["class_ids"],
        class_names=header["class_names"],
        config=config,
        sensor=sensor,
        trained_on=header["trained_on"],
        held_out=header.get("held_out"),
    )
