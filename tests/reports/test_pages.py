"""What the pages hold, checked against the arrays that they were made from."""

import base64
import html
import io
import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

import capsule_zoo as cz
from capsule_zoo.evaluation.metrics import score
from capsule_zoo.images import ImageSet
from capsule_zoo.maps.colours import palette
from capsule_zoo.reports.bands import BandAxis
from capsule_zoo.reports.comparison import as_csv, write_comparison_report
from capsule_zoo.reports.pages import scene_figures as exhibits_module
from capsule_zoo.reports.pages.image_figures import lay_out_images
from capsule_zoo.reports.pages.rendering import Axis, Line, line_chart
from capsule_zoo.reports.pages.run import write_run_report
from capsule_zoo.reports.pages.scene_figures import choose_shown_pixels, lay_out_scene
from capsule_zoo.runs.mapping import SceneMap
from capsule_zoo.scenes.scene import Scene
from capsule_zoo.scenes.splits.split import Split
from capsule_zoo_cli.commands.runs import print_metrics
from support.scenes import make_scene


def lay_out(exhibits):
    return lay_out_scene(SimpleNamespace(colours={}, class_ids=()), **exhibits)


def decoded(source):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))


def exhibits_of(scene, predicted=None, *, tested=True):
    labelled, even = scene.labels > 0, np.indices(scene.labels.shape).sum(axis=0) % 2 == 0
    test = labelled & even & tested
    predicted = np.maximum(scene.labels, 1) if predicted is None else predicted
    confidence = np.random.default_rng(0).random(predicted.shape, np.float32)
    return {
        "scene": scene,
        "split": Split(labelled & ~test, np.zeros_like(test), test),
        "mapped": SceneMap(predicted, confidence, confidence, None, None, None),
    }


def page_of(path, run, exhibits):
    scene, test = exhibits["scene"], exhibits["split"].test
    metrics = {k: v for k, v in run.metrics.items() if k not in ("refined", "baselines", "leakage")}
    found = score(scene.labels[test], exhibits["mapped"].ids[test], scene.class_names)
    write_run_report(
        path,
        metrics=metrics | {"test": found if test.any() else None},
        history=[{"epoch": 1, "loss": 0.0, "train_accuracy": 1.0}],
        classifier=cz.load(run),
        exhibits=exhibits,
    )
    return path.read_text("utf-8")


def test_maps_show_the_right_pixels_in_the_legends_colours():
    scene = make_scene()
    predicted = np.maximum(scene.labels, 1)
    predicted[2, 4] = predicted[2, 5] = 9  # A test pixel and a training pixel.
    given = exhibits_of(scene, predicted)
    found = lay_out(given)
    panels = {name: decoded(source) for name, source in found["pictures"].items()}
    for key, colour in palette([1, 2, 5, 9]).items():
        assert bytes.fromhex(found["colours"][key][1:]) == bytes(colour)
        np.testing.assert_array_equal((panels["labels"] == colour).all(-1), scene.labels == key)
        np.testing.assert_array_equal((panels["predicted"] == colour).all(-1), predicted == key)
    assert np.argwhere(panels["predicted_errors"][..., 1] == 0).tolist() == [[2, 4]]
    np.testing.assert_array_equal(panels["split"][..., 0] < 50, given["split"].train)


def test_spectra_and_false_colour_do_not_depend_on_the_strips(monkeypatch):
    scene = make_scene(noise=0, scale=0.5, offset=-10.0)
    monkeypatch.setattr(exhibits_module, "LONGEST_SIDE", 11)
    monkeypatch.setattr(exhibits_module, "line_chart", lambda lines: lines)
    whole = lay_out(exhibits_of(scene))
    monkeypatch.setattr(Scene, "strips", lambda _: (slice(r, r + 2) for r in range(0, 24, 2)))
    in_strips = lay_out(exhibits_of(scene))
    assert in_strips["pictures"] == whole["pictures"]
    assert {decoded(source).shape for source in whole["pictures"].values()} == {(8, 11, 3)}
    for key, line in zip((1, 2, 5, 9), in_strips["spectra"], strict=True):
        np.testing.assert_allclose(line.y, scene.cube[scene.labels == key][0] * 0.5 - 10)


def test_pixels_without_data_are_white_and_do_not_flatten_the_stretch():
    scene = make_scene()
    cube = scene.cube.astype(np.float32)
    cube[:, :5], scene.labels[:, :5] = -9999, 0
    found = lay_out(exhibits_of(replace(scene, cube=cube, nodata=-9999)))
    picture = decoded(found["pictures"]["false_colour"])
    assert (picture[:, :5] == 255).all()
    assert picture[:, 5:].min() == 0 and np.median(picture[:, 5:]) < 128


def test_a_large_noisy_scene_gives_a_small_page(explained_scene, tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 5, (40, 30)).repeat(40, axis=0).repeat(40, axis=1)
    scene = Scene(rng.integers(0, 255, (*labels.shape, 3), np.uint8), labels)
    page = page_of(tmp_path / "r.html", explained_scene, exhibits_of(scene))
    assert len(page) < 1_000_000
    assert "Each 3×3 cell" in page


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)), st.integers(1, 5))
def test_each_cell_is_shown_by_a_labelled_pixel_of_its_own(labelled, step):
    rows, cols = choose_shown_pixels(labelled, step)
    for down, across in np.ndindex(rows.shape):
        cell = labelled[down * step : (down + 1) * step, across * step : (across + 1) * step]
        assert (rows[down, across] // step, cols[down, across] // step) == (down, across)
        assert labelled[rows[down, across], cols[down, across]] == cell.any()


@pytest.mark.parametrize(("classes", "bands"), [(2, 1), (100, 5)])
def test_few_and_many_classes(explained_scene, tmp_path, classes, bands):
    scene = make_scene(9, 3 * classes, bands, range(1, classes + 1), wavelengths=None)
    page = page_of(tmp_path / "r.html", explained_scene, exhibits_of(scene))
    assert page.count(f"<title>crop {classes}</title>") == 1
    assert ('<img class="matrix"' in page) == (classes == 100)
    assert len(page) < 200_000


def test_a_run_without_a_test_set_claims_nothing(explained_scene, tmp_path):
    page = page_of(tmp_path / "r.html", explained_scene, exhibits_of(make_scene(), tested=False))
    assert "Not tested" in page and 'alt="Prediction"' in page
    assert "overall accuracy" not in page and "Errors" not in page and "Confusion" not in page


def test_the_matrix_and_the_command_are_the_runs_own(explained_scene):
    page = (explained_scene.folder / "report.html").read_text("utf-8")
    matrix = re.search(r'<table class="matrix">.*?</table>', page, re.S)[0]
    cells = [int(cell or 0) for cell in re.findall(r"<td[^>]*>(\d*)</td>", matrix)]
    assert cells == np.ravel(explained_scene.metrics["test"]["confusion"]).tolist()
    words = shlex.split(html.unescape(re.search(r'class="command">(.*?)</pre>', page)[1]))
    assert words[:2] == ["capsule-zoo", "train"]
    assert words[words.index("--data") + 1].endswith("<i>farm.h5")


def test_galleries_rank_images_that_show_two_objects():
    images = ImageSet(np.zeros((3, 2, 300, 5), np.uint8), [[2, 0], [0, 1], [1, 2]])
    scores = np.array([[0.9, 0.1, 0.8], [0.9, 0.4, 0.5], [0.9, 0.8, 0.1]])
    classifier = SimpleNamespace(colours={}, class_ids=(4, 5, 7), class_names={4: "a", 5: "b"})
    mistakes, successes = lay_out_images(classifier, images, scores)["galleries"].values()
    assert [(card["index"], card["truth"], card["mistaken_for"]) for card in mistakes] == [
        (2, "b + class 7", "a + b"),
        (1, "a + b", "a + class 7"),
    ]
    assert [card["index"] for card in successes] == [0]
    assert decoded(successes[0]["source"]).shape == (100, 2, 3)


def image_page(path, run, **changes):
    images = ImageSet(np.zeros((33, 1, 2, 2), np.uint8), [0] * 30 + [1] * 3)
    write_run_report(
        path,
        metrics=run.metrics | changes,
        history=[],
        classifier=cz.load(run),
        exhibits={"images": images, "scores": np.tile([0.9, 0.1], (33, 1))},
    )
    return path.read_text("utf-8")


def test_the_verdict_gives_wilsons_interval_and_names_barely_tested_classes(
    explained_images, tmp_path
):
    test = score([1] * 30 + [2] * 3, [1] * 33, {1: "maize", 2: "<oats>", 3: "rye"})
    page = image_page(tmp_path / "r.html", explained_images, test=test)
    assert re.findall("<li>(.*)</li>", page)[:3] == [
        "Not tested at all: rye.",
        "Tested on fewer than 20 samples: &lt;oats&gt;.",
        "Never recognised: &lt;oats&gt;.",
    ]
    assert "between 76.43% and 96.86%" in page and "commonest class scores 90.91%" in page


@pytest.mark.parametrize(("winner", "is_beaten"), [("lda", True), ("position_only", False)])
def test_page_and_terminal_show_every_baseline_and_say_when_one_wins(
    explained_images, tmp_path, capsys, winner, is_beaten
):
    truth = [1, 1, 2, 2]
    fair, perfect = score(truth, [1, 1, 2, 1]), score(truth, truth)
    changes = {"test": fair, "baselines": {"svm": fair, "unheard_of": fair, winner: perfect}}
    print_metrics(explained_images.metrics | changes)
    page = image_page(tmp_path / "r.html", explained_images, **changes)
    for text in (page, capsys.readouterr().out):
        assert all(title in text for title in ("Per-pixel SVM", "unheard_of"))
        assert ("does better" in text) == is_beaten
        assert ("Per-pixel LDA scores 100.0%, against 75.0%" in text) == is_beaten


@given(st.lists(st.floats(-1e9, 1e9, width=32) | st.just(np.nan), min_size=1), st.booleans())
def test_an_axis_holds_every_value_and_its_ticks_differ(values, whole):
    values = np.round(values, 0 if whole else 9)
    axis = Axis(values, whole=whole)
    places = axis.place(values)[np.isfinite(values)]
    assert ((places >= 0) & (places <= 100)).all()
    assert len({text for _, text in axis.ticks}) == len(axis.ticks) > 1


def test_lines_break_at_bad_bands_and_follow_the_wavelengths():
    wavelengths, good = np.array([500, 400, 600, 700, 800]), np.arange(5) != 2
    axis = BandAxis(make_scene(bands=5, wavelengths=wavelengths, good_bands=good))
    heights = axis.line(np.array([1, 0, 99, 3, 4]))
    chart = line_chart([Line("", axis.x, heights)])
    assert chart["lines"][0]["path"] == "M0 100h0L25 75M75 25h0L100 0"


def test_a_comparison_in_which_every_run_failed(comparison_summary, tmp_path):
    summary = comparison_summary | {"variants": comparison_summary["variants"][2:]}
    write_comparison_report(tmp_path / "r.html", summary)
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "went wrong" in page and "<svg" not in page


def test_a_varied_value_is_never_a_formula(comparison_summary):
    first = comparison_summary["variants"][0] | {"options": {"data": "=1+1.h5", "offset": "-0.5"}}
    assert ",'=1+1.h5,-0.5," in as_csv(comparison_summary | {"variants": [first]})
