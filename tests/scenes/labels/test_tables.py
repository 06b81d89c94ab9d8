"""Tables of points, as people save them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rasterio import warp

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.numbers import parse_number
from capsule_zoo.scenes import ReadOptions, open_scene
from capsule_zoo.scenes.labels.finding import open_labels
from support.formats import UTM, on_map
from support.scenes import make_scene

POINTS = {(0, 5): 3, (2, 13): 40, (10, 1): 3}
GRID = {"crs": "EPSG:32616", "transform": UTM.to_gdal()}
ROI = """; ENVI Output of ROIs (4.8) [Mon Jan 01 10:00:00 2018]
; Number of ROIs: 2
; File Dimension: 14 x 11
;
; ROI name: Winter wheat
; ROI rgb value: {255, 0, 0}
; ROI npts: 2
;
; ROI name: Corn
; ROI rgb value: {0, 255, 0}
; ROI npts: 1
;  ID   X   Y      Map X       Map Y    B1
    1   6   1  500100.00  4480000.00  4512
    2   2  11  500020.00  4479800.00  4498

    1  14   3  500260.00  4479960.00  3800
"""


@pytest.fixture
def table(tmp_path):
    """Read text as the labels of a scene of 11 x 14; return the labelled pixels and the names."""

    def read(text, encoding="utf-8", known=None, grid=GRID, **options):
        path = tmp_path / "relevés 2024.csv"
        path.write_bytes(text.encode(encoding))
        scene = make_scene(11, 14, 5, labels=None, class_names=known or {}, **grid)
        scene = open_scene(scene, ReadOptions(labels=str(path), **options))
        found = {(r, c): scene.labels[r, c] for r, c in np.argwhere(scene.labels).tolist()}
        return found, scene.class_names

    return read


@given(
    delimiter=st.sampled_from([",", ";", "\t", ", ", "|"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from([[], ["Survey by row and col, 2024"], ["sep=;"], ["# points", ""]]),
    quote=st.sampled_from(["", '"']),
    order=st.permutations(range(4)),
    mapped=st.booleans(),
)
def test_an_untidy_table_reads_like_a_clean_one(
    table, delimiter, ending, encoding, case, title, quote, order, mapped
):
    names = {3: "maïs", 40: "blé d’hiver"}
    rows = [["y", "x", "class id", "name"] if mapped else ["row", "col", "class", "class_name"]]
    rows[0] = [case(name) for name in rows[0]]
    for (row, col), class_id in POINTS.items():
        place = on_map(col + 0.51, row + 0.51)[::-1] if mapped else (row, col)
        cells = [str(n) if "," in delimiter else str(n).replace(".", ",") for n in place]
        rows.append([*cells, class_id, names[class_id]])
    lines = [delimiter.join(f"{quote}{cells[at]}{quote}" for at in order) for cells in rows]
    assert table(ending.join(title + lines), encoding) == (POINTS, names)


@pytest.mark.parametrize(
    "text",
    [
        "x,y,class\n5,0,3\n13,2,40\n1,10,3\n",
        "0,5,3\n2,13,40\n10,1,3\n",
        "row col label\n0 5 3\n2 13 40\n10 1 3\n",
        ',row,col,class,note\n0,0.0,5.0,3.0,\n1,2,13,4e1,"wet,\nmuddy"\n2,10,1,3,\n3,4,4,,\n',
        "row;col;class\n0;5;3\n2;13;40\n10;1;3\n10;1;3\n;;\nTotal;;4\n",
        "Easting (m);Northing (m);Class\n500.110,0;4.479.990,0;3\n500 270;4 479 950;40\n"
        "500030;4479790;3\n900000;4479790;3",
        "ENVI points\nsample,line,class\n5,0,3\n13,2,40\n1,10,3\n",
    ],
    ids=["x is the column", "no header", "spaces", "pandas", "total", "thousands", "title"],
)
def test_ways_to_give_the_same_points(table, text):
    assert table(text)[0] == POINTS


@pytest.mark.parametrize(
    ("header", "crs", "flag"),
    [("lon,lat", "EPSG:4326", None), ("x,y", "EPSG:4326", None), ("x,y", "EPSG:3857", "epsg:3857")],
)
def test_points_are_reprojected(table, header, crs, flag):
    x, y = zip(*(on_map(col + 0.5, row + 0.5) for row, col in POINTS), strict=True)
    rows = zip(*warp.transform("EPSG:32616", crs, x, y), POINTS.values(), strict=True)
    text = f"{header},class\n" + "".join(f"{x},{y},{class_id}\n" for x, y, class_id in rows)
    assert table(text, labels_crs=flag)[0] == POINTS


def test_the_index_base_is_stated_when_it_is_assumed(table, caplog):
    assert table("row,col,class\n1,2,7\n")[0] == {(1, 2): 7}
    assert "counted from 0" in caplog.text and "--index-base 1" in caplog.text
    assert table("row,col,class\n1,2,7\n", index_base=1)[0] == {(0, 1): 7}


def test_names_are_numbered_in_order_or_as_the_scene_knows_them(table):
    text = "row,col,crop\n0,0,Wheat\n0,1,corn\n0,2, wheat \n0,3,NA\n"
    assert table(text) == ({(0, 0): 2, (0, 1): 1, (0, 2): 2}, {1: "corn", 2: "Wheat"})
    assert table("row,col,crop\n0,0,plot 10\n0,1,plot 9\n")[1] == {1: "plot 9", 2: "plot 10"}
    assert table(text, known={4: "Oats", 9: "WHEAT"})[0] == {(0, 0): 9, (0, 1): 10, (0, 2): 9}


def test_spellings_of_one_name_are_one_name(table):
    text = "row,col,class,label\n0,0,4,Maïs doux\n0,1,4,mai\u0308s\xa0doux\n0,2,5,oats\n"
    assert table(text)[1] == {4: "Maïs doux", 5: "oats"}


def test_comments_are_reported_and_numbered_rows_are_none(table, caplog):
    assert table("row,col,class\n0,5,3\n#1,1,1\n2,2,4\n")[0] == {(0, 5): 3, (2, 2): 4}
    assert "line 3" in caplog.text
    assert table("id,row,col,class\n#1,0,5,3\n#2,2,2,4\n")[0] == {(0, 5): 3, (2, 2): 4}


def test_a_disputed_pixel_is_reported_and_left_out(table, caplog):
    assert table("row,col,class\n0,5,3\n4,6,1\n4,6,2\n4,6,1\n")[0] == {(0, 5): 3}
    assert "row 4, column 6" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("row,col,class\n0,5,3\n-1,2,3\n", "line 3: row -1, column 2 is outside"),
        ("row,col,class\n13,0,3\n", "rows and columns exchanged"),
        ("row,col,class\n0,5,3\n1,five,3\n2,2,3\n", "line 3: 'col' is 'five'"),
        ("row,col,class\n0,5,3\n#DIV/0!,4,3\n", "line 3: 'row' is '#DIV/0!'"),
        ("row,col,class\n0,5.5,3\n", "whole numbers"),
        ("row,col,class\n0,5,2.5\n", "holds 2.5"),
        ("row,col,class\n0,5,corn, mown\n", "4 cells under a header of 3"),
        ('row,col,class\n0,5,"corn\n1,2,oats\n', "quote on line 2"),
        ("row,col,class,label\n0,5,1,2\n", "--labels-key"),
        ("row,col\n0,5\n", "no classes"),
        ("row,col,class\n1,6,3\n11,2,3\n", "line 3.*--index-base 1"),
        ("1,5,3\n2,7,4\n", "either order"),
        ("row,col,cover (%)\n0,0,80\n0,1,80\n0,2,35\n", "--labels-key"),
        ("row,col,height\n0,0,8\n0,1,8\n0,2,3\n", "--labels-key"),
        ("row,col,id\n0,0,1\n0,1,2\n0,2,3\n", "--labels-key"),
        ("row,col,plot\n0,0,P1\n0,1,P2\n", "--labels-key"),
        ("row,col,site,art\n0,0,N,oak\n0,1,N,elm\n0,2,S,elm\n", "site, art.*--labels-key"),
        ("row,col,a,b,class\n0,0,1,7,oak\n0,1,1,7,oak\n0,2,2,5,elm\n", "a, b.*--labels-key"),
        (
            "row,col,id,class\n0,0,1,oak\n0,1,1,aok\n0,2,2,elm\n",
            "one 'id' has several names.*aok, oak",
        ),
        ("row,col,id,class\n0,0,0,oak\n0,1,0,oak\n0,2,1,elm\n", "the id 0"),
        ("row,col,id,class\n0,0,0,Non-forest\n0,1,0,Non-forest\n0,2,1,Forest\n", "the id 0"),
        ("row,col,id,class\n0,0,0,Unpaved\n0,1,0,Unpaved\n0,2,1,Paved\n", "the id 0"),
        ("row;col;class\n0;0;12,000\n0;1;11,000\n", "thousands"),
        ("row,col,class\n", "no points"),
        ("a,b,class\n0,5,1\n", "row,col,class"),
        ("x;y;class\n700,110;4479990;3\n", "line 2.*thousands"),
        ("x,y,class\n700000,4479990,3\n", "--labels-crs"),
        (ROI.replace("ID   X   Y      Map X       Map Y", "ID"), "no X and Y"),
        (ROI.replace("npts: 2", "npts: 3"), "should have 4 points"),
        (ROI.replace("14 x 11", "11 x 14"), "drawn on an image of 14 x 11"),
    ],
)
def test_a_doubtful_table_is_refused(table, text, cause):
    with pytest.raises(InputError, match=cause):
        table(text)


def test_map_coordinates_need_a_scene_on_a_map(table):
    with pytest.raises(InputError, match="not on a map grid"):
        table("lon,lat,class\n-87.0,40.4,3\n", grid={})


def test_envi_regions_count_from_one(table):
    assert table(ROI) == ({(0, 5): 1, (10, 1): 1, (2, 13): 2}, {1: "Winter wheat", 2: "Corn"})


def test_a_whole_map_written_as_text(table, labels):
    text = "\n".join(" ".join(f"{value:.6e}" for value in row) for row in labels)
    assert table(text)[0] == {(r, c): labels[r, c] for r, c in np.argwhere(labels).tolist()}


@given(st.integers(-(10**10), 10**10), st.sampled_from([",.", ".,", " ,", "'.", "\u202f,"]))
def test_numbers_with_any_marks(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert parse_number(text) == cents / 100


def test_map_coordinates_on_a_scene_without_a_grid_name_the_cause(table):
    with pytest.raises(InputError, match="needs a georeference"):
        table("x,y,class\n500110,4479990,3\n", grid={})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_only_utf8_is_read(table, encoding):
    name = "blé" if encoding == "cp1252" else "oats"
    with pytest.raises(InputError, match="Save it as UTF-8"):
        table(f"row,col,class\n0,5,{name}\n", encoding)


@pytest.mark.parametrize("key", [None, 0, 1])
@pytest.mark.parametrize(
    "titles", ["id,class", "ID,Label", "class,name", "code,Kultur", "Nummer,Baumart", "c_id,crop"]
)
def test_ids_that_pair_with_names_are_kept(table, titles, key):
    text = f"fid,row,col,{titles},height\n1,0,0,7,Wheat,1.5\n2,0,1,2,Soy,.3\n3,0,2,7,wheat,2\n"
    key = None if key is None else titles.split(",")[key]
    found, names = table(text, labels_key=key)
    assert (found, names) == ({(0, 0): 7, (0, 1): 2, (0, 2): 7}, {2: "Soy", 7: "Wheat"})


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("id,label\n0,0,7,Wheat\n0,1,2,Soy", {2: "Soy", 7: "Wheat"}),
        ("id,label\n0,0,7,Wheat\n0,1,2,Soy\n0,2,0,None\n0,3,2,Soy", {2: "Soy", 7: "Wheat"}),
        ("fid,label\n0,0,1,Wheat\n0,1,2,Soy", {1: "Soy", 2: "Wheat"}),
        ("id,label\n0,0,0,Wheat\n0,1,1,Soy", {1: "Soy", 2: "Wheat"}),
        ("id,label\n0,0,1,Wheat\n0,1,2,Soy\n0,2,3,Wheat", {1: "Soy", 2: "Wheat"}),
        ("year,label\n0,0,2020,Wheat\n0,1,2021,Soy", {1: "Soy", 2: "Wheat"}),
        ("community,cover\n0,0,Heath,80\n0,1,Bog,35\n0,2,Bog,20", {1: "Bog", 2: "Heath"}),
        ("vegetation,cover (%)\n0,0,Heath,80\n0,1,Bog,35\n0,2,Bog,35", {1: "Bog", 2: "Heath"}),
    ],
)
def test_serial_numbers_and_measurements_are_no_class_ids(table, text, names):
    assert table(f"row,col,{text}")[1] == names


def test_a_map_says_whether_its_ids_are_its_own(tmp_path):
    scene = make_scene(11, 14, 5, labels=None, class_names={})
    for title, cell, expected in [("id,class", "4,oak", False), ("class", "oak", True)]:
        (tmp_path / "a.csv").write_text(f"row,col,{title}\n0,0,{cell}\n")
        labels = open_labels(tmp_path / "a.csv").read(scene, ReadOptions())
        assert labels.ids_from_names is expected


def test_pixels_and_coordinates_must_agree_or_be_chosen(table):
    def write(cells):
        places = (on_map(col + 0.3, row + 0.6) for row, col in POINTS)
        rows = zip(places, cells, POINTS.values(), strict=True)
        lines = [f"{x},{y},{row},{col},{i}" for (x, y), (row, col), i in rows]
        return "\n".join(["easting,northing,Row,Column,class", *lines])

    assert table(write(POINTS))[0] == POINTS
    assert table(write([("A", 1), ("A", 2), ("B", 1)]))[0] == POINTS
    plots = write([(1, 1), (1, 2), (2, 1)])
    for grid in (GRID, {}):
        with pytest.raises(InputError, match="Column, Row and easting, northing"):
            table(plots, grid=grid)
    assert table(plots, labels_crs="scene")[0] == POINTS
    assert table(plots, index_base=1)[0] == {(0, 0): 3, (0, 1): 40, (1, 0): 3}


@pytest.mark.parametrize("mark", ",.")
def test_a_mark_is_read_the_one_way_that_fits(table, mark):
    grid = {"crs": "EPSG:27700", "transform": (500_000, 30, 0, 250_000, 0, -30)}
    assert table(f"x;y;class\n500{mark}135;249{mark}925;1\n", grid=grid)[0] == {(2, 4): 1}
    text = f"x;y;class\n5{mark}250;2{mark}125;1\n9{mark}500;3{mark}125;2\n"
    assert table(text, grid={})[0] == {(2, 5): 1, (3, 9): 2}


def test_x_and_y_that_fit_as_pixels_and_on_the_map_are_refused(table):
    grid = {"crs": "EPSG:32616", "transform": (0, 1, 0, 11, 0, -1)}
    with pytest.raises(InputError, match="more than one way"):
        table("x,y,class\n5,2,1\n", grid=grid)
    assert table("x,y,class\n5,2,1\n", grid=grid, index_base=0)[0] == {(2, 5): 1}
    assert table("x,y,class\n5,2,1\n", grid=grid, labels_crs="scene")[0] == {(9, 5): 1}


def test_a_class_of_zero_is_not_dropped_unasked(table, labels):
    text = "row,col,class\n0,0,0\n0,1,1\n0,2,2\n"
    with pytest.raises(InputError, match="the id 0"):
        table(text)
    assert table(text, labels_key="class")[0] == {(0, 1): 1, (0, 2): 2}
    named = "row,col,id,name\n0,0,0,oak\n0,1,0,oak\n0,2,1,elm\n"
    assert table(named, labels_key="name")[1] == {1: "elm", 2: "oak"}
    every_pixel = "".join(f"{row},{col},{i}\n" for (row, col), i in np.ndenumerate(labels))
    assert len(table(f"row,col,class\n{every_pixel}")[0]) == np.count_nonzero(labels) < labels.size


def test_pixels_with_thousands_marks_are_not_taken_for_decimals(tmp_path):
    (tmp_path / "a.csv").write_text('row,col,class\n0,"1,120",1\n2,"1,199",2\n')
    scene = make_scene(3, 1200, 5, labels=None, class_names={})
    ids = open_labels(tmp_path / "a.csv").read(scene, ReadOptions()).ids
    assert np.argwhere(ids).tolist() == [[0, 1120], [2, 1199]]
