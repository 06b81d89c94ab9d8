"""Picking the cube, its axes and its metadata in MATLAB, HDF5, NumPy and TIFF files."""

from functools import partial

import h5py
import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from scipy import sparse

import capsule_zoo as cz
from capsule_zoo import registry
from capsule_zoo._base.errors import InputError
from capsule_zoo.scenes import FileArray, Variable, open_scene
from support import formats
from support.formats import crop, write_hdf5, write_npy, write_tiff, write_v5, write_v73

matlab_versions = pytest.mark.parametrize(
    "write", [write_v5, partial(write_v5, do_compression=True), write_v73], ids=["5", "7", "7.3"]
)


@pytest.mark.parametrize("layout", ["envi bil >", "hdf5 bsq", "npy bip F", "mat v7.3 struct"])
def test_the_cube_stays_on_disk(tmp_path, read, cube, labels, layout):
    assert isinstance(read(*formats.LAYOUTS[layout](tmp_path, cube, labels)).cube, FileArray)


def test_a_file_is_known_by_its_content(tmp_path, read, cube):
    for write, name in ((write_hdf5, "a.mat"), (write_v5, "a.h5"), (write_v73, "a")):
        assert_array_equal(read(write(tmp_path / name, {"x": cube})).read(), cube)


@pytest.mark.parametrize("header", [b"MATLAB 7.3 MAT-file", b""], ids=["text only", "repacked"])
def test_v73_is_reversed_even_without_its_header(tmp_path, read, cube, header):
    assert_array_equal(read(write_v73(tmp_path / "a.h5", {"x": cube}, header)).read(), cube)


@matlab_versions
def test_matlab_names_and_wavelengths(tmp_path, read, cube, labels, write):
    names = [f"maïs {n}" for n in range(1, 17)]
    cell = names if write is write_v73 else np.array(names, object)
    arrays = {"x": cube, "gt": labels.astype(float), "class_names": cell, "note": "x" * 14}
    scene = read(write(tmp_path / "a.mat", arrays | {"wl": np.linspace(0.4, 1, 7)}))
    assert scene.class_names == dict(enumerate(names, 1))
    assert_allclose(scene.wavelengths, np.arange(400, 1001, 100))
    assert_array_equal(scene.labels, labels)


def test_sparse_labels_among_things_that_are_no_rasters(tmp_path, read, cube, labels):
    arrays = {
        "x": cube,
        "gt": sparse.csc_matrix(labels.astype(float)),
        "fft": cube.astype(complex),
        "graph": sparse.eye(10_000),
        "empty": np.empty((0, 0)),
        "records": np.zeros(600, [("a", float), ("b", float)]),
    }
    assert_array_equal(read(write_v5(tmp_path / "a.mat", arrays)).labels, labels)


@matlab_versions
def test_a_flattened_cube_beside_a_preview_and_a_label_map(tmp_path, read, write):
    cube, labels = crop(rows=17, cols=19)
    arrays = formats.flattened(cube, labels) | {"gt": labels, "rgb": cube[..., :3].astype("u1")}
    scene = read(write(tmp_path / "a.mat", arrays))
    assert_array_equal(scene.read(), cube)
    assert_array_equal(scene.labels, labels)


@pytest.mark.parametrize("has_preview", [False, True])
def test_a_flattened_cube_whose_order_of_pixels_is_unknown_is_refused(tmp_path, read, has_preview):
    cube, labels = crop(rows=17, cols=19)
    arrays = formats.flattened(cube, labels) | ({"rgb": cube[..., :3]} if has_preview else {})
    other_names = {name.replace("nRow", "H").replace("nCol", "W"): a for name, a in arrays.items()}
    paths = formats.write_npz(tmp_path / "a.npz", arrays), write_v5(tmp_path / "a.mat", other_names)
    for path in paths:
        with pytest.raises(InputError, match="Reshape a flattened cube"):
            read(path)
        if has_preview:
            assert_array_equal(read(path, cube_key="rgb").read(), cube[..., :3])


def test_two_cubes_are_listed_with_the_flag(tmp_path, read, cube):
    path = write_hdf5(tmp_path / "a.h5", {"day/radiance": cube, "day/reflectance": cube + 1})
    with pytest.raises(InputError, match="day/radiance.*day/reflectance.*--cube-key"):
        read(path)
    assert_array_equal(read(path, cube_key="Reflectance").read(), cube + 1)
    with pytest.raises(InputError, match="Did you mean 'day/radiance'"):
        read(path, cube_key="day/radience")


@pytest.mark.parametrize("shape", [(30, 41, 20), (20, 20, 60), (30, 41, 4)])
def test_with_no_evidence_bands_first_is_not_taken_for_the_usual_order(tmp_path, read, shape):
    cube = formats.indian_pines()[0][: shape[0], : shape[1], :: 200 // shape[2]][..., : shape[2]]
    assert_array_equal(read(write_npy(tmp_path / "a.npy", cube)).read(), cube)
    path = write_npy(tmp_path / "b.npy", cube.transpose(2, 0, 1))
    with pytest.raises(InputError, match="--axes bands,rows,cols"):
        read(path)
    assert_array_equal(read(path, axes="bands,rows,cols").read(), cube)
    assert_array_equal(open_scene(path, bands=shape[2]).read(), cube)
    with pytest.raises(InputError, match="once each"):
        read(path, axes="rows,rows,bands")


def test_wavelengths_settle_the_axes_before_a_stale_interleave(tmp_path, read, cube):
    arrays = {"x": cube.transpose(2, 0, 1), "meta/wavelength": np.linspace(400, 1000, 7)}
    path = write_hdf5(tmp_path / "a.h5", arrays, {"x": {"interleave": "bil"}})
    assert_array_equal(read(path).read(), cube)


def test_conflicting_evidence_lists_the_choices(tmp_path, read, cube, labels):
    path = write_hdf5(tmp_path / "a.h5", {"x": cube, "y": labels, "wl": np.linspace(400, 900, 11)})
    with pytest.raises(InputError, match="--axes bands,rows,cols .* or --axes rows,cols,bands"):
        read(path)


def test_labels_that_fit_only_transposed_name_the_flag(tmp_path, read, cube, labels):
    path = write_hdf5(tmp_path / "a.h5", {"x": cube.T, "gt": labels})
    with pytest.raises(InputError, match="transposed. Pass --axes bands,cols,rows"):
        read(path)
    assert_array_equal(read(path, axes="bands,cols,rows").read(), cube)


def test_a_map_without_names_turns_with_its_square_cube(tmp_path, read):
    cube, labels = crop(rows=12, cols=12)
    arrays = {"x": cube.T, "gt": labels.T}
    scene = read(write_hdf5(tmp_path / "a.h5", arrays, {"x": {"axes": "band,x,y"}}))
    assert_array_equal(scene.read(), cube)
    assert_array_equal(scene.labels, labels)


def test_netcdf_scaling_and_grid(tmp_path, read, cube, labels):
    scene = read(formats.write_netcdf(tmp_path / "a.nc", cube, labels))
    assert scene.transform == formats.UTM.to_gdal() and "16N" in scene.crs
    assert scene.wavelengths is None
    attributes = {"x": {"scale_factor": [0.5], "add_offset": [3.0], "_FillValue": [65535]}}
    scene = read(write_hdf5(tmp_path / "b.nc", {"x": cube[None]}, attributes))
    assert (scene.shape, scene.scale, scene.offset, scene.nodata) == (cube.shape, 0.5, 3, 65535)


def test_coordinates_come_before_a_transform_which_may_be_in_affine_order(
    tmp_path, read, cube, labels
):
    path = formats.write_netcdf(tmp_path / "a.nc", cube, labels)
    with h5py.File(path, "r+") as file:
        file["refl"].attrs["transform"] = (20, 0, 400_000, 0, -20, 4_000_000)
    assert read(path).transform == formats.UTM.to_gdal()
    path = write_hdf5(tmp_path / "b.nc", {"x": cube}, {"x": {"transform": formats.UTM[:6]}})
    assert read(path).transform == formats.UTM.to_gdal()


def test_shorts_that_are_marked_unsigned(tmp_path, read, cube):
    cube += 40_000
    cube[1, 2, 3], cube[4, 5, 6] = 65_530, 7
    marks = {"_Unsigned": "true", "_FillValue": np.int16(-6), "missing_value": 7}
    scene = read(write_hdf5(tmp_path / "a.nc", {"x": cube.view("i2")}, {"x": marks}))
    assert_array_equal(scene.read(), cube, strict=True)
    assert np.argwhere(~scene.valid(scene.read())).tolist() == [[1, 2], [4, 5]]
    cz.scenes.convert_scene(tmp_path / "a.nc", tmp_path / "b.h5")
    assert_array_equal(read(tmp_path / "b.h5").valid(cube), scene.valid(cube))


def test_a_variable_for_each_wavelength_makes_one_cube(tmp_path, read, cube):
    centres, cube[1, 2, 3] = range(700, 1400, 100), 7
    arrays = {f"Rw_{centre}": cube[..., band] for band, centre in enumerate(centres)}
    marks = {f"Rw_{centre}": {"wavelength": centre, "missing_value": [9, 7]} for centre in centres}
    scene = read(write_hdf5(tmp_path / "a.nc", arrays | {"lat": cube[..., 0] / 7}, marks))
    assert_array_equal(scene.read(), cube)
    assert_allclose(scene.wavelengths, centres)
    assert np.argwhere(~scene.valid(scene.read())).tolist() == [[1, 2]]


def test_of_two_lists_of_wavelengths_the_one_that_fits_is_taken(tmp_path, read, cube):
    lists = {"p/wavelength": np.arange(400, 430), "p/wavelength_3d": np.arange(500, 507)}
    assert read(write_hdf5(tmp_path / "a.nc", {"g/Rrs": cube} | lists)).wavelengths[0] == 500


def test_tanager_has_a_grid_and_its_masks_are_no_labels(tmp_path, read, cube, labels):
    top = "HDFEOS/GRIDS/HYP"
    arrays = {
        f"{top}/Data Fields/surface_reflectance": cube.transpose(2, 0, 1),
        f"{top}/Data Fields/nodata_pixels": (labels > 0).astype("u1"),
        "HDFEOS INFORMATION/StructMetadata.0": (
            b"UpperLeftPointMtrs=(500000.0,4480000.0)\n\tLowerRightMtrs=(500280.0,4479780.0)\n"
        ),
    }
    scene = read(write_hdf5(tmp_path / "a.h5", arrays, {top: {"epsg_code": 32616}}))
    assert_array_equal(scene.read(), cube)
    assert (scene.transform, scene.labels) == (formats.UTM.to_gdal(), None) and "16N" in scene.crs


def test_neon(tmp_path, read, cube):
    scene = read(formats.write_neon(tmp_path / "a.h5", cube.astype("i2")))
    assert (scene.scale, scene.nodata, scene.labels) == (1e-4, -9999, None)
    assert scene.wavelengths[~scene.good_bands].tolist() == [1450, 1800]
    assert scene.transform == (367_000, 1, 0, 4_307_000, 0, -1) and "18N" in scene.crs


def test_prisma(tmp_path, read, cube):
    cube[1, 2] = 0
    scene = read(formats.write_prisma(tmp_path / "a.he5", cube))
    assert_allclose(scene.wavelengths, np.linspace(400, 2500, 7))
    assert_allclose(65535 * scene.scale + scene.offset, [0.5, 0.5, 0.8, 0.5, 0.8, 0.8, 0.8])
    assert np.argwhere(~scene.valid(scene.read())).tolist() == [[1, 2]]
    assert scene.transform == (600_000, 30, 0, 5_000_030, 0, -30) and "32N" in scene.crs


def test_emit_is_not_put_on_the_grid_of_its_lookup_table(tmp_path, read, cube):
    scene = read(formats.write_emit(tmp_path / "a.nc", cube.astype("f4")))
    assert (scene.transform, scene.crs, scene.labels, scene.nodata) == (None, None, None, -9999)
    assert np.flatnonzero(~scene.good_bands).tolist() == [2]


@pytest.mark.parametrize(
    "options",
    [
        {"descriptions": [f"Band {n} ({n}50.5 nm)" for n in range(3, 10)]},
        {"descriptions": [f"{n}50,5 nm" for n in range(3, 10)]},
        {"descriptions": [f"{n}50.5 nm" if n < 7 else f"0.{n}505 um" for n in range(3, 10)]},
        {"tags": [{"wavelength": f"0.{n}505"} for n in range(3, 10)]},
    ],
)
def test_geotiff_metadata(tmp_path, read, cube, options):
    grid = {"crs": "EPSG:32616", "transform": formats.UTM, "nodata": 65535, "scales": [0.5] * 7}
    scene = read(write_tiff(tmp_path / "a!#1.tif", cube, **grid, **options))
    assert_allclose(scene.wavelengths, np.arange(350.5, 1000, 100))
    assert (scene.transform, scene.nodata, scene.scale) == (formats.UTM.to_gdal(), 65535, 0.5)
    with pytest.raises(InputError, match="contradicts"):
        read(scene.source, axes="rows,cols,bands")


def _hide_top(path, rows, inside=True):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=inside), rasterio.open(path, "r+") as image:
        image.write_mask(np.indices(image.shape)[0] >= rows)
    return path


@pytest.mark.parametrize("inside", [True, False], ids=["in the file", ".msk"])
@pytest.mark.parametrize(("dtype", "nodata"), [("u2", None), ("f4", None), ("i2", -9999)])
def test_a_mask_band_hides_pixels(tmp_path, read, cube, dtype, nodata, inside):
    path = write_tiff(tmp_path / "a.tif", cube.astype(dtype), transform=formats.UTM, nodata=nodata)
    scene = read(_hide_top(path, 3, inside))
    assert_array_equal(scene.valid(scene.read()), np.indices((11, 14))[0] >= 3)
    assert_array_equal(scene.read()[3:], cube[3:])
    assert scene.valid(scene.read(slice(2, 4), slice(5, 6))).tolist() == [[False], [True]]


def test_labels_under_a_mask_band_are_unlabelled(tmp_path, read, cube, labels):
    labels[:3] = 77
    path = _hide_top(write_tiff(tmp_path / "b.tif", labels, transform=formats.UTM), 3)
    scene = read(write_tiff(tmp_path / "a.tif", cube, transform=formats.UTM), path)
    assert_array_equal(scene.labels, np.where(labels == 77, 0, labels))


def test_an_alpha_band_is_no_measurement(tmp_path, read, cube, caplog):
    seen = np.indices((11, 14))[1] >= 2
    values = np.dstack([cube, seen * 65535]).astype("u2")
    path = write_tiff(tmp_path / "a.tif", values, transform=formats.UTM)
    with rasterio.open(path, "r+") as image:
        image.colorinterp = [*image.colorinterp[:-1], ColorInterp.alpha]
    scene = read(path)
    assert scene.good_bands.tolist() == [True] * 7 + [False]
    assert "band 8 is an alpha band" in caplog.text and scene.nodata is None
    assert_array_equal(scene.valid(scene.read()), seen)
    cz.scenes.convert_scene(path, tmp_path / "b.h5")
    assert_array_equal(read(tmp_path / "b.h5").valid(scene.read()), seen)


def test_near_infrared_that_is_marked_as_alpha_is_a_band(tmp_path, read):
    values = np.random.default_rng(0).integers(0, 200, (11, 14, 4), np.uint8)
    values[0, 0, 3] = 0
    path = write_tiff(tmp_path / "a.tif", values, transform=formats.UTM)
    with rasterio.open(path) as image:
        assert image.colorinterp[3] == ColorInterp.alpha
    scene = read(path)
    assert scene.usable_bands.all()
    assert_array_equal(scene.read(), values)


def test_control_points_place_a_cube_only_if_they_form_a_grid(tmp_path, read, cube, caplog):
    points = [GroundControlPoint(r, c, 5e5 + c, 4e6 - r) for r, c in ((0, 0), (0, 9), (9, 0))]
    scene = read(write_tiff(tmp_path / "a.tif", cube, gcps=points, crs="EPSG:32616"))
    assert scene.transform == pytest.approx((5e5, 1, 0, 4e6, 0, -1)) and "16N" in scene.crs
    points.append(GroundControlPoint(9, 9, 5e5 + 20, 4e6 - 9))
    assert read(write_tiff(tmp_path / "b.tif", cube, gcps=points, crs="EPSG:32616")).crs is None
    assert "control points" in caplog.text


def test_band_descriptions_in_latin_1_do_not_stop_the_reading(tmp_path, read, cube):
    path = write_tiff(tmp_path / "a.tif", cube, descriptions=["0.5 um"] * 7)
    path.write_bytes(path.read_bytes().replace(b" um", " µm".encode("latin-1")))
    assert_array_equal(read(path).read(), cube)


def test_pages_are_bands_unless_an_array_was_saved_as_them(tmp_path, read, cube):
    bands_first = cube.transpose(2, 0, 1)
    for array, description, axes in (
        (bands_first, None, None),
        (bands_first, {"shape": bands_first.shape, "axes": "CYX"}, None),
        (cube, {"shape": cube.shape}, None),
        (cube, None, "rows,cols,bands"),
    ):
        scene = read(formats.write_pages(tmp_path / "a.tif", array, description), axes=axes)
        assert_array_equal(scene.read(), cube)
        assert scene.transform is None


@pytest.mark.parametrize("types", [("u1", "u2", "f4"), ("f4", "u1", "i4"), ("u1", "u2", "u1")])
def test_pages_of_mixed_types_keep_their_values(tmp_path, read, cube, types, caplog):
    extremes = {"u1": 201, "u2": 60_001, "i4": 2**24 + 1, "f4": -0.25}
    pages = [(cube[..., band] % 200 + 1).astype(kind) for band, kind in enumerate(types)]
    for page, kind in zip(pages, types, strict=True):
        page[3, 4] = extremes[kind]
    path = formats.write_pages(tmp_path / "a.tif", [*pages, pages[0][:4, :5]])
    assert_array_equal(read(path).read(), np.dstack(pages))
    assert "1 pages of another size" in caplog.text


def test_a_stack_that_lists_only_its_first_page_is_refused(tmp_path, read, cube):
    path = formats.write_pages(
        tmp_path / "a.tif", cube[:1], {"shape": cube.shape, "truncated": True}
    )
    with pytest.raises(InputError, match="only the first page"):
        read(path)


@pytest.mark.parametrize("fill", [0, -9999])
def test_undeclared_fill_and_empty_bands_are_found(tmp_path, read, cube, fill, caplog):
    cube = cube.astype("f4")
    cube[..., 0], cube[1:, :, 4], cube[5, 5, 2] = np.nan, np.nan, 0
    cube[:, :2] = fill
    scene = read(write_npy(tmp_path / "a.npy", cube))
    assert np.flatnonzero(~scene.good_bands).tolist() == [0, 4]
    assert_array_equal(scene.valid(scene.read()), np.broadcast_to(np.arange(14) >= 2, (11, 14)))
    assert f"not data: {fill}." in caplog.text and "bands 1,5" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "fill", "is_fill"),
    [("u2", 65535, True), ("i2", 32767, True), ("f4", 9.96921e36, True), ("u1", 255, False)],
)
def test_undeclared_fill_at_the_top_of_the_range(tmp_path, read, cube, dtype, fill, is_fill):
    cube = (cube // 100).astype(dtype)
    cube[:, :2] = fill
    scene = read(write_npy(tmp_path / "a.npy", cube))
    assert_array_equal(scene.valid(scene.read()), np.indices((11, 14))[1] >= 2 * is_fill)


def test_drop_bands_by_number_and_wavelength(tmp_path, read, cube):
    path = write_hdf5(tmp_path / "a.h5", {"x": cube, "wl": np.linspace(400, 1000, 7)})
    scene = read(path, drop_bands="1-2, 750 - 900 nm")
    assert np.flatnonzero(scene.good_bands).tolist() == [2, 3, 6]
    for text, cause in (("0", "from 1 to 7"), ("8", "from 1 to 7"), ("1-7", "every band")):
        with pytest.raises(InputError, match=cause):
            read(path, drop_bands=text)


def test_a_strangers_reader_comes_before_the_general_one(tmp_path, read, cube, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    @cz.register("reader", "doubling")
    class Doubling(cz.Reader):
        def recognises(self, path, head):
            return path.suffix == ".npy"

        def read(self, path):
            return {"x": Variable(np.load(path) * 2)}

    assert_array_equal(read(write_npy(tmp_path / "a.npy", cube)).read(), cube * 2)
