"""Trying every variant of a comparison before any is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.progress import Progress
from capsule_zoo.images.opening import is_image_source
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.runs.tasks import open_task
from capsule_zoo.scenes.splits.split import parse_split
from capsule_zoo.training.devices import choose_device, own_randomness
from capsule_zoo.training.world import World
from capsule_zoo.workflows.compare.variants import Variant
from capsule_zoo.workflows.train import plan_run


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
                name = plan.task.split_name
                raise InputError(
                    f"--split {name}: has no test side, so there is nothing to compare."
                )
            plan.cut_training_set()
    except InputError as error:
        raise InputError(f"With {variant.name}: {error}" if variant.options else error) from error
    data, fitted = plan.config["data"], {}
    _, height, width = plan.job.classifier.input_shape
    if data["buffer"] is None and parse_split(data["split"]).kind == "blocks":
        fitted["buffer"] = height // 2
    is_folder = Path(data["source"]).is_dir() and is_image_source(Path(data["source"]))
    if is_folder and "image_size" not in variant.sections.get("data", {}):
        fitted["image_size"] = [height, width]
    return Trial(variant, plan.config, plan.task.fingerprint + tested, fitted)
