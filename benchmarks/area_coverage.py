"""Measure how often the 95% intervals of areas hold the truth, on a fully labelled scene.

Each trial runs `sample` with another seed, fills the points in from the reference raster, and runs
`evaluate`. The reference has the map's grid and class ids.
"""

import argparse
import csv
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import rasterio

import capsule_zoo as cz


def run_trial(path: Path, truth: Any, transform: Any, seed: int) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        points = Path(folder, "sample.csv")
        cz.sample(path, out=points, seed=seed)
        rows = list(csv.DictReader(points.read_text("utf-8-sig").splitlines()))
        places = np.array([(row["easting"], row["northing"]) for row in rows], float)
        found = truth[rasterio.transform.rowcol(transform, *places.T)]
        with points.open("w", newline="") as table:
            writer = csv.DictWriter(table, rows[0])
            writer.writeheader()
            writer.writerows(row | {"class": key} for row, key in zip(rows, found, strict=True))
        return dict(cz.evaluate(path, labels=points)["estimates"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    logging.getLogger("capsule_zoo").setLevel(logging.ERROR)
    with rasterio.open(arguments.map) as mapped, rasterio.open(arguments.reference) as reference:
        ids, transform = mapped.read(1), mapped.transform
        truth = reference.read(1, masked=True).filled(0).astype(int)
    known = (ids > 0) & (truth > 0)
    trials = [run_trial(arguments.map, truth, transform, seed) for seed in range(arguments.trials)]
    print(f"Overall accuracy {(ids == truth)[known].mean():.1%}, {trials[0]['samples']} points\n")
    print("| Class | True % | Counted % | Mean estimate % | Coverage % |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for index, row in enumerate(trials[0]["per_class"]):
        share = (truth[known] == row["id"]).mean()
        found = [trial["per_class"][index]["share"] for trial in trials]
        mean = np.mean([each["estimate"] for each in found])
        coverage = np.mean([each["low"] <= share <= each["high"] for each in found])
        cells = (f"{100 * value:.1f}" for value in (share, row["mapped_share"], mean, coverage))
        print(f"| {row['name']} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
