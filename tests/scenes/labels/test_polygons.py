import json
import shutil
import socket

import numpy as np
import pyogrio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from rasterio import features, warp

from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import ReadOptions, open_scene
from support.formats import UTM, on_map
from support.scenes import make_scene

CRS = "EPSG:32616"


def box(left, top, right, bottom):
    return [
        on_map(*p)
        for p in ((left, top), (right, top), (right, bottom), (left, bottom), (left, top))
    ]


FIELDS = [
    ({"type": "Polygon", "coordinates": [box(1, 1, 6, 5), box(2, 2, 4, 3)]}, 4, "maïs"),
    (
        {"type": "MultiPolygon", "coordinates": [[box(6, 1, 8, 3)], [box(12, 9, 20, 20)]]},
        17,
        "oats",
    ),
]


def expected():
    ids = np.zeros((11, 14), int)
    ids[1:5, 1:6], ids[1:3, 6:8], ids[9:, 12:] = 4, 17, 17
    ids[2, 2:4] = 0
    return ids


def write_geojson(path, fields=FIELDS, crs=CRS):
    """With no ``crs``, in longitude and latitude."""
    records = [
        {
            "type": "Feature",
            "geometry": shape if crs else warp.transform_geom(CRS, "EPSG:4326", shape),
            "properties": {"area": 1.5, "class_id": class_id, "name": name},
        }
        for shape, class_id, name in fields
    ]
    named = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    path.write_text(json.dumps({"type": "FeatureCollection", "features": records} | named))
    return path


def translate(source, path, **options):
    meta, _, shapes, values = pyogrio.raw.read(source)
    pyogrio.raw.write(
        path, shapes, values, meta["fields"], crs=meta["crs"], geometry_type="Unknown", **options
    )
    return path


def labelled(path, **options):
    scene = make_scene(11, 14, 5, labels=None, class_names={}, crs=CRS, transform=UTM.to_gdal())
    return open_scene(scene, ReadOptions(labels=str(path), **options))


@pytest.mark.parametrize("crs", ["urn:ogc:def:crs:EPSG::32616", None])
@pytest.mark.parametrize("suffix", [".geojson", ".shp", ".gpkg", ".zip", ".fgb", ".gml", ".tab"])
def test_holes_parts_and_names_in_every_format(tmp_path, suffix, crs):
    folder = tmp_path / "mes données"
    folder.mkdir()
    path = write_geojson(tmp_path / "a.geojson", crs=crs)
    if suffix != ".geojson":
        path = translate(path, folder / f"a{suffix.replace('zip', 'shp')}", encoding="UTF-8")
    scene = labelled(shutil.make_archive(folder, "zip", folder) if suffix == ".zip" else path)
    assert_array_equal(scene.labels, expected())
    assert scene.class_names == {4: "maïs", 17: "oats"}


@given(seed=st.integers(0, 2**16), corners=st.integers(3, 9))
def test_any_polygon_covers_the_pixels_that_gdal_finds(tmp_path, seed, corners):
    ring = [on_map(*p) for p in np.random.default_rng(seed).uniform(-3, 17, (corners, 2))]
    shapes = [{"type": "Polygon", "coordinates": [r]} for r in ([*ring, ring[0]], box(0, 0, 1, 1))]
    path = write_geojson(tmp_path / "a.json", [(shape, 1, "corn") for shape in shapes])
    assert_array_equal(labelled(path).labels, features.rasterize(shapes, (11, 14), transform=UTM))


def test_points_count_and_slivers_are_reported(tmp_path, caplog):
    point = {"type": "Point", "coordinates": [*on_map(0.9, 10.1), 210.0]}
    sliver = {"type": "Polygon", "coordinates": [box(9.6, 5.6, 10.4, 6.4)]}
    path = write_geojson(tmp_path / "a.json", [*FIELDS, (sliver, 4, "maïs"), (point, 17, "oats")])
    ids = expected()
    ids[10, 0] = 17
    assert_array_equal(labelled(path).labels, ids)
    assert "1 of its 4 features label no pixel: number 3" in caplog.text


def test_a_property_and_a_layer_can_be_named(tmp_path):
    source = write_geojson(tmp_path / "a.geojson")
    for layer in ("roads", "fields"):
        path = translate(source, tmp_path / "a.gpkg", layer=layer)
    with pytest.raises(InputError, match="roads, fields.*LAYER/PROPERTY"):
        labelled(path)
    scene = labelled(path, labels_key="fields/NAME")
    assert_array_equal(scene.labels, expected())
    assert scene.class_names == {4: "maïs", 17: "oats"}


@pytest.mark.parametrize(
    ("fields", "crs", "cause"),
    [
        (FIELDS, "EPSG:32617", "do not overlap"),
        (FIELDS, "my own", "no other known coordinate system"),
        ([({"type": "LineString", "coordinates": box(0, 0, 2, 2)}, 1, "road")], CRS, "LineString"),
        ([], CRS, "no features"),
    ],
)
def test_polygons_that_cannot_label_are_refused(tmp_path, fields, crs, cause):
    with pytest.raises(InputError, match=cause):
        labelled(write_geojson(tmp_path / "a.geojson", fields, crs))


def test_neighbours_share_an_edge_and_dispute_an_overlap(tmp_path, caplog):
    boxes = [box(0, 0, 2.5, 2.5), box(2.5, 0, 5, 2.5), box(0, 2.5, 5, 5), box(4, 4, 6, 6)]
    fields = [({"type": "Polygon", "coordinates": [b]}, i, str(i)) for i, b in enumerate(boxes, 1)]
    ids = np.zeros((11, 14), int)
    ids[:2, :2], ids[:2, 2:5], ids[2:5, :5], ids[4:6, 4:6] = 1, 2, 3, 4
    ids[4, 4] = 0
    assert_array_equal(labelled(write_geojson(tmp_path / "a.json", fields)).labels, ids)
    assert "1 pixels are claimed by more than one class" in caplog.text


@pytest.mark.parametrize("encoding", ["UTF-8", "cp1251"])
def test_a_shapefile_that_declares_no_encoding_is_utf8_or_refused(tmp_path, encoding):
    fields = [(shape, i, name) for (shape, i, _), name in zip(FIELDS, ["Лес", "Вода"], strict=True)]
    source = write_geojson(tmp_path / "a.json", fields)
    path = translate(source, tmp_path / "a.shp", encoding=encoding)
    assert labelled(path).class_names == {4: "Лес", 17: "Вода"}
    path.with_suffix(".cpg").unlink()
    if encoding == "UTF-8":
        assert labelled(path).class_names == {4: "Лес", 17: "Вода"}
    else:
        with pytest.raises(InputError, match="not UTF-8.*cpg"):
            labelled(path)


@pytest.mark.parametrize(
    "text",
    [
        '<OGRVRTDataSource><OGRVRTLayer name="a"><SrcDataSource>ADDRESS</SrcDataSource>'
        "</OGRVRTLayer></OGRVRTDataSource>",
        "<OGRWFSDataSource><URL>ADDRESS</URL></OGRWFSDataSource>",
        '{"type": "FeatureCollection", "features": [], '
        '"crs": {"type": "link", "properties": {"href": "ADDRESS"}}}',
    ],
)
def test_a_file_that_points_at_a_url_is_refused_unopened(tmp_path, text):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.json"
        (tmp_path / "a.txt").write_text(text.replace("ADDRESS", address))
        with pytest.raises(InputError, match="points at a URL"):
            labelled(tmp_path / "a.txt")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_shapes_drawn_in_pixels_are_not_confused_with_degrees(tmp_path):
    shape = {"type": "Polygon", "coordinates": [[(1, -1), (4, -1), (4, -3), (1, -3), (1, -1)]]}
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"type": "Feature", "geometry": shape, "properties": {"class": 2}}))
    scene = make_scene(11, 14, 5, labels=None, class_names={})
    with pytest.raises(InputError, match="--labels-crs scene"):
        open_scene(scene, ReadOptions(labels=str(path)))
    ids = open_scene(scene, ReadOptions(labels=str(path), labels_crs="scene")).labels
    assert_array_equal(ids, np.pad(np.full((2, 3), 2), ((1, 8), (1, 10))))
