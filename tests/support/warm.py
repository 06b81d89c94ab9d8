"""Python processes that start in milliseconds: forks of a server which has imported torch.

The server has imported nothing of this project, so each process does that afresh, and knows nothing
of the test that started it. ``Popen`` does as much of what ``subprocess.Popen`` does as is needed.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import PIPE, CompletedProcess

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch", "torch._dynamo", "sklearn.ensemble", "matplotlib.figure"])


class Popen:
    """Starts a command of Python's: a script, ``-m`` or ``-c``. Its output goes to open files."""

    def __init__(self, command, *, stdout, stderr, env=None, cwd=None, stdin=PIPE, **session):
        assert (command[0], stdin) == (sys.executable, PIPE)
        words = [str(word) for word in command[1:] if word != "-P"]
        reader, self.stdin = _SERVER.Pipe(duplex=False)
        streams = [reader, *(Connection(os.dup(file.fileno())) for file in (stdout, stderr))]
        arguments = words, dict(env or os.environ), cwd or Path.cwd(), streams
        self.process = _SERVER.Process(target=_interpret, args=arguments, kwargs=session)
        self.process.start()
        for stream in streams:
            stream.close()

    def poll(self):
        return self.process.exitcode

    def kill(self):
        self.process.kill()

    def wait(self, timeout=300):
        self.process.join(timeout)
        self.kill()
        assert self.poll() is not None, f"it still ran after {timeout} s"
        return self.poll()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.wait()


def run_python(*words, **where):
    """Return the exit code and the text of a finished process, as ``subprocess.run`` does."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        code = Popen([sys.executable, *words], stdout=stdout, stderr=stderr, **where).wait()
        stdout.seek(0)
        stderr.seek(0)
        return CompletedProcess(words, code, stdout.read(), stderr.read())


def _interpret(words, environment, folder, streams, start_new_session=False):
    import torch

    torch.set_num_threads(1)
    if start_new_session:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream.fileno(), number)
    sys.stdin = os.fdopen(0)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    match words:
        case ["-c", code]:
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case _:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
