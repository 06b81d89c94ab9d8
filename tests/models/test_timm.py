import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import capsule_zoo as cz
from capsule_zoo_plugins.frontend.timm import TimmFrontend
from support.images import stripes

TINY = "test_resnet"


@pytest.fixture
def weights(tmp_path):
    whole = timm.create_model(TINY).eval()
    save_file(whole.state_dict(), tmp_path / "weights.safetensors")
    return whole, tmp_path / "weights.safetensors"


@pytest.mark.parametrize("backbone", [TINY, "test_efficientnet", "test_byobnet"])
@pytest.mark.parametrize("stage", [0, 2])
def test_it_keeps_only_the_stages_up_to_the_cut(backbone, stage):
    frontend = TimmFrontend((7, 16, 32), backbone=backbone, stage=stage, zoom=1)
    features = frontend(torch.rand(2, 7, 16, 32))
    assert features.shape[2:] == (8 >> stage, 16 >> stage)
    features.sum().backward()
    assert all(parameter.grad is not None for parameter in frontend.parameters())


def test_given_weights_compute_what_the_whole_backbone_does(weights):
    whole, path = weights
    frontend = TimmFrontend((3, 64, 64), backbone=TINY, weights=str(path)).eval()
    mean, std = (torch.tensor(whole.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    images = torch.rand(2, 3, 64, 64)
    expected = whole.forward_intermediates((images - mean) / std, intermediates_only=True)[1]
    torch.testing.assert_close(frontend(images), expected)


def test_a_frozen_run_keeps_its_weights_and_loads_without_their_source(
    weights, tmp_path, monkeypatch
):
    (whole, path), labels = weights, np.arange(20) % 2
    np.savez(tmp_path / "images.npz", images=stripes(labels), labels=labels)
    frontend = {"name": "timm", "backbone": TINY, "weights": path, "pretrained": True}
    run = cz.train(
        tmp_path / "images.npz",
        model="efficient-capsnet",
        frontend=frontend | {"freeze": True},
        decoder="none",
        epochs=1,
        out=tmp_path / "run",
    )
    path.unlink()
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *a, **k: pytest.fail())
    loaded = cz.load(run.folder).network.frontend.backbone.state_dict()
    for name in ("layer1.0.conv1.weight", "bn1.running_mean"):
        assert torch.equal(loaded[name], whole.state_dict()[name])
    assert cz.evaluate(run.folder)["test"] == run.metrics["test"]


def test_a_tag_means_its_weights_which_offline_come_from_the_cache(weights, monkeypatch):
    (whole, path), tagged = weights, timm.list_pretrained(f"{TINY}.*")[0]
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *a: None)
    with pytest.raises(ValueError, match="CAPSULE_ZOO_OFFLINE forbids"):
        TimmFrontend((3, 64, 64), backbone=tagged)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *a: str(path))
    for pretrained in (None, False):
        frontend = TimmFrontend((3, 64, 64), backbone=tagged, pretrained=pretrained)
        is_loaded = all(
            torch.equal(value, whole.state_dict()[name])
            for name, value in frontend.backbone.named_parameters()
        )
        assert is_loaded == (pretrained is None)


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    monkeypatch.delenv("CAPSULE_ZOO_OFFLINE")
    with pytest.raises(cz.InputError, match="no route.*frontend.weights"):
        cz.create_model(
            "efficient-capsnet", frontend={"name": "timm", "backbone": TINY, "pretrained": True}
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet81"}, "Did you mean .*resnet18"),
        ({"backbone": "hf-hub:timm/resnet18"}, "no backbone"),
        ({"backbone": "test_vit"}, "not a convolutional backbone"),
        ({"stage": 5}, "stages 0 to 4"),
        ({"weights": "missing.safetensors"}, "is no file"),
        ({"weights": __file__}, "could not be loaded"),
        ({"zoom": 0}, "zoom >= 1"),
    ],
)
def test_a_backbone_that_cannot_work_is_refused(options, message):
    with pytest.raises(cz.InputError, match=message):
        cz.create_model("efficient-capsnet", frontend={"name": "timm", "backbone": TINY} | options)
