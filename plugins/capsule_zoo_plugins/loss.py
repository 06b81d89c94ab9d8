"""The built-in losses."""

from torch import Tensor
from torch.nn import functional as F

from capsule_zoo import Loss, Output
from capsule_zoo.functional import class_mask, margin_loss, spread_loss, widened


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
        return margin_loss(
            output.scores,
            targets,
            upper=self.upper,
            lower=self.lower,
            absent_weight=self.absent_weight,
            squared=self.squared,
        )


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
        margin = self.first_margin + (self.last_margin - self.first_margin) * progress
        return spread_loss(output.scores, targets, margin=margin)


class CrossEntropyLoss(Loss):
    """Softmax cross-entropy on the model's logits, or on the logarithms of its scores.

    ``L = -ln softmax(z)_t``. Where a model has no logits, ``z = ln a``, since lengths themselves
    span too little to make a softmax confident. Several objects share the target equally.

    Args:
        label_smoothing: The share of the target that is spread evenly over all classes.
    """

    def __init__(self, *, label_smoothing: float = 0.0) -> None:
        super().__init__()
        if not 0 <= label_smoothing < 1:
            raise ValueError(f"it needs 0 <= label_smoothing < 1, got {label_smoothing}.")
        self.label_smoothing = label_smoothing

    def forward(self, output: Output, targets: Tensor, progress: float) -> Tensor:
        if output.logits is None:
            logits = (widened(output.scores) + 1e-8).log()
        else:
            logits = widened(output.logits)
        present = class_mask(targets, logits.shape[1]).to(logits.dtype)
        shares = present / present.sum(dim=1, keepdim=True).clamp(min=1e-12)
        return F.cross_entropy(logits, shares, label_smoothing=self.label_smoothing)
