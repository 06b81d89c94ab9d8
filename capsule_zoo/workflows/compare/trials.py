"""Trying every variant of a comparison before any is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo._base.progress import Progress
from capsule_zoo.runs.request import RunRequest
from capsule_zoo.runs.tasks import open_task
from capsule_zoo.scenes.splits.split import parse_split
from capsule_zoo.training.devices import choose_device
from capsule_zoo.training.seeding import own_randomness
from capsule_zoo.training.world import World
from capsule_zoo.workflows.compare.code_digest import digest_code
from capsule_zoo.workflows.compare.variants import Variant
from capsule_zoo.workflows.train import plan_run


@dataclass(frozen=True)
class Trial:
    """What a variant's first run resolves to.

    Attributes:
        split: A digest of the data, and of which samples train and which are tested.
        own_buffer: The buffer of its ``blocks:`` split, if that was left to follow its window.
        code: A digest of each component's code.
    """

    config: dict[str, Any]
    split: str
    own_buffer: int | None
    code: dict[str, str]


def settle(variants: Sequence[Variant], progress: Progress) -> tuple[list[Trial], list[int | None]]:
    """Refuse any variant that could not be trained and tested.

    Returns each one's trial, and the buffer that it must be given so that all split alike.
    """
    trials = []
    for done, variant in enumerate(variants):
        progress("Checking the variants", done, len(variants))
        trials.append(_try(variant))
    widest = max(trial.own_buffer or 0 for trial in trials)
    buffers = [widest if 0 < (trial.own_buffer or 0) < widest else None for trial in trials]
    for index, buffer in enumerate(buffers):
        if buffer is not None:
            notice(f"All variants get the buffer of the widest window, {buffer} pixels.")
            trials[index] = _try(variants[index].with_option("data", "buffer", buffer))
    return trials, buffers


def _try(variant: Variant) -> Trial:
    try:
        world = World(choose_device(variant.device))
        with own_randomness(world.device):
            request = RunRequest.from_sections(variant.sections)
            plan = plan_run(open_task(request.source, world), request, world)
            tested = plan.task.test_fingerprint
            if tested is None:
                raise InputError(
                    f"--split {plan.task.split_name}: leaves nothing to test, so there is nothing "
                    "to compare. Use a split with a test side."
                )
            plan.cut_training_set()
    except InputError as error:
        if not variant.options:
            raise
        raise InputError(f"With {variant.name}: {error}") from error
    config = plan.config
    follows = (
        config["data"]["buffer"] is None and parse_split(config["data"]["split"]).kind == "blocks"
    )
    window = plan.job.classifier.input_shape[1]
    code = digest_code(config["providers"])
    return Trial(config, plan.task.fingerprint + tested, window if follows else None, code)
