import json

import numpy as np
import pytest
import torch

import capsule_zoo as cz
from support.runs import train_quickly
from support.scenes import make_scene

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def plain_run(scene_file, tmp_path):
    """Each smoothing pass adds seconds to the export, and one shows that they convert."""
    options = {"preprocess.smoothing": [1], "routing.iterations": 2, "train.epochs": 1}
    return train_quickly(scene_file, tmp_path / "run", options).folder


@pytest.mark.parametrize(
    "run",
    [
        "plain_run",
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("scene_run", "image_run")),
    ],
)
def test_onnxruntime_gives_the_same_scores(run, request, cli, tmp_path):
    folder = request.getfixturevalue(run)
    assert cli("export", folder, "--out", tmp_path / "model.onnx").exit_code == 0
    model, session = cz.load(folder), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert cz.__path__[0].encode() not in (tmp_path / "model.onnx").read_bytes()
    (signature,) = session.get_inputs()
    assert (type(signature.shape[0]), tuple(signature.shape[1:])) == (str, model.input_shape)
    assert tuple(json.loads(session.get_modelmeta().custom_metadata_map["class_ids"])) == (
        model.class_ids
    )
    inputs, side = torch.rand(7, *model.input_shape), model.input_shape[1]
    if run != "image_run":
        cube = torch.from_numpy(make_scene(side, 7 * side).read().astype(np.float32))
        inputs = cube.unflatten(1, (7, side)).permute(1, 3, 0, 2).contiguous()
        inputs[1, :, 0, 0] = torch.nan
    for batch in (inputs[:1], inputs):
        scores = session.run(None, {signature.name: batch.numpy()})[0]
        np.testing.assert_allclose(scores, model(batch).scores.detach(), atol=1e-4, equal_nan=False)


@pytest.mark.exhaustive
def test_onnxruntime_loads_matrix_capsules_without_a_warning(tmp_path, capfd):
    model = cz.create_model("matrix-capsnet", layers=[{"kind": "conv", "types": 2}])
    cz.export_onnx(cz.save(model, tmp_path / "run"), tmp_path / "model.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert capfd.readouterr().err == ""


def test_routing_that_cannot_be_exported_is_refused_by_name(cli, tmp_path, own_registry):
    @cz.register("routing", "until-settled")
    class UntilSettled(cz.Routing):
        def forward(self, votes, inputs, compete):
            pose = votes.sum(dim=1)
            while pose.abs().max() > 0.01:
                pose = pose / 2
            return cz.Routed(pose, pose.norm(dim=-1))

    cli("build", "hybrid-capsnet", "--routing", "until-settled", "--out", tmp_path / "built")
    result = cli("export", tmp_path / "built", "--out", tmp_path / "model.onnx")
    assert result.exit_code == 2
    assert "the routing 'until-settled' cannot be exported" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["built"]


def test_layer_goes_through_torch_export():
    layer, poses = cz.DenseCapsules(5, 3, 2, 4), torch.randn(2, 5, 3)
    program = torch.export.export(layer, (poses,))
    torch.testing.assert_close(program.module()(poses).pose, layer(poses).pose)
