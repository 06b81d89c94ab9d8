import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo import Squash
from capsule_zoo.functional import widened


class LayerNormSquash(Squash):
    """Standardise each pose over its components, then scale and shift it by learned vectors.

    ``v = gamma (s - mean) / sqrt(var + 1e-5) + beta``. Lengths stay near ``sqrt(D)``, so it needs
    the ``cross-entropy`` loss. Tsai et al. (2020), arXiv:2002.04764.
    """

    bounded = False

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.weight = nn.Parameter(torch.ones(dim))
        self.bias = nn.Parameter(torch.zeros(dim))

    def forward(self, poses: Tensor) -> Tensor:
        standardised = F.layer_norm(widened(poses), (self.dim,))
        return (standardised * self.weight + self.bias).to(poses.dtype)
