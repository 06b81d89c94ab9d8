import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# Parallel workers already fill the cores, and idle OpenMP threads would spin against each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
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
    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def public_data():
    """A folder of public data that may not be redistributed."""
    if "CAPSULE_ZOO_TEST_DATA" not in os.environ:
        pytest.skip("CAPSULE_ZOO_TEST_DATA names no folder of public data")
    return Path(os.environ["CAPSULE_ZOO_TEST_DATA"])


@pytest.fixture(scope="session")
def cli():
    """Run the command in this process; the result has exit_code, stdout and stderr."""
    from capsule_zoo_cli.main import app

    def run(*arguments):
        return CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)

    return run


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
    """Forget what a test registers or installs."""
    from capsule_zoo import registry

    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_unlisted", {})
    registry._installed.cache_clear()
    yield
    registry._installed.cache_clear()
