"""An unfinished run's checkpoint, and the logs that are written with it."""

from pathlib import Path
from typing import Any

import torch

from capsule_zoo._base.errors import InputError, notice
from capsule_zoo.runs import folder as files
from capsule_zoo.runs.saved import Classifier
from capsule_zoo.runs.tensorfiles import prefixed, read_tensors, under, write_tensors
from capsule_zoo.sources.fingerprints import is_same_data
from capsule_zoo.training.loop import State
from capsule_zoo.training.world import World


class Checkpoint:
    """Saves and restores the training of one classifier on one set of data."""

    def __init__(self, classifier: Classifier, fingerprint: str, world: World) -> None:
        self.classifier, self.fingerprint = classifier, fingerprint
        self.layout = {"processes": world.size, "threads": torch.get_num_threads()}

    def save(self, folder: Path, state: State) -> None:
        """Replace the checkpoint, and bring history.csv up to date."""
        tensors, preprocessor = state.tensors, self.classifier.preprocessor
        if preprocessor is not None:
            tensors = tensors | prefixed("preprocessor", preprocessor.state_dict())
        header = {"facts": state.facts, "data": self.fingerprint, "layout": self.layout}
        write_tensors(folder / files.CHECKPOINT, tensors, header)
        files.write_history(folder, state.facts["history"])

    def restore(self, folder: Path) -> State | None:
        """Load the preprocessing and return the trainer's state; None if none was saved yet."""
        path = folder / files.CHECKPOINT
        if not path.exists():
            return None
        tensors, header = read_tensors(path)
        if not is_same_data(header.get("data"), self.fingerprint):
            raise InputError(
                f"{path}: was trained on other data, labels or split than those found now. "
                "Point --data and --labels at the original files, or start a new run. If they "
                f"are unchanged, pass the labels as they were: --labels {folder / files.LABELS}"
            )
        if header["layout"] != self.layout:
            before = "{processes} process(es) of {threads} thread(s)".format(**header["layout"])
            notice(f"The run began on {before}, so it will not repeat an unbroken one exactly.")
        if self.classifier.preprocessor is not None:
            self.classifier.preprocessor.load_state_dict(under("preprocessor", tensors))
        return State(tensors, header["facts"])


def require_tensorboard() -> Any:
    """Return TensorBoard's writer class."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError("--tensorboard needs that package: pip install tensorboard") from error
    return SummaryWriter


def log_epoch(writer: Any, state: State) -> None:
    """Give TensorBoard the epoch that has just ended, if one has."""
    if state.facts["position"] == 0 and state.facts["history"]:
        row = dict(state.facts["history"][-1])
        epoch = row.pop("epoch")
        for name, value in row.items():
            writer.add_scalar(name, value, epoch)
        writer.flush()
