"""Files that are damaged, claim too much, or point elsewhere."""

import json
import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from capsule_zoo._base import memory
from capsule_zoo._base.errors import InputError
from support import formats
from support.formats import write_hdf5, write_npy, write_v5


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize("cases", ["10", pytest.param("100", marks=pytest.mark.exhaustive)])
def test_fuzzed_files_give_a_result_or_a_clear_error(cases):
    program = Path(formats.__file__).with_name("fuzzing.py")
    done = subprocess.run([sys.executable, program, cases], capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert len(outcomes) == 12
    for sample, counts in outcomes.items():
        assert "error" in counts and set(counts) <= {"result", "error"}, sample


@pytest.mark.parametrize(
    "layout",
    [
        "hdf5 chunked bip",
        "mat v5 bip",
        "mat v7 bip",
        "mat v7.3 bip",
        "npy bip C",
        "npz bip",
        "tiff band",
    ],
)
def test_a_truncated_file_is_refused(tmp_path, read, cube, labels, layout):
    path, _ = formats.LAYOUTS[layout](tmp_path, cube, labels)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="truncated"):
        read(path)


def test_a_stack_of_pages_is_refused_wherever_it_is_cut(tmp_path, read, cube):
    path = formats.write_pages(tmp_path / "a.tif", cube.transpose(2, 0, 1))
    whole = path.read_bytes()
    for length in range(6, len(whole) - 16, 97):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            read(path)


def test_a_matlab_value_of_an_unknown_type_is_an_error(tmp_path, read, cube):
    path = write_v5(tmp_path / "a.mat", {"x": cube})
    tag = struct.pack("<II", 4, cube.nbytes)
    path.write_bytes(path.read_bytes().replace(tag, struct.pack("<II", 200, cube.nbytes)))
    with pytest.raises(InputError, match="unknown type 200"):
        read(path)


def test_pickles_are_never_loaded(tmp_path, read, cube, caplog):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    trap = np.array([Trap()])
    with pytest.raises(InputError, match="pickled"):
        read(write_npy(tmp_path / "a.npy", trap))
    scene = read(formats.write_npz(tmp_path / "a.npz", {"notes": trap, "x": cube}))
    assert_array_equal(scene.read(), cube)
    assert "'notes' holds pickled" in caplog.text and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("write", [write_hdf5, formats.write_v73])
@pytest.mark.parametrize("link", ["external", "soft to external", "virtual", "raw storage"])
def test_links_to_other_files_are_not_followed(tmp_path, read, cube, write, link, caplog):
    other = str(write_hdf5(tmp_path / "other.h5", {"x": cube}))
    path = write(tmp_path / "a.h5", {})
    with h5py.File(path, "r+") as file:
        if link == "external":
            file["cube"] = h5py.ExternalLink(other, "x")
        elif link == "soft to external":
            file["away"], file["cube"] = h5py.ExternalLink(other, "/"), h5py.SoftLink("/away/x")
        elif link == "virtual":
            layout = h5py.VirtualLayout(cube.shape, cube.dtype)
            layout[:] = h5py.VirtualSource(other, "x", cube.shape)
            file.create_virtual_dataset("cube", layout)
        else:
            file.create_dataset("cube", cube.shape, cube.dtype, external=[(other, 0, cube.nbytes)])
    with pytest.raises(InputError, match="no 3-D array"):
        read(path)
    assert "not followed" in caplog.text


def test_a_cycle_of_groups_and_unwritten_text_do_no_harm(tmp_path, read, cube):
    path = write_hdf5(tmp_path / "a.h5", {"group/x": cube})
    with h5py.File(path, "r+") as file:
        file["group/again"] = file["group"]
        file.create_dataset("class_names", (1 << 20,), "S16", fillvalue=b"corn")
    scene = read(path)
    assert scene.shape == cube.shape and scene.class_names == {}


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((20_000, 30_000, 200), "claims 240.0 GB"),
        ((3, 4, 10_001), "10,000 bands"),
        ((10**5, 10**5, 5), "1,000,000,000 pixels"),
    ],
)
def test_a_huge_claim_is_refused_before_reading(tmp_path, read, shape, cause):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("cube", shape, "u2", chunks=True)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.h5")


def test_what_would_fill_the_memory_is_refused_before_unpacking(tmp_path, read, cube, monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda: 10**9)
    packed = zlib.compress(struct.pack("<II", 14, 2 * 10**9))
    path = write_v5(tmp_path / "a.mat", {})
    path.write_bytes(path.read_bytes() + struct.pack("<II", 15, len(packed)) + packed)
    keys = {"lines": 10**7, "file compression": 1}
    for source in (path, formats.write_envi(tmp_path / "b.img", cube, keys=keys)):
        with pytest.raises(InputError, match="too large for memory.* there are 1.0 GB"):
            read(source)


def test_a_pictures_claimed_length_takes_no_memory(tmp_path, read, cube, labels):
    path, picture = write_npy(tmp_path / "a.npy", cube), tmp_path / "b.png"
    Image.fromarray(labels).save(picture)
    raw = picture.read_bytes()
    at = raw.index(b"IDAT")
    picture.write_bytes(raw[: at - 4] + struct.pack(">I", 1 << 30) + raw[at:])
    tracemalloc.start()
    try:
        assert_array_equal(read(path, picture).labels, labels)
        assert tracemalloc.get_traced_memory()[1] < 1 << 27
    finally:
        tracemalloc.stop()


def test_too_many_classes_are_refused(tmp_path, read):
    cube, _ = formats.crop(rows=40, cols=30)
    labels = write_npy(tmp_path / "b.npy", np.arange(1200).reshape(40, 30))
    with pytest.raises(InputError, match="limit is 1,000"):
        read(write_npy(tmp_path / "a.npy", cube), labels)
