"""Compiling a step in a second process, which fills the compiler's cache from a spare core.

Nothing waits for that process, and whatever it fails to do is compiled as usual.
"""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import DEVNULL, Popen
from tempfile import TemporaryFile

from colorscout.model.runtime import Runtime


@contextmanager
def start_precompiler(
    build: Callable[[Runtime], object], runtime: Runtime
) -> Iterator[Popen[bytes]]:
    """Call `build(runtime)` in another process, which is terminated when the block ends."""
    with TemporaryFile() as job:
        pickle.dump((build, runtime), job)
        job.seek(0)
        command = [sys.executable, "-P", "-m", __name__]
        with Popen(command, stdin=job, stdout=DEVNULL, stderr=DEVNULL) as process:
            try:
                yield process
            finally:
                process.terminate()


if __name__ == "__main__":
    build, runtime = pickle.load(sys.stdin.buffer)
    with runtime.apply_torch_settings():
        build(runtime)
