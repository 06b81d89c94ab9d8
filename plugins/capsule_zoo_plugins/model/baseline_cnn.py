from capsule_zoo import InputShape, Parts
from capsule_zoo_plugins.model._dense_head import DenseHeadModel


class BaselineCNN(DenseHeadModel):
    """Any front end followed by linear layers: the control that has no capsules.

    The defaults are the baseline of Sabour, Frosst and Hinton (2017), arXiv:1710.09829. The
    convolutions are padded, as only that gives the paper's 35.4 million weights. The paper's
    activation and dropout rate are unverified.

    Args:
        hidden: The widths of the hidden linear layers. An empty list leaves a linear head.
        dropout: The share of the last hidden layer that is dropped in training.
    """

    defaults = {"frontend": "conv", "loss": "cross-entropy"}
    presets = {
        "frontend": {"conv": {"channels": (256, 256, 128), "kernel_size": (5,), "padding": (2,)}}
    }
    preprocessing = {"window": 5}

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int,
        parts: Parts,
        *,
        hidden: tuple[int, ...] = (328, 192),
        dropout: float = 0.5,
    ) -> None:
        frontend, features = parts.build_frontend(input_shape)
        shares = [dropout * (layer == len(hidden) - 1) for layer in range(len(hidden))]
        super().__init__(input_shape, num_classes, parts, frontend, features, hidden, shares)

    @classmethod
    def recipe(cls, samples: int, classes: int) -> dict[str, dict[str, object]]:
        return {
            "train": {"epochs": 10, "batch_size": 128 if samples > 10_000 else 32},
            "image_augment": {"shift": 2},
        }
