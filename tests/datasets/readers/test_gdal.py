"""VRTs and side files, and that none of them leads to the network."""

import http.server
import threading

import numpy as np
import pytest
import rasterio.shutil
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.vrt import WarpedVRT

from capsule_zoo._base.errors import InputError
from support.formats import UTM, braces, write_envi, write_tiff


def vrt(*bands):
    return f'<VRTDataset rasterXSize="14" rasterYSize="11">{"".join(bands)}</VRTDataset>'


def band(name, more="", dtype="UInt16"):
    source = (
        f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename></SimpleSource>'
    )
    return f'<VRTRasterBand dataType="{dtype}">{more}{source}</VRTRasterBand>'


def raw_band(name):
    source = f'<SourceFilename relativeToVRT="1">{name}</SourceFilename>'
    return f'<VRTRasterBand dataType="UInt16" subClass="VRTRawRasterBand">{source}</VRTRasterBand>'


def write_warped(path, cube):
    tiff = write_tiff(path.with_name("source.tif"), cube, crs="EPSG:32616", transform=UTM)
    with rasterio.open(tiff) as image, WarpedVRT(image) as warped:
        rasterio.shutil.copy(warped, path, driver="VRT")
    return path


@pytest.fixture
def server():
    """The address of a server on this machine, and the requests that it gets."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *message):
            requests.append(message)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}/a.tif", requests
        running.shutdown()


def test_a_vrts_bands_keep_their_own_type_and_no_data(tmp_path, read, cube):
    cube[0, 0, 0], cube[1, 1, 1], cube[2, 2, 1] = 0, 7, 0
    for number in (0, 1):
        write_tiff(tmp_path / f"{number}.tif", cube[..., number])
    cube[..., 2].tofile(tmp_path / "2.raw")
    (tmp_path / "inner.vrt").write_text(vrt(band("1.tif")))
    first = band("0.tif", "<NoDataValue>0</NoDataValue>")
    second = band("inner.vrt", "<NoDataValue>7</NoDataValue>", "Float32")
    (tmp_path / "a.vrt").write_text(vrt(first, second, raw_band("2.raw")))
    scene = read(tmp_path / "a.vrt")
    assert np.argwhere(~scene.valid(scene.read())).tolist() == [[0, 0], [1, 1]]
    assert_array_equal(scene.read()[2:], cube[2:, :, :3])


def test_a_warped_vrt_opens_until_its_source_is_gone(tmp_path, read, cube):
    assert_array_equal(read(write_warped(tmp_path / "a.vrt", cube)).read(), cube)
    (tmp_path / "source.tif").unlink()
    with pytest.raises(InputError, match="needs .*source.tif"):
        read(tmp_path / "a.vrt")


@pytest.mark.parametrize("prefix", ["", "/vsicurl/", "/vsizip//vsicurl/", "WMS:", "vrt://"])
@pytest.mark.parametrize("form", ["plain", "nested", "raw", "warped", "lower case", "mask", "wms"])
def test_nothing_is_fetched(tmp_path, read, cube, server, form, prefix):
    address, requests = prefix + server[0], server[1]
    path = write_warped(tmp_path / "a.vrt", cube)
    service = f'<GDAL_WMS><Service name="TMS"><ServerUrl>{address}</ServerUrl></Service></GDAL_WMS>'
    inner = "source.tif.msk" if form == "mask" else "inner.dat"
    (tmp_path / inner).write_text(service if form == "wms" else vrt(band(address)))
    texts = {
        "plain": vrt(band(address)),
        "raw": vrt(raw_band(address)),
        "warped": path.read_text().replace("source.tif", address),
        "lower case": vrt(band(address).replace("SourceFilename", "sourcefilename")),
        "mask": path.read_text(),
    }
    path.write_text(texts.get(form, vrt(band(inner))))
    local = write_tiff(tmp_path / "b.tif", cube)
    for arguments in ((path,), (tmp_path / inner,), (local, path)):
        with pytest.raises(InputError, match="only plain local files"):
            read(*arguments)
    assert not requests


def test_side_files_and_tags_describe_a_geotiff(tmp_path, read, cube, labels):
    keys = {"wavelength": braces(range(500, 507)), "bbl": braces([1, 0, 1, 1, 1, 1, 1])}
    write_envi(tmp_path / "a.tif", cube, keys=keys | {"file type": "TIFF"})
    (tmp_path / "a.tif").unlink()
    path = write_tiff(tmp_path / "b.tif", cube, tags=[{"bbl": f"{n != 5:e}"} for n in range(7)])
    classes = write_tiff(tmp_path / "c.tif", labels % 3)
    names = "<Category/><Category>maïs</Category><Category>oats &amp; rye</Category>"
    (tmp_path / "c.tif.aux.xml").write_text(
        f'<PAMDataset><PAMRasterBand band="1"><CategoryNames>{names}</CategoryNames>'
        "</PAMRasterBand></PAMDataset>",
        "utf-8",
    )
    scene = read(path.rename(tmp_path / "a.tif"), classes)
    assert_allclose(scene.wavelengths, range(500, 507))
    assert np.flatnonzero(~scene.good_bands).tolist() == [1, 5]
    assert scene.class_names == {1: "maïs", 2: "oats & rye"}
