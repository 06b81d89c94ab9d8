import difflib
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsule_zoo import Frontend, InputShape

_SMALL_INPUT = 64


class TimmFrontend(Frontend):
    """Any convolutional backbone of timm, cut after a chosen stage, for any number of channels.

    With other than three channels, timm adapts a pretrained first convolution. A saved run holds
    every weight, and loads without a download. R. Wightman, PyTorch Image Models (2019).

    Args:
        backbone: A name in ``timm.list_models()``, perhaps with a tag: ``resnet18.a1_in1k``.
        stage: The last stage to keep, counted from 0. Each usually halves the height and width.
        pretrained: Start from the backbone's published weights, which timm downloads once. By
            default, if ``backbone`` has a tag, which is the name of such weights.
        weights: A file of the whole backbone's weights, to start from in place of the download.
        zoom: Enlarge the input this many times first. By default 2 if it is under 64 pixels.
        normalise: Scale inputs in [0, 1] by the mean and deviation that the backbone was made
            for. Off on scenes, whose features are standardised already.
        freeze: Keep the backbone's weights and batch statistics as they start.
    """

    restore_options = {"pretrained": False, "weights": None}
    scene_options = {"normalise": False}

    def __init__(
        self,
        input_shape: InputShape,
        *,
        backbone: str = "resnet18",
        stage: int = 1,
        pretrained: bool | None = None,
        weights: str | None = None,
        zoom: int | None = None,
        normalise: bool = True,
        freeze: bool = False,
    ) -> None:
        super().__init__(input_shape)
        if stage < 0 or (zoom is not None and zoom < 1):
            raise ValueError(f"it needs stage >= 0 and zoom >= 1, got {stage} and {zoom}.")
        if weights is not None and not Path(weights).expanduser().is_file():
            raise ValueError(f"weights: {weights} is no file. Check the path.")
        if pretrained is None:
            pretrained = "." in backbone
        channels = input_shape[0]
        self.zoom = zoom or (2 if min(input_shape[1:]) < _SMALL_INPUT else 1)
        self.freeze = freeze
        # A dry run without storage has no use for the weights.
        load = (pretrained or weights is not None) and not torch.empty(0).is_meta
        self.backbone = _cut_backbone(backbone, stage, channels, load, weights)
        self.backbone.requires_grad_(not freeze)
        self.mean: Tensor
        self.std: Tensor
        published: Any = self.backbone.pretrained_cfg
        for name, neutral in (("mean", 0.0), ("std", 1.0)):
            values = torch.tensor(published[name] if normalise else [neutral])
            values = values if len(values) == channels else values.mean().repeat(channels)
            self.register_buffer(name, values[:, None, None].clone())
        self.train()

    def train(self, mode: bool = True) -> "TimmFrontend":
        super().train(mode)
        self.backbone.train(mode and not self.freeze)
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = (inputs - self.mean) / self.std
        if self.zoom > 1:
            inputs = F.interpolate(inputs, scale_factor=self.zoom, mode="bilinear")
        return self.backbone(inputs)[0]


def _cut_backbone(
    name: str, stage: int, channels: int, load: bool, weights: str | None
) -> nn.Module:
    import timm

    # This also refuses "hf-hub:" names, whose very architecture would be a download.
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), n=3)
        hint = f"Did you mean {' or '.join(nearest)}?" if nearest else "See timm.list_models()"
        raise ValueError(f"timm has no backbone '{name}'. {hint}")

    create: Any = partial(timm.create_model, name, features_only=True, in_chans=channels)
    try:
        whole = create()
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise ValueError(f"timm cannot cut '{name}' into stages ({error}).") from error
    reductions = [info["reduction"] for info in whole.feature_info.info]
    if len(set(reductions)) == 1 or getattr(whole, "output_fmt", "NCHW") != "NCHW":
        raise ValueError(f"'{name}' is not a convolutional backbone. Use one such as resnet18.")
    if stage >= len(reductions):
        raise ValueError(f"'{name}' has the stages 0 to {len(reductions) - 1}, and no {stage}.")
    options: dict[str, Any] = {"out_indices": (stage,), "pretrained": load}
    if hasattr(whole, "feature_hooks"):
        # The EfficientNet family's own wrapper would keep, and run, the later stages too.
        options["feature_cls"] = "getter"
    if load and weights is None and os.environ.get("CAPSULE_ZOO_OFFLINE", "0") not in ("", "0"):
        weights = _find_in_cache(name, whole.pretrained_cfg.get("hf_hub_id"))
    if weights is not None:
        options["pretrained_cfg_overlay"] = {"file": str(Path(weights).expanduser())}
    try:
        return create(**options)
    except Exception as error:  # The hub's client and the file readers have errors of many types.
        if not load:
            raise
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"the weights of '{name}' could not be loaded from {weights or 'the network'} "
            f"({cause}). Give a whole file of them as frontend.weights, or train from scratch"
        ) from error


def _find_in_cache(name: str, repository: str | None) -> str:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, "model.safetensors") if repository else None
    if not isinstance(path, str):
        raise ValueError(
            f"CAPSULE_ZOO_OFFLINE forbids downloading the weights of '{name}'. Unset it, or give a "
            "file of them as frontend.weights"
        )
    return path
