"""How a file's points were drawn: from what it says of itself, or from what the user says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

from capsule_zoo._base.errors import InputError, choices
from capsule_zoo._base.numbers import decimal_mark, parse_number
from capsule_zoo.evaluation.class_map import NO_DATA, ClassMap, Ids
from capsule_zoo.evaluation.estimates import Design, Flags
from capsule_zoo.evaluation.sampling import STRATIFIED
from capsule_zoo.scenes.io.limits import list_first
from capsule_zoo.scenes.labels.columns import list_designs, simplify_title
from capsule_zoo.scenes.labels.points import PointFile

DESIGNS = ("stratified", "random", "none")
# A simple random sample is refused if chance would fill a class so unevenly less often than this.
_UNLIKELY = 1e-6
_SAME_SIZE = 0.01

Numbers = NDArray[np.float64]


def choose_design(labels: object, points: PointFile | None, asked: str | None) -> str | None:
    """Return ``stratified`` or ``random``, or None for labels that are no probability sample."""
    if asked not in (None, *DESIGNS):
        raise InputError(f"--design {asked}: there is no such design. {choices(asked, DESIGNS)}")
    stated = set(list_designs(points.attributes)) - {""} if points else set()
    is_stratified = any(text.startswith(STRATIFIED) for text in stated)
    if points and not stated and asked is None and _find_column(points, "stratumpx"):
        raise InputError(
            f"{labels}: looks like a file from `sample` whose column 'design' was changed or "
            "removed. Restore that, or pass --design stratified."
        )
    if asked in (None, "none"):
        return "stratified" if is_stratified and asked is None else None
    if points is None:
        raise InputError(
            f"{labels}: --design needs a file of single points in --labels; polygons and label "
            "maps are no probability sample. Draw one with `capsule-zoo sample`."
        )
    if stated and not (is_stratified and asked == "stratified"):
        raise InputError(f"{labels}: says that its design is '{min(stated)}'. Drop --design.")
    return asked


def weigh_points(
    points: PointFile, kind: str, classes: ClassMap, places: Numbers, is_filled: Flags, mapped: Ids
) -> tuple[Flags, Design]:
    """Return which of a file's records count, and the ground that each of these stands for."""
    if any(list_designs(points.attributes)):
        return _weigh_own_sample(points, classes, places, is_filled, mapped)
    covers, on_map = classes.covers, mapped != NO_DATA
    used, cells = is_filled & on_map, _find_column(points, "stratum", "strata")
    if kind == "stratified" and cells:
        strata = np.array(cells)
        pairs = set(zip(strata[on_map], mapped[on_map], strict=True))
        if not len(pairs) == len(set(strata[on_map])) == len(set(mapped[on_map])):
            weights = _read_numbers(points, "weight", on_map)
            weights *= sum(cover.ground for cover in covers.values()) / weights.sum()
            sizes = {name: weights[strata == name].sum() for name in sorted(set(strata[on_map]))}
            design = _spread(points, kind, strata[used], weights[used], sizes, {})
            return used, replace(design, in_hectares=classes.has_hectares)
    names = {key: f"{key} {name}" for key, name in classes.grid.class_names.items()}
    names = {key: names.get(key, str(key)) for key in covers}
    if kind == "random":
        _require_random(points, classes, mapped[on_map])
        names |= _pool_sparse_classes(names, mapped[used])
    sizes = dict.fromkeys(names.values(), 0.0)
    for key, cover in covers.items():
        sizes[names[key]] += cover.ground
    cols, rows = np.floor(places[used]).T
    weights = np.broadcast_to(classes.measure(rows, cols), len(rows))
    strata = np.array([names[key] for key in mapped[used]], str)
    design = _spread(points, kind, strata, weights, sizes, {})
    return used, replace(design, in_hectares=classes.has_hectares)


def _weigh_own_sample(
    points: PointFile, classes: ClassMap, places: Numbers, is_filled: Flags, mapped: Ids
) -> tuple[Flags, Design]:
    """Use the strata in the file, whichever map they came from and whichever rows remain."""
    stated, notes = list_designs(points.attributes), []
    is_drawn = np.char.startswith(stated, STRATIFIED)
    if added := int((is_filled & ~is_drawn).sum()):
        notes.append(f"{added:,} points were not drawn with the sample, and are left out.")
    in_hectares = bool(_find_column(points, "stratumha"))
    keys = _read_numbers(points, "stratum", is_drawn).astype(np.int64).astype(str)
    pixels = _read_numbers(points, "stratum_px", is_drawn)
    ground = _read_numbers(points, "stratum_ha", is_drawn) if in_hectares else pixels
    strata = set(zip(keys[is_drawn], pixels[is_drawn], strict=True))
    expected = {int(count) for count in re.findall(r"(\d+) strata", " ".join(set(stated)))}
    if expected != {len(strata)} or len(dict(strata)) < len(strata):
        raise InputError(
            f"{points.path}: it was drawn in {list_first(sorted(expected))} strata, but its rows "
            f"describe {len(strata)}. A stratum's rows were deleted or edited, or the samples of "
            "two maps were joined. Restore the rows, or evaluate each sample on its own."
        )
    # Two samples of one map may be joined, and then a point that both drew counts once.
    filled, used = np.flatnonzero(is_filled & is_drawn), np.zeros_like(is_filled)
    used[filled[np.unique(places[filled].round(2), axis=0, return_index=True)[1]]] = True
    if repeated := len(filled) - int(used.sum()):
        notes.append(f"{repeated:,} rows repeat an earlier point, and are left out.")
    sizes = dict(zip(keys[is_drawn], ground[is_drawn], strict=True))
    if in_hectares and classes.has_hectares:
        sampled, whole = sum(sizes.values()), sum(c.ground for c in classes.covers.values())
        if abs(whole - sampled) > _SAME_SIZE * sampled or (mapped[used] == NO_DATA).any():
            notes.append(
                f"The sample was drawn on {sampled:,.6g} ha, and this map has {whole:,.6g} ha, "
                "but they are not the same ground. The estimates hold for the ground that they "
                "share, and the counts for the whole map."
            )
    weights = _read_numbers(points, "weight", is_drawn)
    # Joined samples of different sizes get equal weights, but for the size of their pixels.
    groups = np.unique(np.char.add(stated, keys), return_inverse=True)[1][is_drawn]
    counts, sums = np.bincount(groups), np.bincount(groups, weights[is_drawn])
    weights[is_drawn] /= sums[groups] / counts[groups]
    design = _spread(points, "stratified", keys[used], weights[used], sizes, dict(strata))
    return used, replace(design, in_hectares=in_hectares, notes=notes + design.notes)


def _spread(
    points: PointFile,
    kind: str,
    strata: NDArray[np.str_],
    weights: Numbers,
    sizes: Mapping[Any, float],
    pixels: Mapping[Any, float],
) -> Design:
    """Share the ground of each stratum among its labelled points, by their ``weights``."""
    names, index, counts = np.unique(strata, return_inverse=True, return_counts=True)
    if empty := sorted(set(sizes) - set(names)):
        share = sum(sizes[name] for name in empty) / sum(sizes.values())
        raise InputError(
            f"{points.path}: no point has a class in stratum {list_first(empty)}, so nothing is "
            f"known of {share:.2%} of the map. Label two or more there, or pass --design none "
            "for plain counts."
        )
    scales = np.array([sizes[name] for name in names]) / np.bincount(index, weights)
    is_census = counts == [pixels.get(name) for name in names]
    design = Design(kind, index, weights * scales[index], is_census, in_hectares=False)
    if lonely := names[(counts == 1) & ~is_census].tolist():
        design.notes.append(
            f"Stratum {list_first(lonely)} has one labelled point, which shows no variance, so the "
            "intervals assume the largest. More points there will narrow them."
        )
    return design


def _require_random(points: PointFile, classes: ClassMap, mapped: Ids) -> None:
    """Refuse points whose numbers in the map's classes are far from those that chance gives."""
    total = sum(cover.pixels for cover in classes.covers.values())
    for key, cover in classes.covers.items():
        count, chance = int((mapped == key).sum()), binom(len(mapped), cover.pixels / total)
        if min(chance.cdf(count), chance.sf(count - 1)) < _UNLIKELY:
            raise InputError(
                f"{points.path}: {count:,} of its points lie in {classes.names[key]}, where a "
                f"simple random sample of the whole map has about {chance.mean():,.0f}. If they "
                "were drawn class by class, pass --design stratified; if not, drop --design."
            )


def _pool_sparse_classes(names: Mapping[int, str], mapped: Ids) -> dict[int, str]:
    """Put the classes with under two points in one stratum with the next rarest."""
    counts = {key: int((mapped == key).sum()) for key in names}
    sparse = [key for key, count in counts.items() if count < 2]
    others = sorted(counts.keys() - set(sparse), key=counts.__getitem__)
    return dict.fromkeys(sparse + others[:1], "all") if sparse else {}


def _find_column(points: PointFile, *titles: str) -> Sequence[str]:
    columns = (cells for t, cells in points.attributes.items() if simplify_title(t) in titles)
    return next(columns, ())


def _read_numbers(points: PointFile, title: str, wanted: Flags) -> Numbers:
    """Return a column's numbers, which are 0 for the records that are not ``wanted``."""
    cells = _find_column(points, simplify_title(title))
    if not cells:
        raise InputError(
            f"{points.path}: it has no column '{title}', which strata other than the map's classes "
            "need. Add or restore it, or pass --design none for plain counts."
        )
    marks = filter(None, map(decimal_mark, _find_column(points, "weight")))
    decimal, numbers = points.decimal or next(marks, "."), np.zeros(len(cells))
    for index in np.flatnonzero(wanted).tolist():
        number = parse_number(cells[index], decimal)
        if number is None or (title != "stratum" and not 0 < number < np.inf):
            raise InputError(
                f"{points.path}: '{title}' is '{cells[index][:40]}' in its record {index + 1}. "
                "Give a number above 0 there."
            )
        numbers[index] = number
    return numbers
