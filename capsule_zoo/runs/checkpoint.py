"""An unfinished run's checkpoint, which only the same data may carry on."""

from pathlib import Path

import torch

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.job import AnyJob
from capsule_zoo.runs.tensorfiles import read_tensors, write_tensors
from capsule_zoo.sources.fingerprints import is_same_data
from capsule_zoo.training.state import State, add_prefix, take_prefixed


def write_checkpoint(folder: Path, job: AnyJob, fingerprint: str, state: State) -> None:
    """Replace the checkpoint, and bring history.csv up to date."""
    tensors = state.tensors | add_prefix("preprocessor", job.classifier.preprocessor.state_dict())
    header = {"facts": state.facts, "data": fingerprint, "layout": _describe_layout(job)}
    write_tensors(folder / files.CHECKPOINT, tensors, header)
    files.write_history(folder, state.facts["history"])


def restore_checkpoint(folder: Path, job: AnyJob, fingerprint: str) -> State | None:
    """Load the preprocessing and return the trainer's state; None if none was saved yet."""
    path = folder / files.CHECKPOINT
    if not path.exists():
        return None
    tensors, header = read_tensors(path)
    if not is_same_data(header.get("data"), fingerprint):
        raise InputError(
            f"{path}: was trained on other data, labels or split than those found now. "
            "Point --data and --labels at the original files, or start a new run. If they "
            f"are unchanged, pass the labels as they were: --labels {folder / files.LABELS}"
        )
    if header["layout"] != _describe_layout(job):
        before = "{processes} process(es) of {threads} thread(s)".format(**header["layout"])
        notice(f"The run began on {before}, so it will not repeat an unbroken one exactly.")
    job.classifier.preprocessor.load_state_dict(take_prefixed("preprocessor", tensors))
    return State(tensors, header["facts"])


def _describe_layout(job: AnyJob) -> dict[str, int]:
    return {"processes": job.world.size, "threads": torch.get_num_threads()}
