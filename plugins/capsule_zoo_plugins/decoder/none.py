from torch import Tensor

from capsule_zoo import Decoder


class NoDecoder(Decoder):
    """No reconstruction: the classification loss alone trains the model."""

    def forward(self, poses: Tensor) -> None:
        return None
