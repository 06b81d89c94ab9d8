"""Classified rasters as another tool would write them, and an analyst who fills in points."""

import csv

import numpy as np
import rasterio
from rasterio.transform import from_origin

NAMES = {1: "Forest", 2: "Open water", 3: "Town"}
UTM = {"crs": "EPSG:32616", "transform": from_origin(500_000, 4_480_000, 30, 30)}


def write_map(path, ids, names=NAMES, **profile):
    layout = {"height": ids.shape[0], "width": ids.shape[1], "count": 1, "dtype": ids.dtype}
    with rasterio.open(path, "w", "GTiff", **layout, **UTM | profile) as file:
        file.write(ids, 1)
        file.update_tags(1, **{f"CLASS_{key}": name for key, name in names.items()})
    return path


def make_land(shape=(60, 80), seed=0, errors=0.25):
    """Return true classes that cover 60, 30 and 10%, and a map that prefers the rarest."""
    rng = np.random.default_rng(seed)
    truth = np.digitize(np.arange(shape[1]) / shape[1], [0.6, 0.9]) + np.ones((shape[0], 1), int)
    guesses = rng.choice([1, 2, 3], shape, p=[0.2, 0.2, 0.6])
    return truth, np.where(rng.random(shape) < errors, guesses, truth).astype(np.uint8)


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def locate(row, transform=UTM["transform"]):
    """Return the pixel under a row of a sample."""
    if "row" in row:
        return int(row["row"]), int(row["col"])
    across, down = ("easting", "northing") if "easting" in row else ("longitude", "latitude")
    return tuple(
        map(int, rasterio.transform.rowcol(transform, float(row[across]), float(row[down])))
    )


def fill_in(path, truth, names=NAMES, transform=UTM["transform"]):
    """Type the true class of every point of a CSV sample, and return its rows."""
    rows = read_rows(path)
    for row in rows:
        key = int(truth[locate(row, transform)])
        row["class"] = names.get(key, key)
    write_rows(path, rows)
    return rows


def list_points(pixels, **columns):
    """Return rows such as another tool would write for (n, 2) pixels."""
    places = zip(*rasterio.transform.xy(UTM["transform"], *np.transpose(pixels)), strict=True)
    return [
        {"x": x, "y": y} | {title: cells[index] for title, cells in columns.items()}
        for index, (x, y) in enumerate(places)
    ]
