"""Fixtures for the tests that read files."""

import pytest

from capsule_zoo.scenes import ReadOptions, open_scene
from support.formats import crop


@pytest.fixture
def cube():
    return crop()[0]


@pytest.fixture
def labels():
    return crop()[1]


@pytest.fixture
def read():
    """Open a scene, with the options of ``ReadOptions`` as keywords."""

    def opened(path, labels=None, **options):
        return open_scene(path, ReadOptions(labels=labels and str(labels), **options))

    return opened
