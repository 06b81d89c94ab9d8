"""Classes for a scene's unlabelled pixels, for the network to learn from.

A network cannot tell from five labels a class which spatial scale to trust. A committee of small
classifiers can, by cross-validation, and the network learns it from their answers.
"""

from dataclasses import dataclass

import numpy as np
import torch

from capsule_zoo.scenes.features.committee import Pixels, UnreadPixels, list_members, vote
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import Preprocessor
from capsule_zoo.scenes.features.spectra import shuffle_blocks
from capsule_zoo.scenes.inference import tile_side
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.stratified import Mask

MOST_TAUGHT = 20_000
MOST_TILES = 8


@dataclass(frozen=True)
class Lesson:
    """How many pixels were taught, and the weight of each scale by its smoothing's reach."""

    taught_pixels: int
    scale_reaches: list[int]
    scale_weights: list[float]

    def describe(self) -> str:
        """Return it as a sentence."""
        shares = ", ".join(
            f"{weight:.0%} on " + (f"smoothing over {reach} pixels" if reach else "single pixels")
            for reach, weight in zip(self.scale_reaches, self.scale_weights, strict=True)
        )
        return (
            f"Cross-validation on the training labels put {shares}; the network also learns from "
            f"{self.taught_pixels:,} other pixels that were classified this way."
        )


def choose_unlabelled(scene: Scene, train: Mask, seed: int, most: int | None = None) -> Mask:
    """Mark random pixels that have data and do not train, in a bounded number of tiles."""
    rng = np.random.default_rng(seed)
    chosen, tiles = np.zeros_like(train), 0
    for tile in shuffle_blocks(train, tile_side(scene), rng):
        chosen[tile] = scene.valid(scene.read(*tile)) & ~train[tile]
        tiles += bool(chosen[tile].any())
        if tiles == MOST_TILES:
            break
    chosen[chosen] = rng.permutation(int(chosen.sum())) < (most or MOST_TAUGHT)
    return chosen


def teach_patches(patches: ScenePatches, preprocessor: Preprocessor, seed: int) -> Lesson:
    """Give classes to the unlabelled pixels among ``patches``."""
    settings, count = preprocessor.settings, len(patches)
    members = list(list_members(preprocessor, len(settings.kept_passes)))
    known = UnreadPixels(patches.read_centres, patches.places[:count])
    others = torch.arange(count, len(patches.places))
    asked = Pixels(patches.read_centres(others), patches.places[others])
    verdict = vote(members, known, patches.labels, asked, seed)
    patches.adopt_verdict(verdict)
    shares = torch.tensor([member.scale for member in members]).bincount(verdict.weights).flip(0)
    reaches = [sum(settings.smoothing[:passes]) for passes in settings.kept_passes]
    return Lesson(
        len(verdict.probabilities), reaches, [round(share, 2) for share in shares.tolist()]
    )
