"""The options of the training loop."""

from dataclasses import dataclass
from typing import Literal

from capsule_zoo._base.errors import InputError


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The ``train`` section of a config. A model's recipe changes these defaults.

    Args:
        seed: Seeds the split, the weights, the order and the augmentation.
        init: A run whose model and weights to start from, or "pretrained" for the model's own.
        epochs: Passes over the training set.
        batch_size: Samples per step, over all processes together.
        learning_rate: AdamW's step size, at its peak.
        weight_decay: AdamW's decoupled decay, on weights of two or more axes.
        schedule: "one-cycle" warms up, then falls along a cosine to zero. "exponential"
            multiplies the rate by ``decay`` over each epoch. "constant" holds it.
        warmup: The share of training over which "one-cycle" rises.
        decay: The factor of "exponential".
        clip: The largest gradient norm, or 0 for no limit.
        average: The last share of training over which the weights are averaged, or 0.
        reconstruction_weight: The weight of the decoder's summed squared error.
        patience: With a validation set, stop after this many epochs without a better one;
            0 trains to the end. The best epoch's weights are kept either way.
        device: "auto" takes CUDA where there is one.
        backend: Where the routing runs.
        precision: The type that the forward pass computes in, under autocast.
        compile: Whether to train through ``torch.compile``.
        tensorboard: Whether to write TensorBoard logs into the run folder.
    """

    seed: int = 0
    init: str | None = None
    epochs: int = 10
    batch_size: int = 128
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    schedule: Literal["one-cycle", "exponential", "constant"] = "one-cycle"
    warmup: float = 0.15
    decay: float = 0.9
    clip: float = 0.0
    average: float = 0.0
    reconstruction_weight: float = 0.0005
    patience: int = 0
    device: str = "auto"
    backend: Literal["auto", "reference", "torch", "native", "triton"] = "auto"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    tensorboard: bool = False

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate", "decay"):
            self._require(name, getattr(self, name) > 0, "above 0")
        for name in ("weight_decay", "clip", "reconstruction_weight", "patience"):
            self._require(name, getattr(self, name) >= 0, "at least 0")
        for name in ("warmup", "decay", "average"):
            self._require(name, 0 <= getattr(self, name) <= 1, "between 0 and 1")
        self._require("seed", 0 <= self.seed < 2**32, "between 0 and 4294967295")

    def _require(self, name: str, holds: bool, allowed: str) -> None:
        if not holds:
            raise InputError(f"train.{name} must be {allowed}, but got {getattr(self, name)}.")
