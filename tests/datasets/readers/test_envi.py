import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal

from capsule_zoo._base.errors import InputError
from support.formats import ENVI_TYPES, MAP_INFO, braces, write_envi


@pytest.fixture
def envi(tmp_path, cube):
    return lambda keys=None, **options: write_envi(tmp_path / "a.img", cube, keys=keys, **options)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", ENVI_TYPES)
def test_every_type_in_both_byte_orders(tmp_path, read, cube, dtype, order):
    cube = (cube % 251).astype(dtype)
    scene = read(write_envi(tmp_path / "a.img", cube, "Bil", order))
    assert_array_equal(scene.read(), cube, strict=True)


@pytest.mark.parametrize(
    ("binary", "header"),
    [
        ("a", "a.hdr"),
        ("a.img", "a.img.hdr"),
        ("f1.v2", "f1.v2.hdr"),
        ("f1.v2.DAT", "f1.v2.HDR"),
        ("a.hyspex", "a.hdr"),
        ("a.refl", "a.hdr"),
    ],
)
def test_header_and_binary_find_each_other(tmp_path, read, cube, binary, header):
    write_envi(tmp_path / binary, cube, header=tmp_path / header)
    (tmp_path / header).with_suffix(".sta").write_text("statistics")
    for name in (binary, header):
        assert_array_equal(read(tmp_path / name).read(), cube)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_an_untidy_header(envi, read, cube, encoding):
    header = envi(interleave="bil")
    text = (
        "ENVI\n; samples = 99\ndescription = {\n lines = 3, in µm,\n {nested} }\n"
        "SAMPLES   = 14\n Lines=11\nbands = 7\n\nsensor type =\nheader offset =\nData Type = 12\n"
        "interleave = Bil\nbyte order = 0\nwavelength units = µm\nfoo = a = b\nfwhm = {}\n"
        "wavelength =\n{0.4, 0.5, 0.6,\n 0.7, 0.8,\n 0.9, 1.0,\n}\n"
        "bbl = {1.0, 0.0, 1.0, 1.0, 1.0, 0.0, 1.0}\nreflectance scale factor = 1e4\n"
    )
    header.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    scene = read(header)
    assert_array_equal(scene.read(), cube)
    assert_allclose(scene.wavelengths, np.arange(400, 1001, 100))
    assert np.flatnonzero(~scene.good_bands).tolist() == [1, 5]
    assert scene.scale == 1e-4


@pytest.mark.parametrize(
    ("units", "values", "first"),
    [
        (None, np.linspace(0.45, 2.4, 7), 450),
        ("Unknown", np.arange(450, 457), 450),
        ("Wavenumber", np.linspace(10_000, 4000, 7), 1000),
        ("Index", np.arange(450, 457), None),
        (None, [1, 2, 3, 8, 9, 150, 151], None),
        ("nm", [450, 460], None),
    ],
)
def test_wavelengths_come_in_nanometres(envi, read, units, values, first):
    found = read(envi({"wavelength": braces(values), "wavelength units": units})).wavelengths
    assert found is None if first is None else found[0] == pytest.approx(first)


def test_a_binary_one_line_short_is_refused_with_both_sizes(envi, cli, cube):
    binary = envi(interleave="bil").with_suffix(".img")
    binary.write_bytes(binary.read_bytes()[: -cube[0].nbytes])
    result = cli("inspect", binary)
    assert result.exit_code == 2
    assert f"{cube[1:].nbytes} bytes" in result.stderr and str(cube.nbytes) in result.stderr


def test_a_binary_may_end_in_padding(envi, read, cube):
    binary = envi().with_suffix(".img")
    binary.write_bytes(binary.read_bytes() + b"\r\n" + bytes(99))
    assert_array_equal(read(binary).read(), cube)


def test_a_header_in_utf_16_is_refused_for_that(envi, read):
    header = envi()
    header.write_text(header.read_text(), "utf-16")
    with pytest.raises(InputError, match="as UTF-8"):
        read(header)


def test_band_names_give_wavelengths_only_with_units(envi, read):
    names = [f"{centre} Nanometers" for centre in range(450, 457)]
    assert read(envi({"band names": braces(names)})).wavelengths[-1] == 456
    assert read(envi({"band names": braces(range(450, 457))})).wavelengths is None


def test_a_foreign_file_type_is_named(envi, read, caplog):
    read(envi({"file type": "PCI"}))
    assert "'pci'" in caplog.text


def test_class_names_never_shift_or_get_guessed(envi, tmp_path, read, labels):
    def read_names(listed, classes, encoding="utf-8"):
        keys = {"classes": classes, "class names": listed}
        header = write_envi(tmp_path / "b.img", labels % 3, keys=keys)
        header.write_text(header.read_text("utf-8"), encoding)
        return read(envi(), header).class_names

    assert read_names("{\n none,\n ;oats,\n maïs}", 3) == {1: ";oats", 2: "maïs"}
    for case in (("{oats, rye}", 2), ("{none, oats, wild, rye}", 3), ("{-, é, è}", 3, "latin-1")):
        with pytest.raises(InputError, match="class names"):
            read_names(*case)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"interleave": "bis"}, "not bsq, bil or bip"),
        ({"interleave": None}, "not bsq, bil or bip"),
        ({"data type": 6}, "complex"),
        ({"data type": 77}, "not an ENVI type"),
        ({"byte order": 2}, "not 0 or 1"),
        ({"byte order": None}, "no 'byte order'"),
        ({"data type": 1}, "2156 bytes.* more than the 1078"),
        ({"samples": 13}, "more than"),
        ({"bbl": "{1, 0}"}, "list of 7 numbers"),
        ({"map info": "{UTM, 1, 1, 5000,5, 4000, 30, 30, 16, North, WGS-84}"}, "map info"),
        ({"lines": None}, "no 'lines'"),
        ({"lines": -11}, "not a whole number"),
        ({"LINES": 10}, "both 11 and 10"),
        ({"reflectance scale factor": "10,000"}, "not a plain number"),
        ({"samples": 0}, "at least 1"),
        ({"major frame offsets": "{0, 8}"}, "frame offsets"),
        ({"file type": "ENVI Spectral Library"}, "spectral library"),
        ({"wavelength": "{400, 500"}, "never closed"),
        ({"lines": 10**12}, "truncated"),
        ({"lines": 12, "file compression": 1}, "unpacks to 2156 bytes"),
    ],
)
def test_a_header_that_cannot_be_trusted_is_refused(envi, read, keys, cause):
    with pytest.raises(InputError, match=cause):
        read(envi(keys))


def test_a_missing_or_doubtful_binary_is_named(envi, read):
    header = envi()
    header.with_suffix(".dat").write_bytes(header.with_suffix(".img").read_bytes())
    with pytest.raises(InputError, match=r"a\.img or a\.dat"):
        read(header)
    for suffix in (".img", ".dat"):
        header.with_suffix(suffix).unlink()
    with pytest.raises(InputError, match="binary is missing"):
        read(header)


@pytest.mark.parametrize(
    ("map_info", "epsg"),
    [
        (MAP_INFO, 32616),
        ("UTM, 1.5, 1.5, 500010, 7479990, 20, 30, 33, South, WGS-84", 32733),
        (
            "UTM , 1 , 1 , 736600.1 , 4078126.7 , 2.7 , 2.7 , 12 , North , WGS-84 , rotation=-66",
            32612,
        ),
        ("UTM, 3, 2, 4e5, 4e6, 15, 17, 11, North, WGS-84, rotation=12.5, units=Meters", 32611),
        ("UTM, 1, 1, 440720, 3751320, 60, 60, 11, North,North America 1927", 26711),
        ("Geographic Lat/Lon, 1, 1, -87.1, 40.5, 2e-4, 2e-4, WGS-84, units=Degrees", 4326),
    ],
)
def test_map_info_agrees_with_gdal(envi, read, map_info, epsg):
    header = envi({"map info": f"{{{map_info}}}"})
    scene = read(header)
    with rasterio.open(header.with_suffix(".img")) as reference:
        assert_allclose(scene.transform, reference.transform.to_gdal(), rtol=1e-12, atol=1e-12)
    assert rasterio.CRS.from_wkt(scene.crs).to_epsg() == epsg
    assert scene.envi_georeference == {"map info": map_info}


@pytest.mark.parametrize(
    ("fill", "written"), [(-9999, "-9.999e3"), (np.finfo("f4").min, "-3.4028e38"), (0.1, "0.1")]
)
def test_no_data_is_compared_before_scaling_in_the_files_type(tmp_path, read, cube, fill, written):
    cube = cube.astype("f4")
    cube[2, 3], cube[4, 5, 1] = fill, np.inf
    keys = {"data ignore value": written, "reflectance scale factor": 10000}
    scene = read(write_envi(tmp_path / "a.img", cube, keys=keys))
    assert np.argwhere(~scene.valid(scene.read())).tolist() == [[2, 3], [4, 5]]


def test_classification_names_are_indexed_by_value(envi, tmp_path, read, labels):
    names = ["Unclassified", *(f"crop {n}" for n in range(1, 17))]
    keys = {"file type": "ENVI Classification", "classes": 17, "class names": braces(names)}
    scene = read(envi(), write_envi(tmp_path / "b.img", labels, keys=keys))
    assert_array_equal(scene.labels, labels)
    assert scene.class_names == {n: f"crop {n}" for n in range(1, 17)}


def test_a_label_binary_that_begins_like_json_is_still_a_raster(envi, tmp_path, read, labels):
    labels[0, 0] = ord("{")
    write_envi(tmp_path / "b.img", labels)
    assert_array_equal(read(envi(), tmp_path / "b.img").labels, labels)
