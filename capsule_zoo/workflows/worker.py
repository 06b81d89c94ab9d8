"""What ranks 1 and up of ``--devices N`` run: the main process's call, read from a JSON file."""

import json
import sys
from pathlib import Path
from typing import Any

from capsule_zoo.workflows.compare.comparison import compare
from capsule_zoo.workflows.predict import predict
from capsule_zoo.workflows.train import run_training

if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    calls: dict[str, Any] = {"train": run_training, "predict": predict, "compare": compare}
    calls[job.pop("call")](**job)
