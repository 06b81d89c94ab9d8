"""Fixtures for all tests. Imports are late, as xdist's controller loads this and runs none."""

import functools
import gc
import os
from pathlib import Path

import pytest


def pytest_configure(config):
    # Parallel workers already fill the cores, and idle threads would spin against each other.
    # NumPy's BLAS reads this only as it is imported, so the workers must start with it.
    if config.getoption("numprocesses", None):
        for library in ("OMP", "MKL", "OPENBLAS"):
            os.environ[f"{library}_NUM_THREADS"] = "1"
    # By default, the collector would go through all of torch's objects every few tests.
    gc.set_threshold(50_000)


def pytest_collection():
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=25,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # Side by side, these files go to one worker, which alone has to start a fork server.
    forking = {item.path for item in items if "warm_python" in item.fixturenames}
    items.sort(key=lambda item: item.path not in forking)
    gc.freeze()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAPSULE_ZOO_OFFLINE", "1")
        patch.setenv("CAPSULE_ZOO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _light_runs():
    from support.runs import LIGHT, override

    with override(LIGHT):
        yield


@pytest.fixture
def full_runs():
    """Runs as users get them, without the savings of ``support.runs.LIGHT``."""
    from support.runs import FULL, override

    with override(FULL):
        yield


@pytest.fixture
def warm_python(monkeypatch):
    """Run Python with torch imported already. The workers of ``--devices`` start that way too."""
    from support import warm

    monkeypatch.setattr("capsule_zoo.training.launch.subprocess", warm)
    return warm.run_python


@pytest.fixture(scope="session")
def public_data():
    """A folder of public data that may not be redistributed."""
    if "CAPSULE_ZOO_TEST_DATA" not in os.environ:
        pytest.skip("CAPSULE_ZOO_TEST_DATA names no folder of public data")
    return Path(os.environ["CAPSULE_ZOO_TEST_DATA"])


@pytest.fixture(scope="session")
def cli():
    """Run the command in this process; the result has exit_code, stdout and stderr."""
    from typer import testing

    from capsule_zoo_cli.main import app

    def run(*arguments):
        return testing.CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    with pytest.MonkeyPatch.context() as patch:  # Typer would build every command for each call.
        patch.setattr(testing, "_get_command", functools.cache(testing._get_command))
        yield run


@pytest.fixture(scope="session")
def scene_file(tmp_path_factory):
    """The small scene of ``support.scenes``, under a name that needs quoting."""
    from support.scenes import write_scene

    return write_scene(tmp_path_factory.mktemp("scene") / "champ d'été.h5")


@pytest.fixture(scope="session")
def scene_run(scene_file, tmp_path_factory):
    """The folder of a finished run on that scene. Tests must not change it."""
    from support.runs import train_quickly

    return train_quickly(scene_file, tmp_path_factory.mktemp("runs") / "scene").folder


@pytest.fixture(scope="session")
def image_run(tmp_path_factory):
    """The folder of a finished run of a small original CapsNet on digits."""
    import capsule_zoo as cz
    from support.runs import SMALL_IMAGES

    out = tmp_path_factory.mktemp("runs") / "digits"
    return cz.train("digits", options=SMALL_IMAGES, batch_size=32, out=out).folder


@pytest.fixture
def own_registry(monkeypatch):
    """Forget what a test registers."""
    from capsule_zoo import registry

    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_unlisted", {})


@pytest.fixture
def own_site(own_registry, monkeypatch):
    """Forget what a test installs, too."""
    from capsule_zoo import registry

    monkeypatch.setattr(registry, "_installed", functools.cache(registry._installed.__wrapped__))
