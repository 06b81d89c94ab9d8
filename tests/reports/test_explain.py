"""``explain`` as a command and from Python."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

import capsule_zoo as cz
from capsule_zoo.reports.explain import open_subject
from support.scenes import make_scene, write_scene

PICTURES = ["reconstructions", "perturbations", "couplings", "votes", "band-importance"]


def test_a_scene_gets_every_picture(cli, explained_scene, tmp_path):
    result = cli("explain", explained_scene.folder, "--out", tmp_path, "--json")
    assert result.exit_code == 0
    paths = {name: str(tmp_path / f"{name}.png") for name in PICTURES}
    assert json.loads(result.stdout) == {"written": paths, "skipped": {}}
    for path in paths.values():
        assert np.asarray(Image.open(path).convert("L")).std() > 10


def test_images_get_a_reason_for_the_missing_picture(cli, explained_images, tmp_path):
    run = shutil.copytree(explained_images.folder, tmp_path / "run")
    result = cli("explain", run)
    assert sorted(path.stem for path in (run / "explain").iterdir()) == sorted(PICTURES[:4])
    assert "No band-importance: The model was trained on images" in result.stdout


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("name", ["couplings", "votes"])
def test_names_stay_text_wherever_a_figure_is_rendered(explained_scene, name):
    figure = getattr(cz.reports, f"plot_{name}")(explained_scene.folder, samples=[(3, 12)])
    assert isinstance(figure, Figure) and figure.canvas.manager is None
    with rc_context({"text.parse_math": True}):
        figure.savefig(io.BytesIO(), dpi=30)  # As mathematics, the name would not parse.
    assert any(r"$\x$" in text.get_text() for text in figure.findobj(Text))


@pytest.mark.parametrize("name", ["reconstructions", "perturbations"])
def test_the_functions_return_figures(explained_images, name):
    figure = getattr(cz.reports, f"plot_{name}")(explained_images.folder, samples=[4])
    assert any("image 4" in text.get_text() for text in figure.findobj(Text))


def test_the_default_samples_are_one_test_pixel_of_each_class(explained_scene):
    subject = open_subject(explained_scene.folder)
    assert subject.truths == [[1], [2], [5], [9]]
    assert np.load(explained_scene.folder / "split.npz")["test"][*np.transpose(subject.pool)].all()
    middle, (row, col) = subject.inputs.shape[2] // 2, subject.pool[0]
    np.testing.assert_array_equal(
        subject.inputs[0, :, middle, middle], subject.scene.cube[row, col, :]
    )


def test_other_data_needs_no_labels(explained_scene, explained_images, tmp_path):
    scene = make_scene(seed=1, labels=None, class_names={}, nodata=9)
    cube = scene.read().copy()
    cube[2:] = 9
    other = write_scene(tmp_path / "other.h5", replace(scene, cube=cube))
    subject = open_subject(explained_scene.folder, other)
    assert len(subject.pool) == 2 * 31 and subject.truths == [[]] * 10
    figure = cz.reports.plot_band_importance(explained_scene.folder, other)
    assert figure.axes[1].get_xlabel() == "wavelength (nm)"
    np.savez(tmp_path / "new.npz", images=np.full((5, 9, 12, 3), 200, np.uint8))
    assert open_subject(explained_images.folder, tmp_path / "new.npz").truths == [[]] * 5


@pytest.mark.parametrize(
    ("run", "arguments", "message"),
    [
        ("scene", ["--sample", "5"], "ROW,COL, from 0,0 to 23,30"),
        ("scene", ["--sample", "24,0"], "ROW,COL"),
        ("scene", ["--sample", "-1,0"], "ROW,COL"),
        ("scene", ["--sample", "0,0"], "no data there"),
        ("scene", ["--sample", "1,1"] * 11, "10 at most"),
        ("scene", ["--only", "vote"], "Did you mean 'votes'?"),
        ("images", ["--sample", "12"], "from 0 to 11"),
        ("images", ["--sample", "cat"], "from 0 to 11"),
        ("images", ["--only", "band-importance"], "no spectrum"),
    ],
)
def test_bad_requests_write_nothing(cli, request, tmp_path, run, arguments, message):
    folder = request.getfixturevalue(f"explained_{run}").folder
    result = cli("explain", folder, "--out", tmp_path / "out", *arguments)
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "out").exists()
