from torch import Tensor

from capsule_zoo import Loss, Output
from capsule_zoo.functional import class_mask, widened


class MarginLoss(Loss):
    """Push the capsules of present classes above one length, and all others below another.

    ``L = sum_k y_k max(0, upper - a_k)^2 + absent_weight (1 - y_k) max(0, a_k - lower)^2``, where
    ``y_k`` is 1 for each class present. Eq. 4 of Sabour, Frosst and Hinton (2017),
    arXiv:1710.09829.

    Args:
        upper: The length that a present class should reach.
        lower: The length that an absent class should stay under.
        absent_weight: The weight of absent classes.
        squared: False drops both squares.
    """

    needs_lengths = True

    def __init__(
        self,
        *,
        upper: float = 0.9,
        lower: float = 0.1,
        absent_weight: float = 0.5,
        squared: bool = True,
    ) -> None:
        super().__init__()
        if not 0 <= lower < upper <= 1:
            raise ValueError(f"it needs 0 <= lower < upper <= 1, got {lower} and {upper}.")
        if absent_weight < 0:
            raise ValueError(f"absent_weight must be at least 0, got {absent_weight}.")
        self.upper, self.lower = upper, lower
        self.absent_weight, self.squared = absent_weight, squared

    def forward(self, output: Output, targets: Tensor, progress: float) -> Tensor:
        scores = widened(output.scores)
        present = class_mask(targets, scores.shape[1]).to(scores.dtype)
        power = 2 if self.squared else 1
        too_short = (self.upper - scores).relu() ** power
        too_long = (scores - self.lower).relu() ** power
        costs = present * too_short + self.absent_weight * (1 - present) * too_long
        return costs.sum(dim=1).mean()
