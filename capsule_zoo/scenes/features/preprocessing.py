"""From a cube's stored values to the features that a network reads."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo.kernels.arithmetic import full_float32
from capsule_zoo.scenes.features import spectra
from capsule_zoo.scenes.features.smoothing import blur, crop, smooth
from capsule_zoo.scenes.scene import Scene

REDUCTIONS = ("pca", "mnf", "mnf+pca", "none")
EDGE_COMPONENTS = 10
# Detail is noisier than the fully smoothed components, and would drown them at full size.
DETAIL_SCALE = 0.5
# A small sample understates how far ordinary pixels reach, in standard deviations.
LEAST_LONGEST = 4.0
# Added before the logarithm. Ordinary ground has a roughness near 1.
LEAST_ROUGHNESS = 0.02
FLOAT32_EXTREME = float(np.finfo(np.float32).max) * (1 - 1e-3)


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings:
    """How spectra are prepared for the network.

    Args:
        window: The side of the square of features that the network reads. Odd.
        reduction: ``pca`` for whitened principal components, ``mnf`` for whitened components
            ordered by signal to noise, ``mnf+pca`` for two thirds of those and then the principal
            components of what they leave, or ``none`` for the standardised bands.
        components: How many components to keep, at most.
        smoothing: The dilation of each edge-aware smoothing pass; empty for none. Their sum is
            how far the smoothing reaches, in pixels.
        edge_scale: The spectral distance at which a neighbour's weight in the smoothing falls
            to 1/e, in units of the median distance between adjacent pixels.
        scales: The numbers of passes after which a copy of the components is kept, where 0 is
            the pixel's own spectrum. The result of the last pass is always kept.
        texture: For how many leading components each scale also holds the local roughness.
        detail: How many leading components to keep once more, at half size, as the first of
            several passes leaves them.
        inductive: Fit on the training pixels alone, not on a sample of the whole scene.
    """

    window: int = 11
    reduction: str = "pca"
    components: int = 30
    smoothing: tuple[int, ...] = ()
    edge_scale: float = 1.0
    scales: tuple[int, ...] = ()
    texture: int = 0
    detail: int = 0
    inductive: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "smoothing", tuple(self.smoothing))
        object.__setattr__(self, "scales", tuple(self.scales))
        if self.window < 1 or self.window % 2 == 0:
            raise InputError(
                f"preprocess.window must be odd and positive, so that a patch has a centre; "
                f"got {self.window}."
            )
        if self.reduction not in REDUCTIONS:
            raise InputError(
                f"preprocess.reduction '{self.reduction}' is unknown. "
                + choices(self.reduction, REDUCTIONS)
            )
        if self.components < 1:
            raise InputError(f"preprocess.components must be at least 1, got {self.components}.")
        for name in ("scales", "texture", "detail"):
            if np.any(np.less(value := getattr(self, name), 0)):
                raise InputError(f"preprocess.{name} must be at least 0, got {value}.")
        if any(step < 1 for step in self.smoothing):
            raise InputError(
                f"preprocess.smoothing lists dilations of at least 1, got {list(self.smoothing)}. "
                "Give [] for no smoothing."
            )
        if not 0 < self.edge_scale < math.inf:
            raise InputError(f"preprocess.edge_scale must be positive, got {self.edge_scale}.")

    @property
    def kept_passes(self) -> list[int]:
        """After how many passes each scale is taken, the finest first."""
        last = len(self.smoothing)
        return sorted({last, *(passes for passes in self.scales if passes < last)})

    @property
    def margin(self) -> int:
        """How many pixels away a pixel's features look."""
        return sum(self.smoothing) + bool(self.texture)

    @property
    def span(self) -> int:
        """The side of the square of pixels that decides one pixel's class."""
        return self.window + 2 * self.margin


class Preprocessor(nn.Module):
    """Reduce and smooth stored values. The shapes of its state depend on the arguments alone.

    Attributes:
        features: The number of channels that it returns: for each scale, the widest first, the
            components and their texture; then any detail.
        components: How many components a scale has.
        texture: For how many of them it has the roughness.
        margin: The pixels that it drops from each side of its input.
    """

    used: Tensor
    mean: Tensor
    projection: Tensor
    edge_gain: Tensor
    longest: Tensor
    nodata: Tensor
    noise: Tensor
    loadings: Tensor

    def __init__(self, bands: int, settings: PreprocessSettings) -> None:
        super().__init__()
        self.bands = bands
        self.settings = settings
        self.components = bands if settings.reduction == "none" else min(bands, settings.components)
        detail = min(self.components, settings.detail) if len(settings.smoothing) > 1 else 0
        guides = bands if settings.reduction == "none" else min(self.components, EDGE_COMPONENTS)
        self.texture = min(guides, settings.texture)
        self.features = len(settings.kept_passes) * (self.components + self.texture) + detail
        self.margin = settings.margin
        self.register_buffer("used", torch.ones(bands, dtype=torch.bool))
        self.register_buffer("mean", torch.zeros(bands))
        self.register_buffer("projection", torch.eye(bands, self.components + detail))
        self.register_buffer("edge_gain", torch.ones(guides))
        # The length to which a pixel's components are cut back.
        self.register_buffer("longest", torch.tensor(math.inf))
        # The closed range of values that mean no data; empty until fitted.
        self.register_buffer("nodata", torch.tensor([1.0, -1.0]))
        # For the teacher: how much neighbours differ in each component, and the standardised
        # spectrum that one unit of it stands for.
        self.register_buffer("noise", torch.ones(self.components), persistent=False)
        self.register_buffer("loadings", torch.eye(self.components, bands), persistent=False)

    def fit(self, scene: Scene, sample: spectra.Sample) -> "Preprocessor":
        """Fit to spectra that have the bands of ``scene``. Bad and constant bands stay out."""
        settings = self.settings
        used = scene.usable_bands & (sample.spectra != sample.spectra[0]).any(axis=0)
        if not used.any():
            raise InputError(
                f"{scene.source}: all {len(sample.spectra)} sampled pixels have the same "
                "spectrum, so there is nothing to learn from. Check the cube with "
                "`capsule-zoo inspect`."
            )
        standard = sample.spectra[:, used].astype(np.float64)
        mean, spread = standard.mean(axis=0), standard.std(axis=0)
        standard -= mean
        standard /= spread
        if settings.reduction == "none":
            axes = np.eye(self.bands)[used]
        elif settings.reduction == "pca":
            axes = spectra.principal_axes(standard)
        else:
            axes = spectra.smoothest_axes(standard, sample, self.components)
        if settings.reduction == "mnf+pca" and axes.shape[1] > self.components:
            axes = spectra.widest_after(standard, axes, math.ceil(self.components * 2 / 3))
        axes = axes[:, : self.components]
        axes = np.pad(axes, ((0, 0), (0, self.components - axes.shape[1])))
        components = standard @ axes
        detail = self.projection.shape[1] - self.components
        axes = np.hstack([axes, DETAIL_SCALE * axes[:, :detail]])
        gain = spectra.edge_gain(components[:, : len(self.edge_gain)], sample)
        longest = np.linalg.norm(components, axis=1).max()

        self.used.copy_(torch.from_numpy(used))
        self.mean.zero_()[self.used] = self.mean.new_tensor(mean)
        self.projection.zero_()[self.used] = self.mean.new_tensor(axes / spread[:, None])
        self.edge_gain.copy_(torch.from_numpy(gain / settings.edge_scale))
        self.longest.fill_(max(longest, LEAST_LONGEST * math.sqrt(self.components)))
        self.nodata.copy_(torch.tensor(_nodata_range(scene.nodata)))
        self.noise.copy_(torch.from_numpy(spectra.noise(components, sample)))
        loadings = np.linalg.pinv(components.T @ components) @ (components.T @ standard)
        self.loadings.zero_()[:, self.used] = self.mean.new_tensor(loadings)
        return self

    def present(self, stored: Tensor) -> Tensor:
        """Return which pixels of (..., bands) have data, as (..., 1). See ``Scene.valid``."""
        low, high = self.nodata[0], self.nodata[1]
        marked = (stored >= low) & (stored <= high)
        zero_marks = (low == 0) & (high == 0)
        gaps = ~torch.isfinite(stored) | (marked & ~zero_marks)
        has_gap = (gaps & self.used).any(dim=-1, keepdim=True)
        return ~has_gap & (~marked & self.used).any(dim=-1, keepdim=True)

    def forward(self, stored: Tensor) -> Tensor:
        """Map (batch, bands, H, W) to (batch, features, H - 2 margin, W - 2 margin).

        A pixel without data gets the features of the mean spectrum, and smooths no neighbour.
        """
        device = stored.device.type
        # Whitening magnifies differences between bands that TF32 or autocast would round away.
        can_autocast = device in ("cpu", "cuda")
        no_autocast = torch.autocast(device, enabled=False) if can_autocast else nullcontext()
        with no_autocast, full_float32():
            return self.smoothed(*self.project(stored.permute(0, 2, 3, 1).to(self.mean.dtype)))

    def reduce(self, spectra: Tensor) -> Tensor:
        """Map (..., bands) without gaps to (..., components and detail), before smoothing."""
        return (spectra - self.mean) @ self.projection

    def spectra(self, features: Tensor) -> Tensor:
        """Return (batch, bands, H, W) stored values that ``reduce`` maps to these components."""
        inverse = torch.linalg.pinv(self.projection[:, : self.components])
        components = features[:, : self.components].permute(0, 2, 3, 1).to(inverse.dtype)
        return (self.mean + components @ inverse).permute(0, 3, 1, 2)

    def project(self, stored: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``reduce`` and ``present`` of any stored values; zeros where there is no data."""
        has_data = self.present(stored)
        return self.reduce(torch.where(has_data & self.used, stored, self.mean)), has_data

    def smoothed(self, features: Tensor, has_data: Tensor) -> Tensor:
        """Finish ``forward`` from what ``project`` gives for (batch, H, W, bands)."""
        present = has_data.to(features.dtype)
        # A wild pixel keeps its direction, but weighs no more than the oddest one of the fit.
        length = torch.linalg.vector_norm(features[..., : self.components], dim=-1, keepdim=True)
        features = features / (length / self.longest).clamp(min=1)
        settings, rough = self.settings, None
        if self.texture:
            guide = features[..., : self.texture] * self.edge_gain[: self.texture]
            rough = len(self.edge_gain) * (crop(guide, 1) - blur(guide, present, 1)).square()
            features, present = crop(features, 1), crop(present, 1)
        kept: list[Tensor] = []
        for passes, step in enumerate((0, *settings.smoothing)):
            if step:
                features = smooth(features, present, self.edge_gain, step)
                rough = None if rough is None else blur(rough, present, step)
                present, kept = crop(present, step), [crop(each, step) for each in kept]
            if passes == 1:
                features, detail = features.tensor_split([self.components], dim=-1)
                kept += [detail] if detail.shape[-1] else []
            if passes in settings.kept_passes:
                texture = [] if rough is None else [(rough + LEAST_ROUGHNESS).log() / 2]
                kept = [features[..., : self.components], *texture, *kept]
        return (torch.cat(kept, dim=-1) * present).permute(0, 3, 1, 2)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.setdefault(f"{prefix}longest", torch.tensor(math.inf))  # Format 1 has none.
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{self.bands} bands to {self.features} features, margin={self.margin}"


def _nodata_range(nodata: float | None) -> tuple[float, float]:
    if nodata is None or not math.isfinite(nodata):
        return 1.0, -1.0
    if abs(nodata) < FLOAT32_EXTREME:
        return nodata, nodata
    # Headers round the extreme float32 in several ways.
    return (FLOAT32_EXTREME, math.inf) if nodata > 0 else (-math.inf, -FLOAT32_EXTREME)
