"""The manual's code blocks, run as they are written."""

import re
import runpy
import shlex
import site
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio

from capsule_zoo import registry

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"(?:Replace `([^`]+)` with:\s+)?```(sh|python)\n(.*?)```", re.DOTALL)


@pytest.fixture
def follow(cli, tmp_path, monkeypatch, own_site, full_runs):
    """Do what a page says, in an empty folder, and return what its commands printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(program, *words):
        if program == "capsule-zoo":
            result = cli(*words)
            assert result.exit_code == 0, result.output
            return result.stdout
        if program == "pip":
            aside = ["--no-index", "--no-build-isolation", "--target", "installed"]
            subprocess.run([sys.executable, "-m", "pip", *words, *aside], check=True)
            site.addsitedir("installed")
            registry._installed.cache_clear()
        else:
            assert program == "python"
            runpy.run_path(ROOT / words[0], run_name="__main__")
        return ""

    def page(name):
        printed, names = "", {}
        for path, language, code in BLOCK.findall((ROOT / "docs" / name).read_text("utf-8")):
            if path:
                Path(path).write_text(code)
            elif language == "python":
                exec(code, names)
            else:
                for line in code.replace("\\\n", "").splitlines():
                    printed += run(*shlex.split(line))
        return printed

    return page


@pytest.mark.exhaustive
def test_researcher(follow):
    assert "the couplings' entropy" in follow("tutorial-researcher.md")
    histories = sorted(Path("runs/entropy").glob("*/seed-0/history.csv"))
    last = {
        path.parts[2][-1]: np.genfromtxt(path, delimiter=",", names=True)[-1] for path in histories
    }
    assert last["1"]["entropy"] < 0.9 * last["0"]["entropy"]
    assert list(Path("runs/entropy").glob("*/*/explain/couplings.png"))
    assert "sinkhorn" in Path("runs/table/table.tex").read_text("utf-8")


@pytest.mark.exhaustive
def test_analyst(follow):
    printed = follow("tutorial-analyst.md")
    with rasterio.open("truth.tif") as truth, rasterio.open("classes.tif") as classes:
        assert (classes.crs, classes.transform) == (truth.crs, truth.transform)
        hectares, names = np.bincount(truth.read(1).ravel()) * 0.04, truth.tags(1)
    table = printed[printed.index("Estimated area, ha") :]
    for key in range(1, len(hectares)):
        figures = re.search(rf"{names[f'CLASS_{key}']} +(\S+) ± (\S+)", table)
        # Twice the margin, so that no change to the model fails this by chance.
        assert abs(float(figures[1]) - hectares[key]) < 2 * float(figures[2]) < 30
        assert f"{figures[1]} ± {figures[2]}" in Path("accuracy.html").read_text("utf-8")
    assert float(re.search(r"Overall accuracy: (\S+)", printed)[1]) > 80


@pytest.mark.exhaustive
def test_from_python(follow, capsys):
    follow("python.md")
    scores = [float(word) for word in re.findall(r"0\.\d+|nan", capsys.readouterr().out)]
    module, estimator, *blocks = scores
    assert min(module, estimator) > 0.9
    # On new ground after one epoch. Always naming the largest class would score about 0.24.
    assert len(blocks) == 2 and min(blocks) > 0.4
