"""From files as a GIS has them to a map, with no flag but the paths."""

import json

import numpy as np
import pyogrio
import pytest
import rasterio
from numpy.testing import assert_array_equal
from rasterio import warp
from typer.testing import CliRunner

import capsule_zoo as cz
from capsule_zoo_cli.main import app
from support.formats import UTM, on_map, write_tiff

CROPS = {30: "Wheat", 7: "Corn", 12: "Alfalfa"}
IDS = np.repeat(list(CROPS), 6)[:, None].repeat(14, axis=1)


def write_fields(path, ids):
    """Two rectangles in each stripe of six rows, in longitude and latitude."""
    features = []
    for top in (0, 6, 12):
        for left in (0, 8):
            corners = [(0, 0), (6, 0), (6, 6), (0, 6), (0, 0)]
            ring = [on_map(left + col, top + row) for col, row in corners]
            shape = {"type": "Polygon", "coordinates": [ring]}
            class_id = int(ids[top, left])
            features.append(
                {
                    "type": "Feature",
                    "geometry": warp.transform_geom("EPSG:32616", "EPSG:4326", shape),
                    "properties": {"id": class_id, "label": CROPS[class_id]},
                }
            )
    document = json.dumps({"type": "FeatureCollection", "features": features})
    meta, _, shapes, values = pyogrio.raw.read(document.encode())
    pyogrio.raw.write(
        path, shapes, values, meta["fields"], crs="EPSG:4326", geometry_type="Polygon"
    )


def run(command):
    return CliRunner().invoke(app, command.split())


def write_bands(folder, cube, names):
    folder.mkdir()
    for band, name in enumerate(names):
        values = cube[..., band].astype("u2")
        write_tiff(folder / f"{name}.tif", values, crs="EPSG:32616", transform=UTM)


def make_cube(bands):
    random = np.random.default_rng(0)
    return random.uniform(1000, 5000, (31, bands))[IDS] + random.normal(0, 30, (18, 14, bands))


def test_band_files_and_a_shapefile_give_a_map_with_the_shapefiles_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bands(tmp_path / "bands", make_cube(11), [f"scene_B{band}" for band in range(1, 12)])
    write_fields(tmp_path / "fields.shp", IDS)

    for command in (
        "train --data bands --labels fields.shp --out run",
        "predict run --data bands --out map.tif",
    ):
        result = run(command)
        assert result.exit_code == 0, result.output

    with rasterio.open("map.tif") as found:
        assert (found.crs.to_epsg(), found.transform) == (32616, UTM)
        assert_array_equal(found.read(1), IDS)
    assert all(name in result.output for name in CROPS.values())


@pytest.fixture(scope="module")
def named_run(tmp_path_factory):
    """Trained on four bands, with points that give only their class's name."""
    folder = tmp_path_factory.mktemp("named")
    write_bands(folder / "bands", make_cube(4), ["B02", "B03", "B04", "B08"])
    points = [f"{row},{col},{CROPS[IDS[row, col]]}" for row in range(18) for col in (0, 5)]
    (folder / "points.csv").write_text("\n".join(["row,col,class", *points]))
    cz.train(folder / "bands", labels=folder / "points.csv", epochs=2, split="all", out=folder)
    return folder


@pytest.mark.parametrize(
    ("names", "is_refused"),
    [
        ("B02 B03 B04 B05", True),
        ("B02 B03 B04 B8A", True),
        ("later_b2 later_b3 later_b4 later_b8", False),
        ("blue green red nir", False),
    ],
)
def test_files_of_other_bands_are_refused(named_run, tmp_path, names, is_refused):
    write_bands(tmp_path / "bands", make_cube(4) + 2, names.split())
    command = f"predict {named_run} --data {tmp_path}/bands --out {tmp_path}/map.npy"
    result = run(command)
    assert ("trained on 2, 3, 4, 8." in " ".join(result.output.split())) == is_refused
    assert run(f"{command} --force --allow-unfamiliar").exit_code == 0
    assert result.exit_code == 2 * is_refused


@pytest.mark.parametrize("ids", [(30, 7, 12), (1, 2, 3), (3, 1, 2)])
def test_bare_ids_must_be_those_that_the_run_made_up(named_run, tmp_path, ids):
    np.save(tmp_path / "truth.npy", np.repeat(ids, 6)[:, None].repeat(14, axis=1))
    with pytest.raises(cz.InputError, match="1 Alfalfa, 2 Corn, 3 Wheat"):
        cz.evaluate(named_run, labels=tmp_path / "truth.npy")


def test_other_labels_are_scored_without_advice_on_the_split(named_run, tmp_path):
    np.save(tmp_path / "truth.npy", np.repeat((3, 2, 1), 6)[:, None].repeat(14, axis=1))
    metrics = cz.evaluate(named_run, labels=tmp_path / "truth.npy")
    assert metrics["test"]["overall_accuracy"] > 0.95
    assert "--" not in metrics["leakage"]["verdict"]


def test_inspect_tells_of_fill_that_each_band_declares(tmp_path):
    cube = make_cube(3).astype("u2")
    cube[:2] = 0
    for band in range(3):
        write_tiff(tmp_path / f"B{band + 1}.tif", cube[..., band], nodata=0)
    output = run(f"inspect {tmp_path}").output
    assert "in some pixels" in output and "Scaling" not in output
