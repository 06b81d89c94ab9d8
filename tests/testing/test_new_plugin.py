"""Plugin packages, written, installed by pip with no index, and used."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import capsule_zoo as cz
from capsule_zoo import registry
from capsule_zoo.testing import new_plugin
from support.runs import train_quickly
from support.scenes import make_scene, write_scene

EXAMPLE = Path(__file__).parents[2] / "plugins" / "example"
# pip would start two processes to build each package.
BUILD_WHEELS = """
import os, sys
from setuptools import build_meta
wheels, *packages = sys.argv[1:]
for package in packages:
    os.chdir(package)
    build_meta.build_wheel(wheels)
"""


def run_python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """A new package of each kind, and a copy of the example."""
    root = tmp_path_factory.mktemp("packages")
    leftovers = shutil.ignore_patterns("build", "*.egg-info")
    example = shutil.copytree(EXAMPLE, root / "example", ignore=leftovers)
    return [example, *(new_plugin(kind, "Fresh_2", root / kind) for kind in registry.KINDS)]


@pytest.fixture(scope="module")
def site(packages, tmp_path_factory):
    target, wheels = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("wheels")
    run_python("-c", BUILD_WHEELS, wheels, *packages[:-1])
    sources = [*wheels.iterdir(), packages[-1]]
    # Into a target, pip fetches every dependency afresh, so with no index any would be an error.
    offline = ("--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    run_python("-m", "pip", "--isolated", "install", *offline, "--target", target, *sources)
    return target


@pytest.fixture
def installed(site, own_site, monkeypatch):
    monkeypatch.syspath_prepend(site)


def test_the_tests_of_every_package_pass(packages, site, warm_python):
    environment = os.environ | {"PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    tests = [package / "tests" for package in packages]
    done = warm_python("-m", "pytest", "-q", *tests, cwd=packages[0].parent, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "12 passed" in done.stdout


@pytest.mark.parametrize("kind", registry.KINDS)
def test_a_new_plugin_is_listed_and_loads(cli, installed, kind):
    listed = {row["name"]: row for row in json.loads(cli("list", kind, "--json").stdout)[kind]}
    assert listed["fresh-2"]["provider"] == f"fresh-2-{kind}"
    assert listed["fresh-2"]["summary"].endswith(".")
    assert registry.load_component(kind, "fresh-2").__name__ == f"Fresh2{kind.capitalize()}"


def test_new_plugins_train_together_on_a_scene(installed, tmp_path):
    scene, path, labels = make_scene(), tmp_path / "scene.cube", tmp_path / "labels.npy"
    header = b"CUBE0001" + np.array(scene.shape, "<u4").tobytes()
    path.write_bytes(header + scene.cube.astype("<u2").tobytes())
    np.save(labels, scene.labels)
    kinds = ("frontend", "routing", "squash", "decoder", "loss", "refiner")
    parts = dict.fromkeys(kinds, "fresh-2")
    metrics = train_quickly(path, tmp_path / "run", labels=labels, **parts).metrics
    assert min(metrics[key]["overall_accuracy"] for key in ("test", "refined")) > 0.8


def test_the_new_model_learns_the_new_data_set(installed, tmp_path):
    result = cz.train("fresh-2", model="fresh-2", epochs=3, out=tmp_path / "run")
    assert result.metrics["test"]["overall_accuracy"] > 0.9


def test_the_example_trains_on_the_fused_kernel(installed, tmp_path):
    path = write_scene(tmp_path / "scene.h5")
    options = {"routing.temperature": 0.2}
    result = train_quickly(path, tmp_path / "run", options, routing="sharp", device="cpu")
    assert result.metrics["test"]["overall_accuracy"] > 0.9
    built_in = cz.DenseCapsules(2, 2, 2, 2)
    built_in(torch.ones(1, 2, 2))
    assert result.metrics["backend"] == built_in.backend_used != "reference"


def test_the_command_names_the_folder_and_the_next_step(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("new-plugin", "squash", "soft")
    assert (result.exit_code, result.stdout) == (0, "soft-squash\n")
    assert "pip install -e ./soft-squash" in result.stderr
    assert "class SoftSquash" in Path("soft-squash/soft_squash.py").read_text()


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("rooting", "mine", "Did you mean 'routing'?"),
        ("routing", "../mine", "cannot name a routing"),
        ("routing", "2fast", "cannot name a routing"),
        ("routing", "Dynamic", "already provides"),
        ("routing", "taken", "is in use"),
    ],
)
def test_a_refusal_writes_nothing(cli, tmp_path, monkeypatch, kind, name, message):
    monkeypatch.chdir(tmp_path)
    work = tmp_path / "taken-routing" / "taken_routing.py"
    work.parent.mkdir()
    work.write_text("mine")
    result = cli("new-plugin", kind, name)
    assert result.exit_code == 2
    assert message in result.stderr
    assert sorted(tmp_path.rglob("*")) == [work.parent, work]
    assert work.read_text() == "mine"
