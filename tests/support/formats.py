"""Writers of every readable format and layout. They share no code with the readers."""

import gzip
import json
import warnings
from functools import cache, partial
from importlib.resources import files

import h5py
import numpy as np
import rasterio
from PIL import Image
from scipy.io import savemat

ENVI_TYPES = {"u1": 1, "i2": 2, "i4": 3, "f4": 4, "f8": 5, "u2": 12, "u4": 13, "i8": 14, "u8": 15}
INTERLEAVES = {"bsq": (2, 0, 1), "bil": (0, 2, 1), "bip": (0, 1, 2)}
UTM = rasterio.Affine(20, 0, 500_000, 0, -20, 4_480_000)
V73_HEADER = b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM"
MAP_INFO = "UTM, 1, 1, 500000, 4480000, 20, 20, 16, North, WGS-84, units=Meters"


def on_map(col, row):
    return UTM.c + UTM.a * col, UTM.f + UTM.e * row


@cache
def indian_pines():
    with h5py.File(files("capsule_zoo_datasets") / "data" / "indian_pines.h5") as file:
        return file["cube"][()], file["labels"][()]


def crop(top=20, left=18, rows=11, cols=14, bands=7):
    """A piece of Indian Pines with three different lengths and several classes."""
    cube, labels = indian_pines()
    window = np.s_[top : top + rows, left : left + cols]
    return cube[window][..., 10 : 10 + bands].copy(), labels[window].copy()


def write_envi(path, cube, interleave="bsq", order="<", offset=0, header=None, keys=None):
    """Write a binary and its header. ``keys`` adds to the header; a value of None removes."""
    cube = np.atleast_3d(cube)
    stored = cube.transpose(INTERLEAVES[interleave.lower()]).astype(cube.dtype.newbyteorder(order))
    values = {
        "samples": cube.shape[1],
        "lines": cube.shape[0],
        "bands": cube.shape[2],
        "header offset": offset,
        "data type": ENVI_TYPES[cube.dtype.str[1:]],
        "interleave": interleave,
        "byte order": int(order == ">"),
    } | (keys or {})
    raw = b"\x07" * offset + stored.tobytes()
    path.write_bytes(gzip.compress(raw, mtime=0) if values.get("file compression") else raw)
    header = header or path.with_suffix(".hdr")
    lines = [f"{key} = {value}\n" for key, value in values.items() if value is not None]
    header.write_text("ENVI\n" + "".join(lines), encoding="utf-8")
    return header


def braces(values):
    return "{" + ", ".join(map(str, values)) + "}"


def write_hdf5(path, arrays, attributes=None, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) > 1 else {}))
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)
    return path


def write_v5(path, arrays, **options):
    savemat(path, arrays, appendmat=False, **options)
    return path


def write_v73(path, arrays, header=V73_HEADER):
    """Dictionaries become structs, lists cells, and strings text."""

    def add(group, name, value):
        if isinstance(value, dict):
            node, kind = group.create_group(name), "struct"
            for field, inner in value.items():
                add(node, field, inner)
        elif isinstance(value, list):
            refs = group.file.require_group("#refs#")
            items = [[add(refs, f"{name}{n}", item).ref] for n, item in enumerate(value)]
            node, kind = group.create_dataset(name, data=items, dtype=h5py.ref_dtype), "cell"
        elif isinstance(value, str):
            codes = np.frombuffer(value.encode("utf-16-le"), "<u2")[:, None]
            node, kind = group.create_dataset(name, data=codes), "char"
        else:
            node = group.create_dataset(name, data=np.atleast_2d(value).T)
            kind = {"float64": "double", "float32": "single"}.get(node.dtype.name, node.dtype.name)
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512 if header else 0) as file:
        for name, value in arrays.items():
            add(file, name, value)
    with path.open("r+b") as file:
        file.write(header)
    return path


def write_tiff(path, cube, descriptions=None, tags=None, scales=None, **profile):
    cube = np.atleast_3d(cube)
    profile.setdefault("driver", "GTiff")
    shape = dict(zip(("height", "width", "count"), cube.shape, strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, "w", dtype=cube.dtype, **shape, **profile) as out:
            out.write(cube.transpose(2, 0, 1))
            out.descriptions = descriptions or out.descriptions
            out.scales = scales or out.scales
            for band, values in enumerate(tags or (), 1):
                out.update_tags(band, **values)
    return path


def write_pages(path, array, description=None):
    """A page for each index of the first axis. tifffile describes such an array in JSON."""
    first, *others = (Image.fromarray(np.ascontiguousarray(page)) for page in array)
    options = {"description": json.dumps(description)} if description else {}
    first.save(path, "TIFF", save_all=True, append_images=others, **options)
    return path


def write_npy(path, array):
    np.save(path, array)
    return path


def write_npz(path, arrays, save=np.savez):
    save(path, **arrays)
    return path


def write_neon(path, cube):
    top = "SERC/Reflectance"
    meta = f"{top}/Metadata"
    arrays = {
        f"{top}/Reflectance_Data": cube,
        f"{meta}/Spectral_Data/Wavelength": np.linspace(400, 2500, cube.shape[2]),
        f"{meta}/Coordinate_System/Map_Info": (
            b"UTM,  1.000,  1.000,  367000.00,  4307000.0,  1.0000000,  1.0000000,  18,  North,  "
            b"WGS-84,  units=Meters, 0"
        ),
        f"{meta}/Coordinate_System/EPSG Code": b"32618",
        f"{meta}/Ancillary_Imagery/Dark_Dense_Vegetation_Classification": np.ones_like(
            cube[..., 0]
        ),
        f"{meta}/Ancillary_Imagery/Weather_Quality_Indicator": np.ones((*cube.shape[:2], 3), "u1"),
    }
    attributes = {
        f"{top}/Reflectance_Data": {"Scale_Factor": [10000.0], "Data_Ignore_Value": [-9999.0]},
        top: {"Band_Window_1_Nanometers": [1340, 1460], "Band_Window_2_Nanometers": [1790, 1955]},
    }
    return write_hdf5(path, arrays, attributes, compression="gzip")


def write_prisma(path, cube):
    """Descending bands, an unused one in each detector, and one overlap between the two."""
    count = cube.shape[2]
    centres = np.linspace(400, 2500, count)
    half = count // 2
    chosen = {"Vnir": [*range(half - 1), half], "Swir": [half - 1, *range(half + 1, count)]}
    arrays, root = {}, {"Epsg_Code": 32632}
    for (detector, bands), top in zip(chosen.items(), (0.5, 0.8), strict=True):
        stored = np.dstack([np.zeros_like(cube[..., 0]), cube[..., bands[::-1]]])
        name = f"HDFEOS/SWATHS/PRS_L2D_HCO/Data Fields/{detector.upper()}_"
        arrays[f"{name}Cube"] = stored.transpose(0, 2, 1)
        arrays[f"{name}PIXEL_L2_ERR_MATRIX"] = np.zeros_like(arrays[f"{name}Cube"], "u1")
        root[f"List_Cw_{detector}"] = [0, *centres[bands[::-1]]]
        root |= {f"L2Scale{detector}Min": 0.01, f"L2Scale{detector}Max": top}
    root |= {"Product_ULcorner_easting": 600_015.0, "Product_ULcorner_northing": 5_000_015.0}
    root["Product_LRcorner_easting"] = 600_015.0 + 30 * (cube.shape[1] - 1)
    root["Product_LRcorner_northing"] = 5_000_015.0 - 30 * (cube.shape[0] - 1)
    return write_hdf5(path, arrays, {"/": root})


def write_emit(path, cube):
    rows, cols, bands = cube.shape
    arrays = {
        "reflectance": cube,
        "sensor_band_parameters/wavelengths": np.linspace(400, 2500, bands),
        "sensor_band_parameters/fwhm": np.full(bands, 8.5),
        "sensor_band_parameters/good_wavelengths": (np.arange(bands) != 2).astype("u1"),
        "location/glt_x": np.ones((rows, cols), "i4"),
        "location/elev": np.ones((rows, cols)),
    }
    root = {"geotransform": [10.0, 0.1, 0, 50, 0, -0.1], "spatial_ref": 'GEOGCS["WGS 84"]'}
    return write_hdf5(path, arrays, {"/": root, "reflectance": {"_FillValue": [-9999.0]}})


def write_netcdf(path, cube, labels, dimensions=("band", "y", "x")):
    """Dimension scales and a grid mapping, as xarray saves them."""
    rows, cols, bands = cube.shape
    scales = {
        "y": 4_480_000 - 10 - 20.0 * np.arange(rows),
        "x": 500_000 + 10 + 20.0 * np.arange(cols),
        "band": np.arange(1, bands + 1),
    }
    with h5py.File(path, "w") as file:
        for name, values in scales.items():
            file[name] = values
            file[name].make_scale(name)
        file["spatial_ref"] = 0
        file["spatial_ref"].attrs["crs_wkt"] = rasterio.CRS.from_epsg(32616).to_wkt()
        for name, values in (("refl", cube), ("cover", labels)):
            own = list(scales)[: values.ndim]
            kept = [dimension for dimension in dimensions if dimension in own]
            file[name] = values.transpose([own.index(dimension) for dimension in kept])
            for axis, dimension in enumerate(kept):
                file[name].dims[axis].attach_scale(file[dimension])
    return path


def flattened(cube, labels):
    rows, cols, bands = cube.shape
    spectra = cube.reshape(rows * cols, bands, order="F").T
    sizes = {"nRow": np.uint8(rows), "nCol": np.uint8(cols), "nBand": np.uint8(bands + 3)}
    return {"Y": spectra, "gt": labels.ravel("F"), "A": np.ones((3, rows * cols))} | sizes


def _envi(folder, cube, labels, by_header=True, **options):
    header = write_envi(folder / "flight 1.2.img", cube, **options)
    classes = write_envi(folder / "fields", labels, header=folder / "fields.hdr")
    return (header, classes) if by_header else (folder / "flight 1.2.img", folder / "fields")


def _tiff(folder, cube, labels, **profile):
    return write_tiff(folder / "a.tif", cube, **profile), write_tiff(folder / "b.tif", labels)


def _gdal(folder, cube, labels, suffix, **profile):
    profile |= {"crs": "EPSG:32616", "transform": UTM}
    pairs = (("a", cube), ("b", labels))
    return [write_tiff(folder / f"{name}{suffix}", array, **profile) for name, array in pairs]


def _pages(folder, cube, labels, axes, described):
    array = cube.transpose(axes)
    description = {"shape": array.shape} if described else None
    Image.fromarray(labels).save(folder / "b.png")
    return write_pages(folder / "a.tif", array, description), folder / "b.png"


def _matlab(folder, cube, labels, write, layout):
    if layout == "two files":
        return write(folder / "a.mat", {"pav": cube}), write(folder / "b.mat", {"map": labels})
    struct = {"HSI": {"about": "a crop", "inner": {"img": cube}, "truth": labels}}
    return write(folder / "a.mat", struct if layout == "struct" else flattened(cube, labels)), None


def _together(folder, cube, labels, write, suffix, axes):
    arrays = {"arr_0": cube.transpose(axes), "arr_1": labels}
    return write(folder / f"a{suffix}", arrays), None


def _npy(folder, cube, labels, axes, order):
    stored = np.asarray(cube.transpose(axes), order=order)
    return write_npy(folder / "a.npy", stored), write_npy(folder / "b.npy", labels.astype(">f4"))


def _sensor(folder, cube, labels, write):
    return write(folder / "a.h5", cube), write_npy(folder / "b.npy", labels)


def _netcdf(folder, cube, labels, dimensions):
    return write_netcdf(folder / "a.nc", cube, labels, dimensions), None


def _layouts():
    containers = {
        "hdf5": (write_hdf5, ".h5"),
        "hdf5 chunked": (partial(write_hdf5, compression="gzip"), ".he5"),
        "npz": (write_npz, ".npz"),
        "npz compressed": (partial(write_npz, save=np.savez_compressed), ".npz"),
        "mat v5": (write_v5, ".mat"),
        "mat v7": (partial(write_v5, do_compression=True), ".mat"),
        "mat v7.3": (write_v73, ".mat"),
    }
    for interleave, axes in INTERLEAVES.items():
        for order in "<>":
            options = {"interleave": interleave, "order": order, "by_header": order == "<"}
            yield f"envi {interleave} {order}", partial(_envi, offset=37, **options)
        for name, (write, suffix) in containers.items():
            yield f"{name} {interleave}", partial(_together, write=write, suffix=suffix, axes=axes)
        for order in "CF":
            yield f"npy {interleave} {order}", partial(_npy, axes=axes, order=order)
    yield "envi gzip", partial(_envi, keys={"file compression": 1})
    for name in ("mat v5", "mat v7", "mat v7.3"):
        for layout in ("two files", "struct", "flattened"):
            yield f"{name} {layout}", partial(_matlab, write=containers[name][0], layout=layout)
    yield "tiff pixel", partial(_tiff, interleave="pixel", compress="lzw")
    yield "tiff band", partial(_tiff, interleave="band", crs="EPSG:32616", transform=UTM)
    yield "tiff tiled", partial(_tiff, tiled=True, blockxsize=16, blockysize=16, compress="deflate")
    yield "erdas", partial(_gdal, suffix=".img", driver="HFA")
    yield "esri bil", partial(_gdal, suffix=".bil", driver="EHdr")
    lossless = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    yield "jpeg 2000", partial(_gdal, suffix=".jp2", **lossless)
    yield "bigtiff", partial(_tiff, bigtiff="yes", endianness="big")
    for interleave in ("bsq", "bip"):
        for described in (False, True):
            options = {"axes": INTERLEAVES[interleave], "described": described}
            yield f"tiff pages {interleave}{' described' * described}", partial(_pages, **options)
    for dimensions in (("band", "y", "x"), ("x", "y", "band")):
        yield f"netcdf {' '.join(dimensions)}", partial(_netcdf, dimensions=dimensions)
    for name, write in (("neon", write_neon), ("prisma", write_prisma), ("emit", write_emit)):
        yield name, partial(_sensor, write=write)


# Each takes a folder, a cube and its labels, and returns the cube's file and any label file.
LAYOUTS = dict(_layouts())
