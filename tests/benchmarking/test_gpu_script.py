"""benchmarks/gpu.py, on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
BASELINE = """
import sys, time
print(*sys.argv[1:])
if sys.argv[1] == "layer":
    sys.exit("broken")
time.sleep(600 * (sys.argv[1] == "memory"))
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")


def run(folder, *arguments):
    places = ["--out", folder, "--runs", folder / "runs"]
    command = [sys.executable, SCRIPT, "--device", "cpu", "--tiny", *places, *arguments]
    code = subprocess.run(command).returncode
    rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return code, {row["step"]: row for row in rows}


@pytest.fixture
def baseline(tmp_path):
    (tmp_path / "baseline.py").write_text(BASELINE)
    return "--baseline", tmp_path / "baseline.py"


def test_it_goes_on_after_a_failure(tmp_path, baseline):
    only = ["--only", "time/baseline-layer", "--only", "time/baseline-step"]
    code, rows = run(tmp_path, *baseline, *only)
    assert (code, [row["status"] for row in rows.values()]) == (1, ["failed", "passed"])
    assert rows["time/baseline-layer-2"]["last_lines"] == ["layer --batch 2 --device cpu", "broken"]


def test_a_step_that_hangs_is_stopped(tmp_path, baseline):
    only = ["--only", "time/baseline-memory", "--only", "time/launches"]
    code, rows = run(tmp_path, *baseline, *only, "--minutes", "0.02")
    assert (code, rows["time/launches"]["status"]) == (1, "not started")
    assert rows["time/baseline-memory-2"]["status"] == "out of time"


@pytest.mark.exhaustive
@pytest.mark.parametrize(("phase", "steps"), [("check", 7), ("time", 4), ("paper", 2)])
def test_every_step_passes(tmp_path, phase, steps):
    models = ["--model", "efficient-capsnet", "--model", "hybrid-capsnet"]
    code, rows = run(tmp_path, "--only", phase, *models, "--minutes", "30")
    statuses = [row["status"] for row in rows.values()]
    assert (code, statuses) == (0, ["passed"] * steps), (tmp_path / "log.txt").read_text()
    if phase == "paper":
        again = run(tmp_path, "--only", "paper/original")[1]["paper/original-capsnet"]
        assert again["result"] == rows["paper/original-capsnet"]["result"]
        assert "finished already" in (tmp_path / "log.txt").read_text()
