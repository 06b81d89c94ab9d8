"""Measure the Indian Pines tables of docs/results-hyperspectral.md, and print them as Markdown.

Finished runs are kept, so the same command carries on after an interruption.
"""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import capsule_zoo as cz
from capsule_zoo.reports.comparison import list_tables

SEEDS = 5
COMPARISON_SEEDS = 3
FEW_LABELS = "random 1%"
NEW_GROUND = {"fields 50%": {"split": "fields:50%"}, "blocks 50%": {"split": "blocks:50%"}}
# HybridSN's own recipe is 100 epochs in batches of 256. This one takes more steps for less work.
HYBRIDSN_EPOCHS = {"random 1%": 50, "random 5%": 20}
HYBRIDSN_TRAINING = {"batch_size": 16, "schedule": "one-cycle"}

ACCURACY = {"OA": "overall_accuracy", "AA": "average_accuracy", "Kappa": "kappa"}
BESIDE = {
    "Refined OA": "refined",
    "Position only": "position_only",
    "SVM": "svm",
    "Smoothed SVM": "smoothed_svm",
    "LDA": "lda",
    "Forest": "random_forest",
}

Splits = Mapping[str, Mapping[str, Any]]
Summary = Mapping[str, Any]


def find_splits(masks: Path | None) -> Splits:
    """Return the training arguments of each split, leaving out those whose files are missing."""
    splits = {f"random {share}%": {"split": f"random:{share}%"} for share in (10, 5, 1)}
    if masks is None:
        print("Without --masks, the rows fixed695 and disjoint are skipped.", file=sys.stderr)
        return splits
    for name, labels in (("fixed695", "fixed695_labels.npy"), ("disjoint", None)):
        files = [masks / file for file in (f"{name}.npz", labels) if file]
        if missing := [file for file in files if not file.is_file()]:
            print(f"{missing[0]} is missing, so the row {name} is skipped.", file=sys.stderr)
            continue
        splits[name] = {"split": f"mask:{files[0]}"} | ({"labels": str(files[1])} if labels else {})
    return splits


def main_table(splits: Splits, out: Path) -> str:
    """The default recipe on every split, alone and refined, beside the baselines."""
    columns = ACCURACY | BESIDE
    rows = [
        [name, *cells(default_runs(name, splits, out), columns.values(), SEEDS)] for name in splits
    ]
    return markdown(f"Mean ± sd over {SEEDS} seeds, in %", ["Split", *columns], rows)


def linear_table(splits: Splits, out: Path) -> str:
    """The default recipe beside its own front end with a linear head, on the same splits."""
    rows = []
    for name in HYBRIDSN_EPOCHS:
        capsules = default_runs(name, splits, out)
        saved = cz.load(out / slug(name) / capsules["variants"][0]["runs"][0]["folder"]).config
        recipe = {
            f"{section}.{option}": value
            for section in ("frontend", "preprocess", "augment", "train")
            for option, value in saved[section].items()
            if option not in ("seed", "device", "backend")
        }
        linear = {"model": "baseline-cnn", "options": {"model.hidden": [], **recipe}}
        found = {
            "hybrid-capsnet": capsules,
            "linear head": compare(out / f"{slug(name)}-linear", **splits[name], **linear),
        }
        rows += [[name, model, *model_cells(summary)] for model, summary in found.items()]
    title = f"With and without capsules, {COMPARISON_SEEDS} seeds"
    return markdown(title, ["Split", "Model", *ACCURACY, "Parameters"], rows)


def hybridsn_table(splits: Splits, out: Path) -> str:
    """HybridSN on the splits of ``linear_table``."""
    rows = []
    for name, epochs in HYBRIDSN_EPOCHS.items():
        arguments = {"model": "hybridsn", "epochs": epochs, **HYBRIDSN_TRAINING, **splits[name]}
        summary = compare(out / f"{slug(name)}-hybridsn", **arguments)
        rows.append([name, "hybridsn", *model_cells(summary)])
    title = f"HybridSN, {COMPARISON_SEEDS} seeds"
    return markdown(title, ["Split", "Model", *ACCURACY, "Parameters"], rows)


def routings_table(splits: Splits, out: Path) -> str:
    """Every installed routing against ``uniform``, with nothing else changed."""
    routings = sorted(cz.list_components("routing"), key=lambda name: name != "uniform")
    summary = compare(out / "routings", vary={"routing": routings}, **splits[FEW_LABELS])
    parts = [markdown(f"{FEW_LABELS}: {t.title}", t.header, t.rows) for t in list_tables(summary)]
    return "\n".join([*parts, summary["verdict"], ""])


def default_runs(name: str, splits: Splits, out: Path) -> Summary:
    """Train the default recipe on one split."""
    return compare(out / slug(name), seeds=SEEDS, refiner="random-walker", **splits[name])


def compare(out: Path, seeds: int = COMPARISON_SEEDS, **arguments: Any) -> Summary:
    """Train whatever ``out`` still lacks, and stop rather than report a mean of fewer runs."""
    print(f"Working on {out}", file=sys.stderr)
    summary = cz.compare("indian-pines", out=out, seeds=seeds, **arguments).summary
    for variant in summary["variants"]:
        for run in variant["runs"]:
            if run["error"]:
                sys.exit(f"{out / run['folder']} failed: {run['error']}")
    return summary


def model_cells(summary: Summary) -> list[str]:
    """Return a model's accuracy over the seeds that every model has, and its size."""
    parameters = summary["variants"][0]["parameters"]
    return [*cells(summary, ACCURACY.values(), COMPARISON_SEEDS), f"{parameters:,}"]


def cells(summary: Summary, keys: Iterable[str], seeds: int) -> list[str]:
    """Return the mean and the sample standard deviation of each figure over the first seeds."""
    figures = summary["variants"][0]["figures"]
    percents = [[100 * value for value in figures[key]["values"][:seeds]] for key in keys]
    return [f"{mean(values):.2f} ± {stdev(values):.2f}" for values in percents]


def markdown(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table under its title."""
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"## {title}", "", *lines, ""])


def slug(name: str) -> str:
    """Return the folder for a split."""
    return name.replace(" ", "-").rstrip("%")


TABLES = {
    "main": main_table,
    "new-ground": lambda _, out: main_table(NEW_GROUND, out),
    "linear": linear_table,
    "routings": routings_table,
    "hybridsn": hybridsn_table,
}


def main() -> None:
    """Print the chosen tables, training what they need."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--masks", type=Path, help="the folder of the two public masks")
    parser.add_argument("--out", type=Path, default=Path("runs/indian-pines"), help="for the runs")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    arguments = parser.parse_args()
    splits = find_splits(arguments.masks)
    try:
        for name in arguments.tables:
            print(TABLES[name](splits, arguments.out), flush=True)
    except cz.InputError as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted. Run the same command to carry on.\n")


if __name__ == "__main__":
    main()
