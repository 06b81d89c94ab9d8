"""TIFF and GeoTIFF, whose bands may be pages."""

import json
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.scenes import FileArray, Reader, Variable
from capsule_zoo_datasets.readers.gdal import describe_image, find_grid
from capsule_zoo_datasets.readers.gdal_files import open_raster, require_local

MAX_PAGES = 10_000
# Where the first page's offset is, the types of a count and of an offset, and a tag's size.
_CLASSIC, _BIGTIFF = (4, "H", "I", 12), (8, "Q", "Q", 20)


class GeoTIFFReader(Reader):
    """TIFF, BigTIFF and GeoTIFF, with bands as samples or as pages."""

    priority = -1

    def recognises(self, path: Path, head: bytes) -> bool:
        return head[:4] in (b"II*\x00", b"MM\x00*", b"II+\x00", b"MM\x00+")

    def read(self, path: Path) -> dict[str, Variable]:
        _require_whole_chain(path)
        require_local(path, set())
        with open_raster(path.absolute()) as first:
            # rasterio lists them as text, with page 10 before page 2.
            pages = sorted(int(name.split(":")[1]) for name in first.subdatasets)
            description = first.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")
            if len(pages) > 1 and first.count == 1 and (stack := _stack(path, first, pages)):
                return {"pages": stack}
            # ImageJ lists only the first page of a very large stack, and tifffile can do the same.
            if first.count == 1 and re.search(r'(?m)^images=(?!1$)|"truncated": true', description):
                raise InputError(
                    f"{path}: it is a stack of which only the first page is listed. Save it as "
                    "BigTIFF or as ENVI."
                )
            if len(pages) < 2:
                return {"image": describe_image(path, first)}
        variables = {}
        for page in pages:
            with open_raster(f"GTIFF_DIR:{page}:{path.absolute()}") as image:
                variables[f"page{page}"] = describe_image(path, image)
        return variables


def _require_whole_chain(path: Path) -> None:
    """Each page points to the next. GDAL stops at a break, as though there were no more."""
    seen = set()
    with path.open("rb") as file:
        magic = file.read(4)
        order = "<" if magic.startswith(b"II") else ">"
        first, count_type, offset_type, tag_bytes = _BIGTIFF if b"+" in magic else _CLASSIC

        def number(at: int, kind: str) -> int:
            file.seek(at)
            return int(struct.unpack(order + kind, file.read(struct.calcsize(kind)))[0])

        page = number(first, offset_type)
        while page and page not in seen:
            seen.add(page)
            if len(seen) > MAX_PAGES:
                raise InputError(f"{path}: it has over {MAX_PAGES:,} pages. Export it as bands.")
            tags = struct.calcsize(count_type) + number(page, count_type) * tag_bytes
            page = number(page + tags, offset_type)


def _open_page(path: Path, page: int) -> Any:
    """Open a page for its values alone. Seeking side files and a CRS for each would be slow."""
    name = f"GTIFF_DIR:{page}:{path.absolute()}"
    return open_raster(name, GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR", GDAL_GEOREF_SOURCES="NONE")


class _Pages(FileArray):
    """A band from each page, as (bands, rows, cols)."""

    def __init__(self, path: Path, first: Any, pages: list[int]) -> None:
        super().__init__(path, (len(pages), *first.shape), first.dtypes[0])
        self.pages = pages

    def read(self, window: tuple[slice, ...]) -> NDArray[Any]:
        bands, rows, cols = window
        area, planes = ((rows.start, rows.stop), (cols.start, cols.stop)), []
        for page in self.pages[bands]:
            with _open_page(self.path, page) as image:
                planes.append(image.read(1, window=area))
        return np.stack(planes)


def _stack(path: Path, first: Any, pages: list[int]) -> Variable | None:
    """Join the pages that are like the first, which leaves out thumbnails."""
    alike = []
    for page in pages:
        with _open_page(path, page) as image:
            if (image.shape, image.dtypes) == (first.shape, first.dtypes):
                alike.append(page)
    if len(alike) < 2:
        return None
    if len(alike) < len(pages):
        notice(f"{path}: {len(pages) - len(alike)} pages of another size or type are left out.")
    axes, usual = None, "bands,rows,cols"
    # tifffile saves any array as pages along its first axis, and describes it in JSON.
    with suppress(AttributeError, ValueError):
        letters = json.loads(first.tags().get("TIFFTAG_IMAGEDESCRIPTION", "")).get("axes", "")
        usual = "rows,cols,bands"
        if len(letters) == 3 and {"Y", "X"} < set(letters):
            axes = ",".join(letter if letter in "YX" else "bands" for letter in letters)
    if grid := find_grid(path, first):
        axes = "bands,rows,cols"
    return Variable(_Pages(path, first, alike), axes, usual, nodata=first.nodata, **grid)
