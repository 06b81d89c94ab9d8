import numpy as np
import pytest
import rasterio
from PIL import Image

import capsule_zoo as cz
from capsule_zoo.maps.writers import map_writer
from capsule_zoo.scenes import ReadOptions, convert_scene, open_scene
from capsule_zoo.scenes.labels.legend import read_legend
from support.runs import train_quickly
from support.scenes import make_scene

NAMES = {1: "Open water", 2: "Forest"}
COLOURS = {1: (0, 0, 128), 2: (10, 200, 30)}
LEGENDS = [
    "name,colour\nopen  WATER,navy\nForest,#0AC81E\nDesert,tan\n",
    '\ufeffMy legend\r\n\r\nClass ID;Color\r\n1;"0,0,128"\r\n;\r\n2.0;0ac81e\r\n',
    "Value\tCount\tRed\tGreen\tBlue\n1\t77\t0\t0\t128\n2\t5\t10\t200\t30\n",
    "id,name,colour\n2,Open water,navy\n1,Forest,#0ac81e\n",
    "0 0 0 0\n1 0 0 128\n2 10 200 30\n",
    "# QGIS\nINTERPOLATION:EXACT\n1,0,0,128,255,Wasser\n2,10,200,30,255,2\n",
    "<!DOCTYPE qgis PUBLIC 'a' 'SYSTEM'><qgis><paletteEntry value='1' color='#000080' label='1'/>"
    "<paletteEntry value='2' color='#0ac81e' label='2'/></qgis>",
    "<qgis><renderer-v2><categories><category value='Forest' symbol='0' label='F'/>"
    "<category value='Open water' symbol='1'/></categories><symbols>"
    "<symbol name='0'><Option name='color' value='10,200,30,255,rgb:0.1,0.7,0.1,1'/></symbol>"
    "<symbol name='1'><prop k='color' v='0,0,128,255'/></symbol></symbols></renderer-v2></qgis>",
]


def read(tmp_path, text, names=NAMES, made_up=False):
    (tmp_path / "legend").write_bytes(text.encode())
    return read_legend(tmp_path / "legend", [1, 2], names, ids_from_names=made_up)


@pytest.mark.parametrize("text", LEGENDS)
def test_every_form_of_legend_gives_the_same_colours(tmp_path, text):
    assert read(tmp_path, text) == (NAMES, COLOURS)


def test_a_legend_names_bare_ids(tmp_path):
    assert read(tmp_path, "1 0 0 128 Open water\n2 10 200 30 255 Forest", {}) == (NAMES, COLOURS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,colour\nForest,greenish", "'greenish' is no colour"),
        ("name,r,g,b\nForest,0,300,0", "is no colour"),
        ("name,colour\nForest,red\nforest,blue", "a second one"),
        ("id,colour\n1,red", "no colour to any"),  # The ids were made up, so these are others.
        ("<qgis", "cannot be read"),
    ],
)
def test_a_bad_legend_is_refused(tmp_path, text, cause):
    with pytest.raises(cz.InputError, match=cause):
        read(tmp_path, text, made_up=True)


@pytest.mark.parametrize("suffix", [".tif", ".hdr", ".png", ".csv"])
def test_a_label_file_gives_its_colours_and_convert_keeps_them(tmp_path, scene_file, suffix):
    scene, path = make_scene(class_ids=(1, 2)), tmp_path / f"labels{suffix}"
    if suffix == ".csv":
        path.write_text("row,col,class,Color\n0,0,1,#000080\n1,1,1,\n2,2,2,#0ac81e\n")
    else:
        with map_writer(path, scene, [1, 2], {}, colours=COLOURS) as writer:
            writer.write(slice(None), slice(None), scene.labels)
    convert_scene(scene_file, tmp_path / "a.h5", ReadOptions(labels=str(path)))
    assert open_scene(tmp_path / "a.h5").class_colours == COLOURS


def test_a_grey_ramp_is_no_colour_table(tmp_path, scene_file):
    Image.fromarray(make_scene().labels.astype("u1")).convert("P").save(tmp_path / "a.png")
    assert not open_scene(scene_file, ReadOptions(labels=str(tmp_path / "a.png"))).class_colours


@pytest.mark.filterwarnings("ignore:.*geotransform")
def test_a_run_keeps_its_colours_and_predict_takes_others(tmp_path, scene_file, full_runs):
    scene, labels, legend = make_scene(), tmp_path / "labels.tif", tmp_path / "legend.csv"
    with map_writer(labels, scene, [1, 2, 5, 9], {}, colours=COLOURS) as writer:
        writer.write(slice(None), slice(None), scene.labels)
    legend.write_text("id,colour\n2,#aa00bb\n")
    run = train_quickly(scene_file, tmp_path / "run", labels=labels, legend=legend, split="all")
    drawn = np.asarray(Image.open(run.folder / "map.png").convert("RGB"))
    for colour in ((0, 0, 128), (170, 0, 187)):
        assert (drawn == colour).all(axis=2).mean() > 0.05
        assert bytes(colour).hex() in (run.folder / "report.html").read_text("utf-8")
    legend.write_text("id,colour\n5,#123456\n")
    cz.predict(run, out=tmp_path / "map.tif", legend=legend)
    with rasterio.open(tmp_path / "map.tif") as file:
        found = [file.colormap(1)[key][:3] for key in (1, 2, 5)]
    assert found == [(0, 0, 128), (170, 0, 187), (18, 52, 86)]
