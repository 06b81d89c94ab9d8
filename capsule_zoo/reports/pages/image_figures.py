"""The test images that a page shows: the model's worst mistakes and its narrowest successes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.text import class_name
from capsule_zoo.images import ImageSet
from capsule_zoo.reports.pages.rendering import inline_picture
from capsule_zoo.runs.classifier import Classifier

_LONGEST_SIDE = 112
_MISTAKES, _SUCCESSES = 24, 8


def lay_out_images(
    classifier: Classifier, images: ImageSet, scores: NDArray[Any]
) -> dict[str, Any]:
    """Return the accuracy's interval, and the cards of each gallery by its title."""
    from scipy.stats import binomtest

    truth = np.sort(images.labels.reshape(len(images), -1), axis=1)
    best = np.sort(np.argsort(-scores, axis=1, kind="stable")[:, : truth.shape[1]], axis=1)
    wrong = (best != truth).any(axis=1)
    others = scores.copy()
    np.put_along_axis(others, truth, 0, axis=1)
    lead = np.take_along_axis(scores, truth, axis=1).min(axis=1) - others.max(axis=1)
    order = np.argsort(lead, kind="stable")
    step = math.ceil(max(images.images.shape[2:]) / _LONGEST_SIDE)
    names = np.array([class_name(key, classifier.class_names) for key in classifier.class_ids])

    def card(index: int) -> dict[str, Any]:
        picture = as_rgb(images.images[index, :, ::step, ::step])
        return {
            "source": inline_picture(np.rint(255 * picture), lossy=step > 1),
            "index": index,
            "name": images.names[index] if images.names else f"Test image {index}",
            "truth": " + ".join(names[truth[index]]),
            "mistaken_for": " + ".join(names[best[index]]) if wrong[index] else None,
        }

    galleries = {
        "Worst mistakes": [card(index) for index in order[wrong[order]][:_MISTAKES]],
        "Narrowest successes": [card(index) for index in order[~wrong[order]][:_SUCCESSES]],
    }
    interval = binomtest(int((~wrong).sum()), len(wrong)).proportion_ci(method="wilson")
    return {"galleries": galleries, "interval": interval}


def as_rgb(image: NDArray[Any]) -> NDArray[Any]:
    """Turn (channels, rows, cols) into (rows, cols, 3) in [0, 1]; grey if it has under three."""
    unit = image / 255 if image.dtype == np.uint8 else image.clip(0, 1)
    return np.moveaxis(unit[[0, 1, 2] if len(unit) >= 3 else [0, 0, 0]], 0, -1)
