"""A comparison's variants: listing them from what was asked, and trying each before any trains."""

import hashlib
import itertools
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from capsule_zoo import registry
from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.files import list_paths
from capsule_zoo._base.progress import Progress
from capsule_zoo._base.yamlfiles import parse_value, plain
from capsule_zoo.images.opening import is_image_source
from capsule_zoo.registry.config import COMPONENT_SECTIONS, Sections, merge, sections_from
from capsule_zoo.registry.options import convert_option, option_key, settings_from
from capsule_zoo.reports.comparison import UNSET, format_varied
from capsule_zoo.runs.request import RunRequest, command_words, layers_from_arguments
from capsule_zoo.runs.tasks import open_task
from capsule_zoo.scenes.splits.split import parse_split
from capsule_zoo.sources.opening import DataSettings
from capsule_zoo.training.settings import TrainSettings
from capsule_zoo.training.world import World, choose_device, own_randomness
from capsule_zoo.workflows.train import plan_run

DEFAULT_SEEDS = 3
MOST_RUNS = 10_000
_EXAMPLE = "--vary routing.iterations=1,3,5"
_LONGEST_FOLDER = 80


def parse_vary(assignments: Iterable[str]) -> dict[str, list[str | None]]:
    """Read each ``KEY=A,B`` of ``--vary``. A comma inside brackets belongs to its value."""
    vary: dict[str, list[str | None]] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        values, depth = [""], 0
        for letter in text:
            depth += (letter in "[({") - (letter in "])}")
            if letter == "," and not depth:
                values.append("")
            else:
                values[-1] += letter
        values = [value.strip() for value in values]
        if not (key and equals and all(values)) or depth:
            raise InputError(f"--vary {assignment}: expected KEY=A,B as in {_EXAMPLE}.")
        if key in vary:
            raise InputError(f"--vary {key} is given twice. List all its values in one --vary.")
        vary[key] = [None if value.lower() == UNSET else value for value in values]
    return vary


@dataclass(frozen=True)
class Variant:
    """One value of each varied option, and the run that ``train`` would make with them."""

    options: dict[str, Any]
    sections: Sections

    @property
    def name(self) -> str:
        """Such as ``routing=em, epochs=5``."""
        return ", ".join(f"{k}={format_varied(v)}" for k, v in self.options.items()) or "as given"

    @property
    def seed(self) -> int:
        """The seed of its first run."""
        return settings_from(TrainSettings, "train", self.sections.get("train", {})).seed

    @property
    def device(self) -> str:
        """As ``--device``."""
        return str(self.sections.get("train", {}).get("device", "auto"))

    @property
    def folder(self) -> str:
        """A file name that no other variant has, even where letter case is ignored."""
        slug = re.sub(r"[^a-z0-9._]+", "-", self.name.lower()).strip("-")
        texts = map(format_varied, self.options.values())
        is_whole = all(re.fullmatch(r"[a-z0-9]+([.-][a-z0-9]+)*", text) for text in texts)
        if is_whole and len(slug) <= _LONGEST_FOLDER:
            return slug
        return f"{slug[:_LONGEST_FOLDER]}-{hashlib.sha256(self.name.encode()).hexdigest()[:6]}"

    def with_option(self, section: str, option: str, value: Any) -> "Variant":
        """Return the same variant with one more option set."""
        return replace(self, sections=merge(self.sections, {section: {option: value}}))


@dataclass(frozen=True)
class Request:
    """A comparison's arguments, as plain values that JSON can hold."""

    arguments: dict[str, Any]
    vary: dict[str, list[Any]]
    seeds: int = DEFAULT_SEEDS

    def updated(
        self, arguments: Mapping[str, Any], vary: Mapping[str, Sequence[Any]], seeds: int | None
    ) -> "Request":
        """Return this with whatever a caller has given laid over it."""
        given = {k: _storable(k, v) for k, v in arguments.items() if v is not None}
        if "options" in given:
            given["options"] = self.arguments.get("options", {}) | given["options"]
        varied = {}
        for spelling, values in vary.items():
            key = option_key(spelling.strip().lstrip("-"))
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise InputError(f"vary['{spelling}'] must be a list of values, not {values!r}.")
            if key in varied:
                raise InputError(f"--vary {key} is given twice. List all its values in one --vary.")
            varied[key] = [_storable(key, value) for value in values]
        count = self.seeds if seeds is None else convert_option(seeds, int, "--seeds")
        if count < 1:
            raise InputError(f"--seeds counts the runs of each variant, and cannot be {count}.")
        return Request(self.arguments | given, self.vary | varied, count)

    def list_variants(self) -> list[Variant]:
        """Return every combination of the varied values; the first is the reference."""
        for key, values in self.vary.items():
            self._require_variable(key, values)
        if (runs := math.prod(map(len, self.vary.values()), start=self.seeds)) > MOST_RUNS:
            raise InputError(f"That would be {runs:,} runs. Vary less, or lower --seeds.")
        found = []
        for combination in itertools.product(*self.vary.values()):
            options = dict(zip(self.vary, combination, strict=True))
            layers = layers_from_arguments(_add_varied(self.arguments, options))
            found.append(Variant(options, merge(*layers)))
        # Varied config files may each name a seed.
        return [variant.with_option("train", "seed", found[0].seed) for variant in found]

    def anchored(self) -> "Request":
        """Return a copy whose paths hold from any working directory."""
        places = {"data": "source", "data_dir": "directory", "labels": "labels", "split": "split"}
        arguments = dict(self.arguments)
        data = DataSettings(**{field: arguments.get(flag) for flag, field in places.items()})
        found = asdict(data.anchored())
        arguments |= {flag: found[field] for flag, field in places.items() if flag in arguments}
        for flag in ("config", "model"):
            name = arguments.get(flag)
            if isinstance(name, str) and (flag == "config" or Path(name).suffix):
                arguments[flag] = str(Path(name).absolute()) if Path(name).exists() else name
        return replace(self, arguments=arguments)

    def format_command(self) -> str:
        """Return the command that makes this comparison."""
        arguments, words = dict(self.arguments), ["capsule-zoo", "compare"]
        for flag in ("config", "model"):
            if isinstance(arguments.get(flag), str):
                words += [f"--{flag}", arguments.pop(flag)]
        words += command_words(merge(*layers_from_arguments(arguments)))
        for key, values in self.vary.items():
            words += ["--vary", f"{key}={','.join(map(format_varied, values))}"]
        return shlex.join([*words, "--seeds", str(self.seeds)])

    def _require_variable(self, key: str, values: list[Any]) -> None:
        texts = [format_varied(value).lower() for value in values]
        if not values or len(set(texts)) < len(texts):
            raise InputError(f"--vary {key}: list each value once, as in {_EXAMPLE}.")
        if key in ("seed", "train.seed"):
            raise InputError(f"--vary {key}: every variant gets the same seeds. Use --seeds N.")
        # A file's options are there to be overridden, but a flag that is ignored is a mistake.
        others = {k: v[0] for k, v in self.vary.items() if k != key and v}
        taken = _list_places(self.arguments, others)
        if key in self.arguments or any(taken & _list_places({}, {key: v}) for v in values):
            raise InputError(f"--vary {key}: that option is also set elsewhere. Give it once.")


def _add_varied(arguments: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Add varied values to ``train``'s arguments: dotted keys as ``--set``, the rest as flags."""
    combined = {**arguments, "options": dict(arguments.get("options", {}))}
    for key, value in options.items():
        if key in COMPONENT_SECTIONS and isinstance(value, str) and value.startswith("{"):
            value = parse_value(value)
        if value is not None:
            (combined["options"] if "." in key else combined)[key] = value
    return combined


def _list_places(given: Mapping[str, Any], varied: Mapping[str, Any]) -> set[tuple[str, str]]:
    """Return the options that arguments set themselves, and not through a file."""
    arguments = _add_varied(given, varied)
    flags = {k: v for k, v in arguments.items() if k not in ("config", "model")}
    layers = [*layers_from_arguments(flags), sections_from({"model": arguments.get("model")})]
    return {(section, key) for layer in layers for section in layer for key in layer[section]}


def _storable(key: str, value: Any) -> Any:
    if isinstance(value, type) and key in COMPONENT_SECTIONS:
        entry = registry.entry_for_class(key, value)
        is_listed = registry.entries(key).get(entry.name) == entry
        return entry.name if is_listed else entry.qualified_name
    if isinstance(value, Mapping):
        return {str(k): _storable(key if k == "name" else k, v) for k, v in value.items()}
    return plain(value.tolist() if hasattr(value, "tolist") else value)


@dataclass(frozen=True)
class Trial:
    """What a variant's first run resolves to.

    Attributes:
        split: A digest of the data, and of which samples train and which are tested.
        fitted: The ``data`` options that were left open, and so follow this variant's model.
    """

    variant: Variant
    config: dict[str, Any]
    split: str
    fitted: dict[str, Any]


def try_variants(variants: Sequence[Variant], progress: Progress) -> list[Trial]:
    """Refuse any variant that could not be trained and tested, and give all the same samples."""
    trials = []
    for done, variant in enumerate(variants):
        progress("Checking the variants", done, len(variants))
        trials.append(_try_variant(variant))
    for option, choose in (("buffer", max), ("image_size", min)):
        for index, trial in enumerate(trials):
            source = trial.config["data"]["source"]
            peers = [other.fitted for other in trials if other.config["data"]["source"] == source]
            values = [fitted[option] for fitted in peers if option in fitted]
            if option in trial.fitted and trial.fitted[option] != (shared := choose(values)):
                notice(f"All variants get data.{option}={shared}, so that their samples are alike.")
                trials[index] = _try_variant(trial.variant.with_option("data", option, shared))
    return trials


def _try_variant(variant: Variant) -> Trial:
    try:
        world = World(choose_device(variant.device))
        with own_randomness(world.device):
            request = RunRequest.from_sections(variant.sections)
            plan = plan_run(open_task(request.source, world), request, world)
            if (tested := plan.task.test_fingerprint) is None:
                cause = "has no test side, so there is nothing to compare."
                raise InputError(f"--split {plan.task.split_name}: {cause}")
            plan.cut_training_set()
    except InputError as error:
        raise InputError(f"With {variant.name}: {error}" if variant.options else error) from error
    data, fitted = plan.config["data"], {}
    _, height, width = plan.job.classifier.input_shape
    if data["buffer"] is None and parse_split(data["split"]).kind in ("blocks", "scenes"):
        fitted["buffer"] = height // 2
    first = Path(list_paths(data["source"])[0])
    is_folder = first.is_dir() and is_image_source(first)
    if is_folder and "image_size" not in variant.sections.get("data", {}):
        fitted["image_size"] = [height, width]
    return Trial(variant, plan.config, plan.task.fingerprint + tested, fitted)
