"""Which scenes and labels are meant, and how they are divided. Nothing here trains."""

import numpy as np
import pytest
import torch
from scipy import ndimage

import capsule_zoo as cz
from capsule_zoo.runs import joined_patches
from capsule_zoo.scenes.features.augment import AugmentSettings
from capsule_zoo.scenes.features.patches import ScenePatches
from capsule_zoo.scenes.features.preprocessing import PreprocessSettings
from capsule_zoo.scenes.labels.classes import LabelMap
from capsule_zoo.scenes.labels.joining import number_alike
from capsule_zoo.scenes.splits.pixels import divide_scenes
from capsule_zoo.sources.opening import DataSettings, Source
from capsule_zoo.sources.several import name_scenes
from capsule_zoo.sources.survey import survey_scenes
from support.flights import (
    CRS,
    CUBE,
    LABELS,
    NAMES,
    WEST,
    cut_line,
    write_line,
    write_points,
    write_raster,
)
from support.scenes import fit_preprocessor, make_scene

# UTM zone 16 with another false easting, so that the true overlap is known exactly.
OTHER_CRS = "+proj=tmerc +lon_0=-87 +k=0.9996 +x_0=100000 +datum=WGS84"


def resolve(data, labels=None, **more):
    def spell(given):
        return tuple(map(str, given)) if isinstance(given, list) else given and str(given)

    return Source.resolve(DataSettings(source=spell(data), labels=spell(labels), **more), {})


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    """Three lines that overlap by ten columns, one of them in another system, and one far off."""
    folder = tmp_path_factory.mktemp("lines")
    write_line(folder / "line2.tif", 20, crs=OTHER_CRS, west=WEST - 400_000)
    for name, left in (("line1", 0), ("line10", 40), ("line11", 90)):
        write_line(folder / f"{name}.tif", left)
    write_raster(folder / "labels.tif", LABELS[:, :80].astype("u1"), names=NAMES)
    return folder


def test_a_pattern_or_folder_of_cubes_is_several_scenes(lines):
    for data in (lines, lines / "*.tif"):
        assert list(resolve(data).list_scenes()) == ["line1", "line2", "line10", "line11"]


def test_band_files_stay_one_scene_and_ambiguity_is_refused(tmp_path):
    for scene, left in (("a", 0), ("b", 30)):
        bands = [write_raster(tmp_path / scene / f"B{n}.tif", CUBE[..., n], left) for n in (1, 2)]
    assert resolve(tmp_path / "a").open(with_labels=False).shape[2] == 2
    assert not resolve(tmp_path / "a" / "B*.tif").is_several
    assert list(resolve(tmp_path / "*").list_scenes()) == ["a", "b"]
    with pytest.raises(cz.InputError, match="two scenes or two bands"):
        resolve(bands)
    write_line(tmp_path / "c" / "east.tif", 0), write_raster(tmp_path / "c" / "ndvi.tif", LABELS)
    with pytest.raises(cz.InputError, match="may be one scene or several"):
        resolve(tmp_path / "c" / "*.tif")
    assert not resolve(tmp_path / "c" / "*.tif", tmp_path / "c" / "ndvi.tif").is_several
    with pytest.raises(cz.InputError, match="given 2 times"):
        resolve([tmp_path / "a", tmp_path / "b" / ".." / "a"])


def test_equal_file_names_take_their_folders():
    assert name_scenes(["x/May/a.tif", "x/June/A.tif"]) == ["May-a", "June-A"]
    assert name_scenes(["x/a.tif", "x/a.h5"]) == ["a.tif", "a.h5"]


@pytest.mark.parametrize("name", ["labels.tif", "points.csv", "points.geojson"])
def test_one_label_file_serves_all_scenes(lines, tmp_path, name, caplog):
    labels = lines / name if name == "labels.tif" else write_points(tmp_path / name)
    crs = CRS if name == "points.csv" else None
    *labelled, far_off = survey_scenes(resolve(lines, labels, labels_crs=crs))
    for sheet, left in zip(labelled, (0, 20, 40), strict=True):
        found = np.vectorize(sheet.grid.class_names.get)(sheet.labels, "")
        assert (found == np.vectorize(NAMES.get)(LABELS[:, left : left + 30], "")).all()
    assert not far_off.labels.any()
    assert "line11.tif: has no labels" in caplog.text
    assert "outside" not in caplog.text


def test_labels_that_do_not_say_which_scene_are_refused(lines, tmp_path):
    (tmp_path / "a.csv").write_text("row,col,class\n0,0,1\n5,5,2\n")
    with pytest.raises(cz.InputError, match="by row and column"):
        survey_scenes(resolve(lines, tmp_path / "a.csv"))
    with pytest.raises(cz.InputError, match="the scenes have several"):
        survey_scenes(resolve(lines, write_points(tmp_path / "b.csv")))
    with pytest.raises(cz.InputError, match="2 files are given for 4 scenes"):
        resolve(lines, ["a.csv", "b.csv"]).list_scenes()
    with pytest.raises(cz.InputError, match="is named after line10"):
        resolve(
            [lines / "line1.tif", lines / "line10.tif"], ["line10_gt", "line1_gt"]
        ).list_scenes()


def join(*files):
    """Each file is its names by id, "" for none, or just names."""
    maps = []
    for file in files:
        names = file if isinstance(file, dict) else dict(enumerate(file, 1))
        named = {key: name for key, name in names.items() if name}
        maps.append(("file", LabelMap(np.array(list(names)), named, names is not file)))
    classes, moves = number_alike(maps)
    return classes.names, moves[-1]


def test_classes_are_numbered_alike():
    assert join({1: "a", 5: "b"}, {5: "", 7: ""}) == ({1: "a", 5: "b"}, {5: 5, 7: 7})
    assert join({1: "a", 2: "b"}, {1: "B", 2: "c"}) == ({1: "a", 2: "b", 3: "c"}, {1: 2, 2: 3})
    assert join(["b", "c"], ["a", "c"]) == ({1: "a", 2: "b", 3: "c"}, {1: 1, 2: 3})
    assert join({7: "b"}, ["a", "b"]) == ({7: "b", 8: "a"}, {1: 8, 2: 7})
    with pytest.raises(cz.InputError, match="Class 2 is 'forest' in file but 'Wald'"):
        join({1: "a", 2: "forest"}, {1: "a", 2: "Wald"})
    with pytest.raises(cz.InputError, match="nothing links them"):
        join(["a", "b"], {1: "", 2: ""})


def test_several_label_files_of_one_scene_are_joined_by_name(lines, tmp_path):
    (tmp_path / "more.csv").write_text("row,col,class\n0,0,Urban\n0,1,sand\n")
    scene = resolve(lines / "line1.tif", [lines / "labels.tif", tmp_path / "more.csv"]).open()
    assert scene.class_names == NAMES | {4: "sand"}
    assert scene.labels[0, :3].tolist() == [3, 4, LABELS[0, 2]]


@pytest.mark.parametrize(
    ("spec", "gap"),
    [
        ("scenes:test=LINE2.tif", 2),
        ("scenes:70%", 2),
        ("random:20%", 0),
        ("per-class:7", 0),
        ("blocks:50%", 2),
        ("fields:50%", 0),
    ],
)
def test_no_ground_is_both_trained_on_and_tested(lines, spec, gap):
    sheets = survey_scenes(resolve(lines, lines / "labels.tif"))
    divide_scenes(spec, sheets, seed=0, window=5, validation="20%")

    def place(*sides):
        pairs = zip(sheets, (0, 20, 40), strict=False)
        found = [
            np.argwhere(getattr(s.split, side)) + np.array([0, left])
            for s, left in pairs
            for side in sides
        ]
        return np.concatenate(found)

    trained, tested = place("train", "validation"), place("test")
    assert np.abs(trained[:, None] - tested).max(axis=2).min() > gap
    assert len(tested) > 100
    assert len(place("validation"))
    if spec == "per-class:7":
        assert np.bincount(LABELS[*trained.T]).tolist() == [0, 7, 7, 7]
    if spec.startswith("scenes"):
        assert not any(sheet.count("train") and sheet.count("test") for sheet in sheets)


@pytest.mark.parametrize("overlap", [0, 2])
def test_a_field_that_an_edge_cuts_stays_on_one_side(tmp_path, overlap):
    labels = np.zeros((24, 30), "u1")
    labels[::2] = np.tile([1, 1, 2, 2], 3)[:, None]
    labels[1, -1] = 1  # Only the last tile shows that the first two strips are one field.
    lefts = (0, 10 - overlap, 20 - overlap)
    tiles = [write_line(tmp_path / f"{left}.tif", left, 10 + overlap) for left in lefts]
    source = resolve(tiles, write_raster(tmp_path / "truth.tif", labels))
    sheets, fields = survey_scenes(source), ndimage.label(labels)[0]
    for seed in range(6):
        divide_scenes("fields:50%", sheets, seed=seed, window=5)
        trained, tested = set(), set()
        for sheet, left in zip(sheets, lefts, strict=True):
            own = fields[:, left : left + 10 + overlap]
            trained.update(own[sheet.split.train])
            tested.update(own[sheet.split.test])
        assert not trained & tested
        assert min(len(trained), len(tested)) >= 4


def test_a_gap_in_the_data_parts_no_field_of_several_scenes(tmp_path):
    labels, cube = np.zeros((24, 60), "u1"), cut_line(0, 60)
    labels[::2, 1:29] = labels[::2, 31:59] = np.tile([1, 2], 6)[:, None]
    cube[:, [15, 45]] = np.nan
    tiles = [write_raster(tmp_path / f"{n}.tif", cube[:, n : n + 30], n) for n in (0, 30)]
    sheets = survey_scenes(resolve(tiles, write_raster(tmp_path / "truth.tif", labels)))
    divide_scenes("fields:50%", sheets, seed=0, window=5)
    for split in (sheet.split for sheet in sheets):
        assert split.test.any()
        assert not (split.train.any(axis=1) & split.test.any(axis=1)).any()


def test_a_background_that_fills_a_whole_scene_is_no_class(lines, tmp_path):
    labels = np.where(LABELS > 0, LABELS, 255).astype("u1")
    labels[:, 80:] = 255
    sheets = survey_scenes(resolve(lines, write_raster(tmp_path / "truth.tif", labels)))
    assert [sheet.class_ids for sheet in sheets] == [[1, 2, 3]] * 3 + [[]]


def test_a_class_that_one_scene_holds_keeps_it_in_training(lines):
    sheets = survey_scenes(resolve(lines, lines / "labels.tif"))
    sheets[0].labels = np.where(sheets[0].labels == 1, 9, sheets[0].labels)
    for seed in range(6):
        divide_scenes("scenes:70%", sheets, seed=seed, window=1)
        assert 9 in sheets[0].counts["train"]


def test_dates_of_one_place_are_split_alike_and_none_is_held_out(lines, tmp_path):
    dates = [lines / "line1.tif", write_line(tmp_path / "later.tif", 0)]
    sheets = survey_scenes(resolve(dates, lines / "labels.tif"))
    with pytest.raises(cz.InputError, match="nothing is left to test on"):
        divide_scenes("scenes:50%", sheets, seed=0, window=5)
    divide_scenes("blocks:50%", sheets, seed=0, window=5)
    assert sheets[0].split.test.any()
    assert (sheets[1].split.test >= sheets[0].split.test).all()
    assert (sheets[1].split.train >= sheets[0].split.train).all()


def test_copied_ground_is_found_without_a_map(tmp_path):
    scene = make_scene()
    for name, part in (("a", np.s_[:, :20]), ("b", np.s_[:, 10:])):
        np.savez(tmp_path / name, cube=scene.cube[part], labels=scene.labels[part])
    sheets = survey_scenes(resolve(tmp_path / "*.npz"), 20)
    divide_scenes("scenes:test=b", sheets, seed=0, window=1)
    assert not sheets[1].split.test[:, :10].any()
    assert (sheets[1].split.test[:, 10:] == (scene.labels[:, 20:] > 0)).all()


@pytest.mark.parametrize("in_memory", [0, 1 << 30])
def test_joined_patches_are_each_scenes_own(monkeypatch, in_memory):
    monkeypatch.setattr(joined_patches, "IN_MEMORY_BYTES", in_memory)
    scenes = [make_scene(9, 12, seed=1), make_scene(14, 8, seed=2)]
    settings = PreprocessSettings(window=5, smoothing=(1, 2), components=3)
    features = fit_preprocessor(scenes[0], scenes[0].labels > 0, settings)
    parts = [
        ScenePatches(s, features, s.labels > 0, (1, 2, 5, 9), AugmentSettings(), s.labels == 0)
        for s in scenes
    ]
    joined = joined_patches.JoinedPatches(parts)
    own = [part.batch(torch.arange(len(part)), augment=False) for part in parts]
    found = joined.batch(torch.arange(len(joined)), augment=False)
    assert torch.equal(found.inputs, torch.cat([batch.inputs for batch in own]))
    assert torch.equal(found.labels, torch.cat([batch.labels for batch in own]))
    *own, found = (p.read_centres(torch.arange(len(p), len(p.places))) for p in (*parts, joined))
    assert torch.equal(found, torch.cat(own))
