"""Measure confidence, the unknown mask and proposed points, as docs/trust.md reports them.

    python benchmarks/trust.py SCENES calibration
    python benchmarks/trust.py SCENES mask
    python benchmarks/trust.py SCENES points

SCENES is a folder. Its tasks.json names each "scene/task" and that scene's "file", and its
SCENE.splits.npz holds each task's draws, in which 1 trains and 2 tests. Runs see the training
labels alone, and their files are scored here. Results are kept in --cache, so a measurement that is
stopped goes on where it was.
"""

import argparse
import csv
import itertools
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

import capsule_zoo as cz

SCENES = ("indian_pines", "pavia_university", "nc_landsat")
TRAIN, TEST = 1, 2
BINS, ROUNDS, FIRST_LABELS = 15, 5, 5

Array = NDArray[Any]
Figures = dict[str, float]
Case = tuple[str, str, Callable[[Path], Figures]]


class Suite:
    """The folder of scenes."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.tasks = folder, json.loads((folder / "tasks.json").read_text())

    def read(self, task: str) -> tuple[Path, Array, Array]:
        """Return a task's file, labels and draws."""
        file, (scene, name) = self.folder / self.tasks[task]["file"], task.split("/")
        with h5py.File(file) as stored:
            return file, stored["labels"][:], np.load(self.folder / f"{scene}.splits.npz")[name]


def train(file: Path, labels: Array, seed: int, scratch: Path, **how: Any) -> Path:
    """Train on a copy of the scene that holds just these labels."""
    with h5py.File(file) as whole, h5py.File(scratch / "scene.h5", "w") as part:
        part["labels"] = labels
        for name in {"cube", "wavelengths"} & set(whole):
            part[name] = whole[name][:]
        # Without a georeference, proposed points come as rows and columns.
        facts = whole["cube"].attrs.items()
        part["cube"].attrs.update({k: v for k, v in facts if k not in ("crs", "transform")})
    out = scratch / "run"
    return cz.train(scratch / "scene.h5", split="all", seed=seed, out=out, force=True, **how).folder


def predict(run: Path, layer: str = "out", **how: Any) -> Array:
    """Return the map, or another of ``predict``'s files."""
    files = {name: run.with_name(f"{name}.npy") for name in ("out", layer)}
    cz.predict(run, force=True, **files, **how)
    return np.asarray(np.load(files[layer]))


def calibration_error(scores: Array, right: Array) -> float:
    """Return the expected calibration error of the highest scores."""
    confidence = scores.max(axis=-1)
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def list_calibrations(
    suite: Suite, draws: int, how: dict[str, Any], refiners: list[str]
) -> Iterator[Case]:
    """Every task: the error of the raw scores and of the confidence, and after each refiner."""

    def measure(task: str, draw: int, scratch: Path) -> Figures:
        file, labels, sides = suite.read(task)
        run = train(file, labels * (sides[draw] == TRAIN), draw, scratch, **how)
        figures = {}
        for refiner, raw in itertools.product([*refiners, None], [True, False]):
            name = f"{(refiner or '')[:6]} {'raw' if raw else 'error'}".strip()
            scores = predict(run, "confidence", raw_scores=raw, refiner=refiner)
            mapped = np.load(scratch / "out.npy")
            test = (sides[draw] == TEST) & (mapped > 0)
            scores, right = scores[test], mapped[test] == labels[test]
            figures[name] = calibration_error(scores, right)
        return figures | {"confidence": float(scores.max(axis=-1).mean()), "OA": right.mean()}

    for draw in range(draws):
        yield from ((task, f"draw {draw}", partial(measure, task, draw)) for task in suite.tasks)


def list_masks(suite: Suite, task: str | None) -> Iterator[Case]:
    """Each class left out: of a task's first draw, or of a random tenth of every class."""

    def measure(scene: str, left_out: int, scratch: Path) -> Figures:
        file, labels, sides = suite.read(f"{scene}/{task or 'few'}")
        known, test = sides[0] == TRAIN, sides[0] == TEST
        if task is None:
            known = draw_pixels(labels, labels > 0, lambda size: max(1, round(size / 10)), 0)
            test = (labels > 0) & ~known
        # Novelty does not depend on the network's weights, so the shortest training serves.
        brief = {"train.epochs": 1, "augment.max_epoch": 512, "augment.unlabelled": 0}
        run = train(file, labels * (known & (labels != left_out)), 0, scratch, options=brief)
        novelty = predict(run, "novelty")[..., 0]
        test &= np.isfinite(novelty)
        novelty, is_new = novelty[test], labels[test] == left_out
        return {
            "AUROC": roc_auc_score(is_new, novelty),
            "found": (novelty[is_new] > 1).mean(),
            "false alarms": (novelty[~is_new] > 1).mean(),
        }

    for scene in SCENES:
        _, labels, sides = suite.read(f"{scene}/{task or 'few'}")
        for key in np.unique(labels[sides[0] == TEST]).tolist():
            yield scene, f"class {key}", partial(measure, scene, key)


def draw_pixels(labels: Array, among: Array, count: Callable[[int], int], seed: int) -> Array:
    """Mark random pixels of each class, ``count`` of its size."""
    rng, chosen = np.random.default_rng(seed), np.zeros(labels.shape, bool)
    for key in np.unique(labels[among]):
        own = np.flatnonzero(among & (labels == key))
        chosen.flat[rng.permutation(own)[: count(len(own))]] = True
    return chosen


def list_rounds(suite: Suite, draws: int) -> Iterator[Case]:
    """Rounds of as many points as there are classes, proposed or at random."""

    def measure(scene: str, draw: int, scratch: Path) -> Figures:
        file, labels, sides = suite.read(f"{scene}/few")
        first = draw_pixels(labels, sides[draw] == TRAIN, lambda _: FIRST_LABELS, draw)
        # Only pixels with a reference label can be answered.
        pool, count = (sides[draw] > 0) & ~first, len(np.unique(labels[first]))
        np.save(scratch / "within.npy", pool.astype(np.uint8))
        run, proposed = train(file, labels * first, draw, scratch), first.copy()
        maps = {"start": predict(run)}
        for _ in range(ROUNDS):
            points, within = scratch / "points.csv", scratch / "within.npy"
            cz.sample(run, uncertain=count, within=within, out=points, seed=draw, force=True)
            for row in csv.DictReader(points.read_text("utf-8-sig").splitlines()):
                proposed[int(row["row"]), int(row["col"])] = True
            run = train(file, labels * proposed, draw, scratch)
        maps["proposed"], random = predict(run), first.copy()
        pool &= maps["start"] > 0
        extra = np.random.default_rng(draw).choice(np.flatnonzero(pool), ROUNDS * count, False)
        random.flat[extra] = True
        assert proposed.sum() == random.sum()
        maps["random"] = predict(train(file, labels * random, draw, scratch))
        test = pool & ~proposed & ~random
        return {name: (found[test] == labels[test]).mean() for name, found in maps.items()}

    for draw in range(draws):
        yield from ((scene, f"draw {draw}", partial(measure, scene, draw)) for scene in SCENES)


def main() -> None:
    """Measure what is not in the cache, and print the means."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenes", type=Path)
    parser.add_argument("what", choices=["calibration", "mask", "points"])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--only", default="", help="tasks or scenes whose name holds this")
    parser.add_argument("--task", help="for the mask: train on this task's first draw")
    parser.add_argument("--how", type=json.loads, default={}, help="train's arguments, as JSON")
    parser.add_argument("--refiner", action="append", default=[])
    parser.add_argument("--cache", type=Path, default=Path("trust-results.json"))
    args = parser.parse_args()
    logging.getLogger("capsule_zoo").setLevel(logging.ERROR)
    suite, setting = Suite(args.scenes), f"{args.what} {args.task} {args.how} {args.refiner}"
    cases = {
        "calibration": list_calibrations(suite, args.draws, args.how, args.refiner),
        "mask": list_masks(suite, args.task),
        "points": list_rounds(suite, args.draws),
    }
    cache = json.loads(args.cache.read_text()) if args.cache.exists() else {}
    rows: dict[str, list[Figures]] = {}
    for group, name, measure in (case for case in cases[args.what] if args.only in case[0]):
        key = f"{setting} {group} {name}"
        if key not in cache:
            with tempfile.TemporaryDirectory() as scratch:
                cache[key] = {title: float(v) for title, v in measure(Path(scratch)).items()}
            args.cache.write_text(json.dumps(cache, indent=1))
        rows.setdefault(group, []).append(cache[key])
    means = {group: np.mean([list(f.values()) for f in row], axis=0) for group, row in rows.items()}
    means["mean"] = np.mean(list(means.values()), axis=0)
    print(f"{'':28}", *(f"{title:>13}" for title in cache[key]))
    for group, values in means.items():
        print(f"{group:28}", *(f"{value:13.3f}" for value in values))


if __name__ == "__main__":
    main()
