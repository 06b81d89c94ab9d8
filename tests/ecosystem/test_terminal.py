import importlib.metadata
import importlib.resources
import os
import re
import subprocess

import pytest

import capsule_zoo as cz
from capsule_zoo_cli import console
from support import warm
from support.runs import COMMAND, QUICK, as_flags

pty = pytest.importorskip("pty")


def on_terminal(*words, start=subprocess.Popen, **environment):
    """Return all that the command writes to a terminal."""
    reader, writer = pty.openpty()
    own = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"} | environment
    screen = os.fdopen(writer, "w")
    with start([*COMMAND, *map(str, words)], stdout=screen, stderr=screen, env=own):
        screen.close()
        chunks = []
        try:
            while chunk := os.read(reader, 4096):
                chunks.append(chunk)
        except OSError:
            pass  # This is how Linux says that the other end has closed.
    os.close(reader)
    return b"".join(chunks).decode()


def test_no_color_is_honoured():
    red = "\x1b[31m"
    assert red in on_terminal("list", "nothing")
    plain = on_terminal("list", "nothing", NO_COLOR="1")
    assert "Unknown kind" in plain
    assert red not in plain


def test_terminal_shows_progress_with_the_time_left(scene_file, tmp_path, warm_python):
    words = "train", "--data", scene_file, "--out", tmp_path, *as_flags(QUICK)
    shown = on_terminal(*words, start=warm.Popen)
    assert all(text in shown for text in ("Training", "━", "left", "OA %"))


def test_a_log_gets_plain_lines_of_progress(capsys, monkeypatch):
    def work(progress):
        for done in range(5):
            progress("Training", done, 4, "epoch 1")

    monkeypatch.setattr(console, "_SECONDS_PER_LINE", 0)
    console.call_with_progress(work, {})
    last = capsys.readouterr().err.splitlines()[-1]
    assert re.fullmatch(r"Training 75%, \d+:\d\d left. epoch 1", last)


def test_shell_completes_component_names():
    asking = {"_CAPSULE_ZOO_COMPLETE": "complete_bash", "COMP_CWORD": "3"}
    assert on_terminal(**asking, COMP_WORDS="capsule-zoo train --routing self").split() == [
        "self-attention",
        "self-routing",
    ]


def test_version(cli):
    assert cli("--version").stdout.split() == ["capsule-zoo", cz.__version__]
    assert importlib.metadata.version("capsule-zoo") == cz.__version__


@pytest.mark.parametrize("suffix", ["", "_cli", "_datasets", "_plugins"])
def test_packages_declare_their_types(suffix):
    assert (importlib.resources.files(f"capsule_zoo{suffix}") / "py.typed").is_file()
