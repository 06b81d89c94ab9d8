import csv
import json
import shlex
import shutil
import time

import numpy as np
import pytest
import yaml
from PIL import Image

import capsule_zoo as cz
from capsule_zoo import registry
from capsule_zoo._base.progress import silent
from capsule_zoo.workflows.compare.variants import Request, try_variants
from support.images import TINY_CNN
from support.scenes import make_scene, write_scene

SMALL = {
    "frontend": "conv",
    "epochs": 1,
    "options": {
        "frontend.channels": [8],
        "preprocess.components": 4,
        "preprocess.smoothing": [],
        "augment.min_epoch": 64,
        "model.primary_types": 2,
    },
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_scene(tmp_path_factory.mktemp("data") / "scene.h5", make_scene(noise=900))


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("comparison")
    vary = {"routing": ["dynamic", "uniform"]}
    return cz.compare(data, vary=vary, seeds=2, seed=4, split="random:20%", out=out, **SMALL)


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished.folder, tmp_path / "copy")


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/seed-*/*")}


def training_pixels(run):
    with np.load(run / "split.npz") as split:
        return split["train"].tobytes()


def scores(summary):
    return [variant["figures"]["overall_accuracy"]["values"] for variant in summary["variants"]]


def test_the_summary_is_made_of_the_runs_own_figures(finished):
    folder, summary = finished.folder, finished.summary
    assert json.loads((folder / "comparison.json").read_text()) == summary
    runs = [[folder / run["folder"] for run in v["runs"]] for v in summary["variants"]]
    metrics = [[json.loads((run / "metrics.json").read_text()) for run in row] for row in runs]
    assert [[m["seed"] for m in row] for row in metrics] == [[4, 5], [4, 5]]
    accuracy = np.array([[m["test"]["overall_accuracy"] for m in row] for row in metrics])
    assert scores(summary) == accuracy.tolist()
    first, second = summary["variants"]
    assert first["difference"] is None
    assert second["difference"]["mean"] == pytest.approx((accuracy[1] - accuracy[0]).mean())
    assert second["parameters"] == metrics[1][0]["parameters"]
    assert second["figures"]["coupling_entropy"]["mean"] == pytest.approx(1)
    assert "flip_rate" in first["figures"]
    splits = [[training_pixels(run) for run in row] for row in runs]
    assert splits[0] == splits[1]
    assert splits[0][0] != splits[0][1]


def test_a_run_is_the_one_that_train_makes(finished, data, tmp_path):
    cz.train(data, routing="uniform", seed=5, split="random:20%", out=tmp_path, **SMALL)
    alone, within = (cz.load(run) for run in (tmp_path, finished.folder / "routing-uniform/seed-5"))
    np.testing.assert_equal(
        *({k: v.numpy() for k, v in m.state_dict().items()} for m in (alone, within))
    )


def test_every_format_shows_the_same_figures(copied, finished, cli):
    figure = finished.summary["variants"][1]["figures"]["overall_accuracy"]
    cell = f"{100 * figure['mean']:.2f} ± {100 * figure['sd']:.2f}"
    assert cell in cli("compare", "--resume", copied).stdout
    assert f"| routing=uniform | {cell} |" in (copied / "comparison.md").read_text("utf-8")
    assert cell in (copied / "report.html").read_text("utf-8")
    _, row = csv.DictReader((copied / "comparison.csv").read_text().splitlines())
    assert (row["routing"], float(row["overall_accuracy_sd"])) == ("uniform", figure["sd"])


def test_its_own_command_finds_every_run_finished(copied, finished, cli):
    before = stamps(copied)
    result = cli(*shlex.split(finished.summary["command"])[1:], "--out", copied, "--json")
    assert json.loads(result.stdout)["variants"] == finished.summary["variants"]
    assert stamps(copied) == before


def test_an_interrupted_comparison_resumes_from_any_folder(finished, data, tmp_path, monkeypatch):
    def stop(stage, *_):
        if stage.startswith("Run 3/4") and stage.endswith("Mapping"):
            raise KeyboardInterrupt

    monkeypatch.chdir(data.parent)
    asked = {"vary": {"routing": ["dynamic", "uniform"]}, "seeds": 2, "seed": 4, **SMALL}
    with pytest.raises(KeyboardInterrupt, match="compare --resume"):
        cz.compare(data.name, split="random:20%", out=tmp_path, progress=stop, **asked)
    partial = json.loads((tmp_path / "comparison.json").read_text())
    assert scores(partial) == [[row[0], None] for row in scores(finished.summary)]
    kept = {path: stamp for path, stamp in stamps(tmp_path).items() if path.parent.name == "seed-4"}
    monkeypatch.chdir(tmp_path)
    assert scores(cz.compare(resume=tmp_path).summary) == scores(finished.summary)
    assert kept.items() <= stamps(tmp_path).items()


@pytest.mark.usefixtures("warm_python")
def test_a_failed_run_loses_no_other_and_is_tried_again(copied, finished, cli, monkeypatch):
    def fail(gradient):
        raise ZeroDivisionError("a | b")

    class Brittle(registry.load_component("routing", "uniform")):
        broken = True

        def forward(self, votes, inputs, compete):
            if self.broken and votes.requires_grad:
                votes.register_hook(fail)
            return super().forward(votes, inputs, compete)

    monkeypatch.setattr(registry, "_registered", {})
    cz.register("routing", "brittle", Brittle)
    vary = "routing=dynamic,brittle,learned"
    result = cli("compare", "--resume", copied, "--vary", vary, "--seeds", 1, "--json")
    assert result.exit_code == 1
    rows = json.loads(result.stdout)["variants"]
    assert [row["finished"] for row in rows] == [1, 0, 1]
    assert rows[1]["runs"][0]["error"] == "ZeroDivisionError: a | b"
    assert "Traceback" in (copied / "routing-brittle/seed-4/error.txt").read_text()
    assert r"a \| b" in (copied / "comparison.md").read_text("utf-8")
    Brittle.broken = False
    summary = cz.compare(resume=copied).summary
    assert summary["variants"][1]["finished"] == 1
    assert not list(copied.rglob("error.txt"))
    with pytest.raises(cz.InputError, match="this process alone"):
        cz.compare(resume=copied, devices=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [(("--epochs", 2), "train.epochs=1, not 2"), (("--split", "random:30%"), "split")],
)
def test_runs_made_with_other_options_are_never_mixed_in(copied, cli, change, message):
    before = stamps(copied), (copied / "request.json").read_text()
    result = cli("compare", "--resume", copied, *change)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert (stamps(copied), (copied / "request.json").read_text()) == before


def test_a_format_1_comparison_keeps_the_defaults_that_it_had(copied, finished):
    record = json.loads((copied / "request.json").read_text())
    del record["request"]["arguments"]["epochs"]  # As if one epoch had been the default.
    (copied / "request.json").write_text(json.dumps(record, indent=2))
    with pytest.raises(cz.InputError, match="train.epochs=1, not"):
        cz.compare(resume=copied)
    for path in copied.glob("*/*/config.yaml"):
        path.write_text(path.read_text().replace("format_version: 2", "format_version: 1"))
    assert scores(cz.compare(resume=copied).summary) == scores(finished.summary)
    with pytest.raises(cz.InputError, match="a new variant would not share"):
        cz.compare(resume=copied, vary={"routing": ["dynamic", "learned"]})


def test_force_discards_the_runs_and_nothing_else(copied, data):
    mine = copied / "routing-dynamic" / "seed-5" / "notes.txt"
    mine.write_text("mine")
    summary = cz.compare(data, seeds=1, out=copied, force=True, **SMALL).summary
    assert [(v["name"], v["finished"]) for v in summary["variants"]] == [("as given", 1)]
    assert list(copied.glob("routing-*/*/*")) == [mine]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--vary", "routing=dynamic,dinamic"), "With routing=dinamic: Unknown routing"),
        (("--vary", "routing=dynamic,uniform", "--set", "routing.iterations=2"), "iterations"),
        (("--vary", "routing.iterations=3,0"), "at least 1"),
        (("--vary", "squash=standard,layer-norm", "--loss", "margin"), "needs capsule lengths"),
        (("--vary", "split=random:10%,all"), "nothing to compare"),
        (("--seeds", 0), "--seeds"),
    ],
)
def test_a_bad_variant_is_refused_before_anything_is_written(
    data, tmp_path, cli, arguments, message
):
    result = cli(
        "compare", "--data", data, "--frontend", "conv", "--out", tmp_path / "o", *arguments
    )
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "o").exists()


def test_a_run_folder_is_not_written_over(finished, data):
    run = finished.folder / "routing-dynamic" / "seed-4"
    with pytest.raises(cz.InputError, match="holds a finished run"):
        cz.compare(data, out=run, **SMALL)
    with pytest.raises(cz.InputError, match="holds no comparison"):
        cz.compare(resume=run)


def test_files_of_one_name_in_two_folders_stay_two_variants(data, tmp_path):
    configs = [tmp_path / routing / "config.yaml" for routing in ("dynamic", "uniform")]
    for path in configs:
        path.parent.mkdir()
        path.write_text(f"routing: {path.parent.name}")
    cz.compare(data, vary={"config": configs}, seeds=1, out=tmp_path / "out", **SMALL)
    for name, row in (("comparison.md", "| {} |"), ("report.html", ">{}</th>")):
        text = (tmp_path / "out" / name).read_text("utf-8")
        assert all(row.format(f"config=config.yaml (variant {n})") in text for n in (1, 2))
        assert "compare with config=config.yaml (variant 1)" in text
        assert tmp_path.name not in text


def test_different_windows_get_the_same_blocks(data, tmp_path):
    vary = {"preprocess.window": [3, 5]}
    result = cz.compare(data, vary=vary, seeds=1, split="blocks:50%", out=tmp_path, **SMALL)
    narrow, wide = sorted(tmp_path.glob("*/seed-0"))
    assert result.summary["same_splits"]
    assert training_pixels(narrow) == training_pixels(wide)
    assert (
        yaml.safe_load((narrow / "config.yaml").read_text())["data"]["buffer"]
        == cz.load(wide).input_shape[1] // 2
    )


def test_models_that_would_resize_pictures_differently_get_the_same_ones(tmp_path):
    for number in range(10):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (400, 400), (25 * number, 0, 200)).save(
            tmp_path / f"{number % 2}/{number}.png"
        )
    request = Request(
        {"data": str(tmp_path), "batch_size": 2, **TINY_CNN}, {"frontend.stride": [1, 4]}
    )
    request.arguments["frontend"] = request.arguments["frontend"] | {"channels": [48]}
    variants = request.list_variants()
    alone = [try_variants([v], silent)[0].config["data"]["image_size"] for v in variants]
    together = try_variants(variants, silent)
    assert alone[0] != alone[1]
    assert [trial.config["data"]["image_size"] for trial in together] == [
        min(filter(None, alone))
    ] * 2
    assert together[0].split == together[1].split


def test_images_and_a_model_without_capsules(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(255, size=(20, 28, 28), dtype=np.uint8)
    np.savez(tmp_path / "images.npz", images=images, labels=np.arange(20) % 2)
    vary = {"model": ["efficient-capsnet", {"name": "baseline-cnn", "hidden": [8]}]}
    small = {"frontend": {"channels": [8, 8, 8, 16]}, "epochs": 1}
    result = cz.compare(tmp_path / "images.npz", vary=vary, seeds=1, out=tmp_path / "out", **small)
    found = [
        (v["finished"], "coupling_entropy" in v["figures"]) for v in result.summary["variants"]
    ]
    assert found == [(1, True), (1, False)]


def test_two_processes_share_out_the_runs(copied, finished, warm_python):
    shutil.rmtree(copied / "routing-uniform")
    own = set()

    def wait_for_the_other(stage, *_):
        if stage.startswith("Run"):
            own.add(stage.split()[1])
            deadline = time.monotonic() + 120
            while not any(copied.glob("routing-uniform/*")) and time.monotonic() < deadline:
                time.sleep(0.05)

    summary = cz.compare(resume=copied, devices=2, progress=wait_for_the_other).summary
    assert len(own) == 1
    np.testing.assert_allclose(scores(summary), scores(finished.summary), atol=0.01)
