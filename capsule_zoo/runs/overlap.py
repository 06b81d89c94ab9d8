"""Which samples of other data a run was trained on."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo.images import ImageSet
from capsule_zoo.runs.saved import Classifier
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.transfer.recognition import (
    Mask,
    find_by_grain,
    find_by_ground,
    read_grain,
    thin_out,
)


def sign_pixels(classifier: Classifier, scene: Scene) -> NDArray[np.int8]:
    """Return the signatures of the training pixels of the classifier's own scene."""
    assert classifier.training_pixels is not None
    return read_grain(scene, _used_bands(classifier), thin_out(classifier.training_pixels[:, :2]))


def sign_images(images: ImageSet) -> NDArray[np.int64]:
    """Return a digest of each image at 8 bits, which is the same in any lossless format."""

    def digest(image: NDArray[Any]) -> bytes:
        levels = image if image.dtype == np.uint8 else np.rint(image * 255).astype(np.uint8)
        return hashlib.blake2b(levels.tobytes(), digest_size=8).digest()

    return np.frombuffer(b"".join(map(digest, images.images)), np.int64).copy()


def find_training_pixels(classifier: Classifier, scene: Scene, asked: Mask) -> Mask:
    """Return the ``asked`` pixels that were trained on, in a scene with the run's bands."""
    sensor, signatures = classifier.sensor, classifier.signatures
    if sensor is None or signatures is None or classifier.training_pixels is None:
        return np.zeros_like(asked)
    trained = classifier.training_pixels[:, :2]
    copied = find_by_grain(scene, _used_bands(classifier), asked, trained, signatures)
    if copied.any():
        return copied
    return find_by_ground(scene, asked, trained, sensor.crs, sensor.transform)


def _used_bands(classifier: Classifier) -> Mask:
    assert classifier.preprocessor is not None
    return np.asarray(classifier.preprocessor.used.cpu().numpy())
