"""New processes that start in milliseconds, as forks of a server that has imported the libraries.

The server only imports colorscout, so no process inherits anything that a test has done.
"""

import io
import multiprocessing.connection
import os
import runpy
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    [
        *("torch._dynamo", "scipy.stats", "plotly.graph_objects", "rich.progress", "filelock"),
        *("colorscout.cli", "colorscout.report.page", "colorscout.launch.dry_run"),
        *("colorscout.launch.worker", "colorscout.launch.remote.service"),
    ]
)


# Two threads must not read one exit code, and starting a process reads those of all the others.
CHILDREN_LOCK = threading.Lock()


class ForkedProcess:
    """Like `subprocess.Popen` of `python -m module arguments`, with text pipes for its output."""

    def __init__(self, module, *arguments, env=None, cwd=None, typed="", python_path=()):
        readers, writers = zip(*(FORK_SERVER.Pipe(duplex=False) for _ in range(2)), strict=True)
        options = dict(env or os.environ), cwd or Path.cwd(), typed, list(map(str, python_path))
        argv = [module, *map(str, arguments)]
        self._process = FORK_SERVER.Process(target=_run_module, args=(argv, writers, *options))
        with CHILDREN_LOCK:
            self._process.start()
        self.pid = self._process.pid
        self.stdout, self.stderr = (os.fdopen(os.dup(reader.fileno())) for reader in readers)
        for connection in *readers, *writers:
            connection.close()

    @property
    def returncode(self):
        with CHILDREN_LOCK:
            return self._process.exitcode

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self.pid, signal_number)

    def wait(self, timeout=120):
        multiprocessing.connection.wait([self._process.sentinel], timeout)
        if self.returncode is None:
            self._process.kill()
            raise TimeoutError(f"the process was still running after {timeout} s")
        return self.returncode

    def communicate(self, timeout=120):
        with self.stdout, self.stderr, ThreadPoolExecutor(2) as pool:
            outputs = [pool.submit(stream.read) for stream in (self.stdout, self.stderr)]
            self.wait(timeout)
            return tuple(output.result() for output in outputs)


def _run_module(argv, writers, environment, directory, typed, python_path):
    for descriptor, writer in enumerate(writers, start=1):
        os.dup2(writer.fileno(), descriptor)
        writer.close()
    sys.stdout, sys.stderr = (open(n, "w", buffering=1, closefd=False) for n in (1, 2))  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    sys.dont_write_bytecode = False
    sys.stdin, sys.argv[:], sys.path[:0] = io.StringIO(typed), argv, python_path
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


def run_script(source, cwd=None):
    """Run `source` as the `__main__` of a new process, and return its stdout and stderr."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "script.py").write_text(source)
        return ForkedProcess("script", cwd=cwd, python_path=[directory]).communicate()
