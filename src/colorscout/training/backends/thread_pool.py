"""Threads that each take a whole part of a step, since small operations parallelize poorly."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from colorscout.model.runtime import init_worker_thread


class ThreadPool:
    """A pool of size 1 starts no thread, and runs everything in the caller's."""

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._threads = ThreadPoolExecutor(size, "step", init_worker_thread)

    def run_on_worker[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on one of the pool's threads, and return its result.

        The caller's thread has OpenMP workers, which spin after each operation and would compete
        with the pool. The caller's context is copied, since it holds the compiler's settings.
        """
        return (
            function()
            if self.size == 1
            else self._threads.submit(copy_context().run, function).result()
        )

    def map_items[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `function` of each item, one for each thread. Call it from `run_on_worker`."""
        others = self._threads.map(function, items[1:])
        return [function(items[0]), *others]

    def run_tasks(self, tasks: Sequence[Callable[[], object]]) -> None:
        """Start `tasks` in order, each on the next free thread. Call it from `run_on_worker`."""
        remaining = iter(tasks)
        self.map_items(lambda _: [task() for task in remaining], range(self.size))
