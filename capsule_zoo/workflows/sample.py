"""``sample``: points for the user to label, from which a map's accuracy and areas are estimated."""

from typing import Any

from capsule_zoo._base.errors import InputError
from capsule_zoo._base.files import StrPath, claim_outputs, user_path
from capsule_zoo._base.numbers import parse_number
from capsule_zoo._base.progress import Progress, silent
from capsule_zoo.evaluation.sampling import STRATIFIED, allocate_points, draw_points, expect_error
from capsule_zoo.scenes.labels.points import list_point_outputs, write_points
from capsule_zoo.workflows.class_maps import open_map
from capsule_zoo.workflows.propose import propose_points

_STANDARD_ERROR = 0.02
_PER_CLASS = 50


def sample(
    run: StrPath,
    data: StrPath | None = None,
    *,
    out: StrPath | None = None,
    standard_error: float | str | None = None,
    expected_accuracy: float | str = 0.5,
    points: int | None = None,
    per_class: int | None = None,
    uncertain: int | None = None,
    within: StrPath | None = None,
    seed: int = 0,
    nodata: float | None = None,
    force: bool = False,
    progress: Progress = silent,
    **mapping: Any,
) -> dict[str, Any]:
    """Write a stratified random sample of a map to ``out``, and return the size of each stratum.

    Args:
        run: A run, whose map of ``data`` is sampled, or any classified raster.
        out: A .gpkg or .csv; sample.gpkg by default. Once filled in, it is never replaced.
        standard_error: The target for overall accuracy, such as 0.02, the default, or "2%".
        expected_accuracy: A guess at the map's. The default holds the target for any map.
        points: How many to draw, in place of a target.
        per_class: The least for each class: 50, or its equal share of fewer ``points``.
        uncertain: Propose so many points for the next training instead, by default as
            uncertain.gpkg. They are no random sample.
        within: Propose only pixels that this label file or mask covers.
        nodata: A raster's value that means no data, if the file does not declare it.
        mapping: The options of ``predict`` that make a run's map, such as ``refiner``.
    """
    if points is not None and standard_error is not None:
        raise InputError("--points and --standard-error each set the sample's size. Drop one.")
    wanted = _STANDARD_ERROR if standard_error is None else standard_error
    error = _read_fraction("--standard-error", wanted)
    accuracy = _read_fraction("--expected-accuracy", expected_accuracy)
    for flag, value, lowest in (("--per-class", per_class, 2), ("--seed", seed, 0)):
        if value is not None and value < lowest:
            raise InputError(f"{flag} {value}: give {lowest} or more.")
    if uncertain is not None:
        others = {"points": points, "standard_error": standard_error, "per_class": per_class}
        others |= {"nodata": nodata, "refiner": mapping.pop("refiner", None)}
        for name in (name for name, value in others.items() if value is not None):
            raise InputError(f"--{name.replace('_', '-')} does not go with --uncertain. Drop one.")
        out, mapping["data"] = user_path(out or "uncertain.gpkg"), data
        return propose_points(run, uncertain, out, within, seed, force, progress, **mapping)
    if within is not None:
        raise InputError("--within is for --uncertain: a random sample covers the whole map.")
    out = user_path(out or "sample.gpkg")
    with (
        claim_outputs(list_point_outputs(out), force=force),
        open_map(run, nodata, progress, {"data": data, **mapping}) as classes,
    ):
        covers = classes.covers
        usual = _PER_CLASS if points is None else min(_PER_CLASS, max(2, points // len(covers)))
        counts = allocate_points(covers, per_class or usual, error, accuracy, points)
        drawn = draw_points(classes, counts, seed)
        facts: dict[str, Any] = {"stratum": drawn.strata, "weight": drawn.weights.round(6)}
        facts["stratum_px"] = [covers[key].pixels for key in drawn.strata]
        if classes.has_hectares:
            facts["stratum_ha"] = [float(f"{covers[key].ground:.10g}") for key in drawn.strata]
        design = f"{STRATIFIED} ({len(drawn.pixels)} points in {len(covers)} strata)"
        write_points(out, classes.grid, drawn.pixels, design, facts)
    total, names = sum(cover.ground for cover in covers.values()), classes.names
    strata = []
    for key, cover in covers.items():
        size = {"pixels": cover.pixels, "share": cover.ground / total, "points": counts[key]}
        strata.append({"id": key, "name": names[key], **size})
    return {
        "out": str(out),
        "design": "stratified",
        "points": len(drawn.pixels),
        "expected_accuracy": accuracy,
        "standard_error": expect_error(covers, counts, accuracy),
        "strata": strata,
    }


def _read_fraction(flag: str, value: float | str) -> float:
    text = str(value).strip()
    number = parse_number(text.removesuffix("%"))
    fraction = (number or 0) / (100 if text.endswith("%") else 1)
    if not 0 < fraction < 1:
        raise InputError(
            f"{flag} {value}: give a fraction between 0 and 1, or a percentage with %."
        )
    return fraction
