"""Small classifiers with closed-form fits, which can be cross-validated almost for free."""

import torch
from torch import Tensor
from torch.nn import functional as F

_CHUNK = 1024


def pool_classes(points: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the classes' means, and the covariance within them.

    The covariance is shrunk as in Ledoit and Wolf (2004), doi:10.1016/S0047-259X(03)00096-4.
    """
    points, members = points.double(), F.one_hot(labels, classes).double()
    sizes, (count, width) = members.sum(dim=0), points.shape
    means = members.T @ points / sizes.clamp(min=1)[:, None]
    residuals = points - means[labels]
    covariance = residuals.T @ residuals / count
    sphere = torch.eye(width, dtype=points.dtype) * (covariance.trace() / width + 1e-9)
    error = (residuals.square().sum(dim=1).square().mean() - covariance.square().sum()) / count
    shrinkage = (error / (covariance - sphere).square().sum()).clamp(1e-4, 1)
    return means, covariance.lerp(sphere, shrinkage)


def fit_discriminant(points: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the weights and biases of linear discriminant analysis."""
    means, covariance = pool_classes(points, labels, classes)
    weights = torch.linalg.solve(covariance, means.T)
    shares = labels.bincount(minlength=classes).double() / len(labels)
    biases = shares.log() - (means.T * weights).sum(dim=0) / 2
    return weights.float(), biases.float().clamp(min=-1e30)


class Discriminant:
    """Shrinkage LDA. ``held_out`` holds the training pixels' scores under each set of folds."""

    def __init__(self, points: Tensor, labels: Tensor, folds: Tensor) -> None:
        classes = int(labels.max()) + 1
        self.weights, self.biases = fit_discriminant(points, labels, classes)
        self.held_out = points.new_zeros(*folds.shape, classes)
        for scores, numbers in zip(self.held_out, folds, strict=True):
            for held in numbers == numbers.unique()[:, None]:
                weights, biases = fit_discriminant(points[~held], labels[~held], classes)
                scores[held] = points[held] @ weights + biases

    def __call__(self, points: Tensor) -> Tensor:
        return points @ self.weights + self.biases


class KernelRidge:
    """Kernel ridge regression on one-hot classes, with ``held_out`` as for ``Discriminant``.

    Args:
        power: 1 for a Laplacian kernel, 2 for a Gaussian one.
        ridge: Added to the kernel's diagonal.
        reach: If given, the last two columns are a row and a column, and pixels count as more
            alike when they are within about this distance.
    """

    def __init__(
        self,
        points: Tensor,
        labels: Tensor,
        folds: Tensor,
        *,
        power: int = 2,
        ridge: float = 0.01,
        reach: float = 0,
    ) -> None:
        self.points, self.power, self.reach = points, power, reach
        self.width = 2 * (points[:, :-2] if reach else points).var(dim=0).sum().sqrt() + 1e-9
        targets = F.one_hot(labels).double()
        kernel = self._kernel(points).double() + ridge * torch.eye(len(points))
        inverse = torch.linalg.inv(kernel)
        self.prior = targets.mean(dim=0).float()
        weights = inverse @ (targets - self.prior)
        self.weights, self.held_out = weights.float(), targets.repeat(len(folds), 1, 1).float()
        # The residuals of a fit without a fold follow from that fold's block of the inverse.
        for scores, numbers in zip(self.held_out, folds, strict=True):
            for held in numbers == numbers.unique()[:, None]:
                scores[held] -= torch.linalg.solve(inverse[held][:, held], weights[held]).float()

    def _kernel(self, points: Tensor) -> Tensor:
        spectral = slice(-2 if self.reach else None)
        distances = torch.cdist(points[:, spectral], self.points[:, spectral]).div_(self.width)
        kernel = distances.pow_(self.power).neg_().exp_()
        if self.reach:
            apart = torch.cdist(points[:, -2:].double(), self.points[:, -2:].double()).float()
            kernel *= apart.div_(-self.reach).exp_().add_(3).div_(4)
        return kernel

    def __call__(self, points: Tensor) -> Tensor:
        parts = [self._kernel(chunk) @ self.weights for chunk in points.split(_CHUNK)]
        return torch.cat(parts) + self.prior
