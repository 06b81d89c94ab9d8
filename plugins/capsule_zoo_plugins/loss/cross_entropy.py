from torch import Tensor
from torch.nn import functional as F

from capsule_zoo import Loss, Output
from capsule_zoo.functional import class_mask, widened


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
