import numpy as np
from scipy import ndimage

from capsule_zoo import Refiner
from capsule_zoo.scenes import Scene
from capsule_zoo_plugins.refiner import Indices, Mask, Scores


class MajorityRefiner(Refiner):
    """Give each pixel the commonest class in the square around it.

    Every pixel with data votes for its best class, and a training pixel for its label, which it
    also keeps. The new score is ``(votes + own / 2) / (voters + 1 / 2)``, so the pixel's own
    scores settle a tie and nothing else. It reads no spectra, and erases what is thinner than
    half the square.

    Args:
        size: The side of the square, in pixels. Odd.
    """

    def __init__(self, *, size: int = 5) -> None:
        if size < 3 or size % 2 == 0:
            raise ValueError(f"size must be odd and at least 3, got {size}.")
        self.size = size

    def refine(self, scores: Scores, scene: Scene, pinned: Indices, valid: Mask) -> Scores:
        return self.by_tile(
            scores, self.size // 2, lambda at: self._vote(scores[at], pinned[at], valid[at])
        )

    def _vote(self, scores: Scores, pinned: Indices, valid: Mask) -> Scores:
        choice = np.where(pinned >= 0, pinned, scores.argmax(axis=-1))
        ballots = (choice[..., None] == np.arange(scores.shape[2])).astype(np.float32)
        size = [min(self.size, 2 * length + 1) for length in valid.shape]
        means = ndimage.uniform_filter(ballots * valid[..., None], (*size, 1), mode="constant")
        votes = np.rint(means * (size[0] * size[1]))
        shares = (votes + scores / 2) / (votes.sum(axis=-1, keepdims=True) + 0.5)
        return np.where(valid[..., None], np.where(pinned[..., None] >= 0, ballots, shares), 0)
