"""A worker processes each request of a list that no other worker is processing.

Workers divide the runs by their locks alone, whether they belong to one command or to several. As a
program, a worker reads its requests from its parent, and writes its events as JSON lines.
"""

import json
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from filelock import Timeout

from colorscout.errors import describe_expected_error
from colorscout.launch.events import Event
from colorscout.launch.execute import execute_request
from colorscout.launch.scheduler import RunRequest
from colorscout.model.runtime import Runtime
from colorscout.store.store import Store


def process_requests(
    requests: Sequence[RunRequest], store: Store, runtime: Runtime, report: Callable[[Event], None]
) -> None:
    """Carry out `requests`, each after its trunk or donor. `report` gets every event."""
    by_id, ended = {request.spec.id: request for request in requests}, set[str]()

    def try_request(request: RunRequest, wait: bool) -> bool:
        run, id_ = store.resolve_run(request.spec), request.spec.id
        if id_ in ended:
            return True
        try:
            with run.create_lock().acquire(blocking=wait):
                execute_request(request, store, runtime, report)
        except Timeout:
            return False
        except Exception as error:
            if (message := describe_expected_error(error)) is None:
                raise
            with suppress(OSError):
                run.set_error(True)
            report(Event(id_, "error", message=message))
        else:
            run.set_error(False)
            report(Event(id_, "ended"))
        ended.add(id_)
        return True

    def can_start(request: RunRequest, wait: bool) -> bool:
        parent = request.spec.parent and by_id.get(request.spec.parent[0].id)
        return not parent or (can_start(parent, wait) and try_request(parent, wait))

    for wait in (False, True):  # a worker waits for a trunk or a donor only when nothing is free
        requests = [
            request
            for request in requests
            if not (can_start(request, wait) and try_request(request, wait=False))
        ]
    for request in requests:
        report(Event(request.spec.id, "waiting"))
        try_request(request, wait=True)  # this takes over if its worker dies


def main() -> None:
    """Process the requests on stdin."""
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # output from a user's code must not be read as an event

    def report(event: Event) -> None:
        try:
            print(json.dumps(event), file=events, flush=True)
        except BrokenPipeError:
            raise SystemExit(1) from None  # the command that started this worker is gone

    with suppress(KeyboardInterrupt):
        sys.path[:], requests, root, runtime = pickle.load(sys.stdin.buffer)
        process_requests(requests, Store(root), runtime, report)


if __name__ == "__main__":
    main()
