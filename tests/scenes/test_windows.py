import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from capsule_zoo.scenes import Scene, windows
from capsule_zoo.scenes.windows import blocks, read_each
from support.inference import WatchedCube

sides = st.integers(1, 20)


@given(rows=sides, cols=sides, side=sides)
def test_blocks_cover_each_pixel_once(rows, cols, side):
    count = np.zeros((rows, cols), int)
    for block in blocks(rows, cols, side):
        assert 1 <= min(count[block].shape) <= max(count[block].shape) <= side
        count[block] += 1
    assert (count == 1).all()


@given(
    rows=sides,
    cols=sides,
    side=st.integers(2, 9),
    reach=st.integers(0, 25),
    budget=st.integers(1, 20_000),
    every=st.integers(1, 3),
)
def test_tiles_are_cut_from_the_mirrored_scene(monkeypatch, rows, cols, side, reach, budget, every):
    monkeypatch.setattr(windows, "SWATH_BYTES", budget)
    cube = np.arange(rows * cols * 2).reshape(rows, cols, 2)
    padded = np.pad(cube, [(reach, reach), (reach, reach), (0, 0)], mode="reflect")
    tiles = list(blocks(rows, cols, side))[::every]
    for tile, stored in zip(tiles, read_each(Scene(cube), tiles, reach), strict=True):
        grown = tuple(slice(run.start, run.stop + 2 * reach) for run in tile)
        np.testing.assert_array_equal(stored, padded[grown])


def test_neighbouring_tiles_are_read_together_within_the_budget(monkeypatch):
    monkeypatch.setattr(windows, "SWATH_BYTES", 14 * 110)
    cube = WatchedCube(np.zeros((30, 200, 1), np.uint8))
    assert len(list(read_each(Scene(cube), blocks(30, 200, 10), 2))) == 60
    assert len(cube.reads) == 6
    assert max(cube.pixels_read()) <= 14 * 110
