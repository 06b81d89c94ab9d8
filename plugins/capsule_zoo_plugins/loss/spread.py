from torch import Tensor

from capsule_zoo import Loss, Output
from capsule_zoo.functional import class_mask, widened


class SpreadLoss(Loss):
    """Push the target's score above every other by a margin that widens during training.

    ``L = sum_{k != t} max(0, m - (a_t - a_k))^2``, where ``m`` rises linearly. With several
    objects, the sum is over each present ``t`` and absent ``k``, weighed by ``y_t (1 - y_k)`` if
    the targets are soft. Hinton, Sabour and Frosst (2018), Matrix Capsules with EM Routing.

    Args:
        first_margin: The margin when training starts. A small one keeps capsules from dying early.
        last_margin: The margin when it ends.
    """

    def __init__(self, *, first_margin: float = 0.2, last_margin: float = 0.9) -> None:
        super().__init__()
        if not 0 < first_margin <= last_margin <= 1:
            raise ValueError(
                "it needs 0 < first_margin <= last_margin <= 1, "
                f"got {first_margin} and {last_margin}."
            )
        self.first_margin, self.last_margin = first_margin, last_margin

    def forward(self, output: Output, targets: Tensor, progress: float) -> Tensor:
        scores = widened(output.scores)
        margin = self.first_margin + (self.last_margin - self.first_margin) * progress
        present = class_mask(targets, scores.shape[1]).to(scores.dtype)
        most_objects = 1 if targets.ndim == 1 else min(targets.shape[1], scores.shape[1])
        shares, wanted = present.topk(most_objects)
        costs = (margin - scores.gather(1, wanted)[:, :, None] + scores[:, None]).relu().square()
        costs = costs.scatter(2, wanted[:, :, None], 0.0)
        return (shares[:, :, None] * costs * (1 - present[:, None])).sum(dim=(1, 2)).mean()
