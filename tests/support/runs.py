"""Runs that take a second, and commands in processes of their own."""

import pkgutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from matplotlib.figure import Figure
from safetensors.torch import load_file

import capsule_zoo as cz
from capsule_zoo.maps.figure import save_figure

QUICK = {"train.epochs": 3, "train.batch_size": 32, "augment.min_epoch": 256}
SMALL_IMAGES = {
    "frontend.channels": "[8]",
    "model.primary_types": 2,
    "train.epochs": 2,
    "train.learning_rate": 0.01,
}
COMMAND = (sys.executable, "-m", "capsule_zoo_cli")


def _save_blank_figure(path, *_, **__):
    save_figure(Figure((0.1, 0.1)), path)


# These halve the time of a run on a tiny scene. They hold unless a test takes ``full_runs``.
LIGHT = {
    "capsule_zoo.evaluation.baselines.TREES": 3,
    "capsule_zoo.scenes.features.committee.MOST_PIXELS": 300,
    "capsule_zoo.maps.figure.save_map_figure": _save_blank_figure,
    "os.fsync": lambda handle: None,
}
FULL = {name: pkgutil.resolve_name(name) for name in LIGHT}


@contextmanager
def override(values):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setattr(name, value)
        yield


def train_quickly(data, out, options=None, **arguments):
    return cz.train(data, out=out, options=QUICK | (options or {}), **arguments)


def as_flags(options):
    return [word for key, value in options.items() for word in ("--set", f"{key}={value}")]


def weights(run):
    return load_file(run / "model.safetensors")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def start(*arguments, **how):
    words = [*COMMAND, *map(str, arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **how)


def wait_for(process, happened):
    """Return once ``happened()`` holds; fail with the process's own words if it ends first."""
    while not happened():
        try:
            process.wait(0.01)
        except subprocess.TimeoutExpired:
            continue
        raise AssertionError(f"it ended early: {process.communicate()}")
