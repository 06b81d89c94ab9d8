"""Write Indian Pines as an analyst would have it: a folder of band files, and training polygons.

The spectra and classes are the public ones, by Baumgardner, Biehl and Landgrebe (Purdue
University, doi:10.4231/R7RX991C, CC BY 3.0). Here the bands are averaged in tens, the classes are
merged, ground without a label has no data, and the place on the map is invented. truth.tif holds
every pixel's class, for practice_labels.py.
"""

import json
from pathlib import Path

import numpy as np
import rasterio
from rasterio.features import shapes

from capsule_zoo.scenes import open_scene

MERGED = {
    "built-up": (15, 16),
    "corn": (2, 3, 4),
    "forest": (14,),
    "grass": (1, 5, 6, 7, 8),
    "small grain": (9, 13),
    "soybean": (10, 11, 12),
}
GRID = {"crs": "EPSG:32616", "transform": rasterio.Affine(20, 0, 500_000, 0, -20, 4_480_000)}


def write_raster(path, values, **tags):
    layout = {"height": values.shape[0], "width": values.shape[1], "dtype": values.dtype}
    with rasterio.open(path, "w", count=1, nodata=0, **layout, **GRID) as file:
        file.write(values, 1)
        file.update_tags(1, **tags)


scene = open_scene("indian-pines")
names, truth = dict(enumerate(MERGED, 1)), np.zeros(scene.shape[:2], np.uint8)
for key, name in names.items():
    truth[np.isin(scene.labels, MERGED[name])] = key
write_raster("truth.tif", truth, **{f"CLASS_{key}": name for key, name in names.items()})

Path("bands").mkdir(exist_ok=True)
for number, group in enumerate(np.split(scene.read(), 20, axis=2), 1):
    write_raster(f"bands/B{number:02}.tif", (group.mean(axis=2) * (truth > 0)).astype(np.uint16))

# A plot of up to 4 x 4 pixels, every 20 pixels.
down, across = np.indices(truth.shape)
plots = (truth > 0) & (down % 20 < 4) & (across % 20 > 6) & (across % 20 < 11)
features = [
    {"type": "Feature", "geometry": shape, "properties": {"class": names[int(key)]}}
    for shape, key in shapes(truth, plots, transform=GRID["transform"])
]
crs = {"type": "name", "properties": {"name": GRID["crs"]}}
layer = {"type": "FeatureCollection", "crs": crs, "features": features}
Path("plots.geojson").write_text(json.dumps(layer))
print(f"Wrote 20 files in bands/, plots.geojson with {len(features)} polygons, and truth.tif.")
