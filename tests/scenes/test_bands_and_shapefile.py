"""From files as a GIS has them to a map, with no flag but the paths."""

import json

import numpy as np
import pyogrio
import rasterio
from numpy.testing import assert_array_equal
from rasterio import warp
from typer.testing import CliRunner

from capsule_zoo_cli.main import app
from support.formats import UTM, on_map, write_tiff

CROPS = {30: "Wheat", 7: "Corn", 12: "Alfalfa"}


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


def test_band_files_and_a_shapefile_give_a_map_with_the_shapefiles_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    ids = np.repeat(list(CROPS), 6)[:, None].repeat(14, axis=1)
    cube = random.uniform(1000, 5000, (31, 11))[ids] + random.normal(0, 30, (18, 14, 11))
    (tmp_path / "bands").mkdir()
    for band in range(11):
        path = tmp_path / "bands" / f"scene_B{band + 1}.tif"
        write_tiff(path, cube[..., band].astype("u2"), crs="EPSG:32616", transform=UTM)
    write_fields(tmp_path / "fields.shp", ids)

    for command in (
        "train --data bands --labels fields.shp --out run",
        "predict run --data bands --out map.tif",
    ):
        result = CliRunner().invoke(app, command.split())
        assert result.exit_code == 0, result.output

    with rasterio.open("map.tif") as found:
        assert (found.crs.to_epsg(), found.transform) == (32616, UTM)
        assert_array_equal(found.read(1), ids)
    assert all(name in result.output for name in CROPS.values())
