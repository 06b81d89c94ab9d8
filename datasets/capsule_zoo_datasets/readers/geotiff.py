"""TIFF and GeoTIFF, whose bands may be pages."""

import re
import struct
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes import Reader, Variable
from capsule_zoo.scenes.io.arrays import rearrange
from capsule_zoo.scenes.io.band_files import BandStack
from capsule_zoo_datasets.readers import gdal


class GeoTIFFReader(Reader):
    """TIFF, BigTIFF and GeoTIFF, with bands as samples or as pages."""

    priority = -1

    def recognises(self, path: Path, head: bytes) -> bool:
        return head[:4] in (b"II*\x00", b"MM\x00*", b"II+\x00", b"MM\x00+")

    def read(self, path: Path) -> dict[str, Variable]:
        _require_whole_chain(path)
        gdal.require_local(path, set())
        with gdal.open_raster(path.absolute()) as first:
            # rasterio lists them as text, with page 10 before page 2.
            numbers = sorted(int(name.split(":")[1]) for name in first.subdatasets)
            pages = {f"page{n}": f"GTIFF_DIR:{n}:{path.absolute()}" for n in numbers}
            description = first.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
            if first.count == 1 and (stack := _stack_pages(path, first, pages, description)):
                return {"pages": stack}
            # ImageJ lists only the first page of a very large stack, and tifffile can do the same.
            if first.count == 1 and re.search(r'(?m)^images=(?!1$)|"truncated": true', description):
                raise InputError(f"{path}: only the first page is listed. Save it as BigTIFF.")
        if len(pages) < 2:
            return {"image": gdal.describe_image(path, path.absolute())}
        return {key: gdal.describe_image(path, name) for key, name in pages.items()}


def _require_whole_chain(path: Path) -> None:
    """Each page points to the next. GDAL stops at a break, as though there were no more."""
    with path.open("rb") as file:
        magic, seen = file.read(4), set()
        order = "<" if magic.startswith(b"II") else ">"
        # Where the first page's offset is, the types of a count and an offset, and a tag's size.
        start, count, offset, tag_bytes = (8, "Q", "Q", 20) if b"+" in magic else (4, "H", "I", 12)

        def read_number(at: int, kind: str) -> int:
            file.seek(at)
            return int(struct.unpack(order + kind, file.read(struct.calcsize(kind)))[0])

        while (page := read_number(start, offset)) and page not in seen:
            seen.add(page)
            start = page + struct.calcsize(count) + read_number(page, count) * tag_bytes


def _stack_pages(path: Path, first: Any, pages: dict[str, str], text: str) -> Variable | None:
    """Join the pages of the first one's size, which leaves out thumbnails."""
    bands = []
    for name in pages.values():
        with gdal.open_raster(name) as image:
            if (image.shape, image.count) == (first.shape, 1):
                bands.append(Variable(gdal.GDALArray(path, image, [1])))
    if len(bands) < 2:
        return None
    if len(bands) < len(pages):
        notice(f"{path}: {len(pages) - len(bands)} pages of another size are left out.")
    # tifffile saves any array as pages along its first axis, and describes it in JSON.
    usual = "rows,cols,bands" if text.startswith("{") else "bands,rows,cols"
    stated, grid = re.search(r'"axes": "(\w{3})"', text), gdal.find_grid(path, first)
    axes = ",".join(letter if letter in "YX" else "b" for letter in stated[1]) if stated else None
    data = rearrange(BandStack(path, bands), (2, 0, 1))
    return Variable(data, "bands,rows,cols" if grid else axes, usual, nodata=first.nodata, **grid)
