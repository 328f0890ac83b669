"""Every call to Modal's client."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import aiohttp
import modal
from grpclib.exceptions import StreamTerminatedError
from modal import exception as errors
from modal.types import FileEntryType

from colorscout.errors import UserError
from colorscout.files import get_bundled_path
from colorscout.launch.gpus import CORES, MEMORY_GIB, Placement
from colorscout.launch.remote.job import run_job
from colorscout.launch.remote.volume import VOLUME

MOUNT = "/volume"
PYTHON = "{}.{}".format(*sys.version_info)  # the source and its pickles are sent as they are
JOB_IMPORTS = (
    *("cloudpickle", "filelock", "numpy", "pandas", "pydantic", "rich", "safetensors", "scipy"),
    "torch",
)
RETRY_DELAYS = (0.5, 1, 2, 4, 8, 16, 30)  # seconds to wait, each time that Modal refuses a listing
IDLE_SECONDS = 2  # Modal's least; a container takes the next job if there is one, and else ends
RETRIES = 1  # a job returns its own errors, so this only lets one that timed out resume

# Errors in reaching Modal, which say nothing about a job.
SERVICE_ERRORS = (
    errors.Error,
    StreamTerminatedError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)


class Poll(NamedTuple):
    state: Literal["pending", "ended", "forgotten"]
    cause: str | None = None  # why it ended, if that was not by finishing


@contextmanager
def connect_client() -> Iterator[None]:
    """Check for a token, and convert the block's service errors to `UserError`s."""
    try:
        modal.Client.from_env()
        yield
    except SERVICE_ERRORS as error:
        raise UserError(describe_error(error)) from None


def describe_error(error: BaseException) -> str:
    """Return a message for a service error, with the remedy if one is known."""
    if isinstance(error, errors.AuthError):
        return (
            "Modal needs a valid token: run `modal setup` to get one. `colorscout run` trains on "
            f"this machine and needs none. (Modal says: {str(error).split('. ')[0]})"
        )
    if isinstance(error, errors.InvalidError) and "Python version" in str(error):
        return (
            f"this workspace's image builder is too old for Python {PYTHON}; set "
            f"MODAL_IMAGE_BUILDER_VERSION=2026.10 and try again. (Modal says: {error})"
        )
    return f"Modal gave {type(error).__name__}" + (f": {error}" if str(error) else "")


def get_account() -> dict[str, str]:
    """Return the workspace and the environment. Calls and Volumes are invisible from others."""
    workspace, environment = modal.Workspace.from_context(), modal.Environment.from_context()
    workspace.hydrate()
    environment.hydrate()
    return {"workspace": str(workspace.name), "environment": str(environment.name)}


def build_image() -> modal.Image:
    """Return the definition of a job's image, with the locked versions of its libraries."""
    lock = get_bundled_path("requirements.lock")
    versions = dict(pin.split("==") for pin in lock.read_text().split())
    pins = [f"{name}=={versions[name]}" for name in JOB_IMPORTS]
    return (
        modal.Image.debian_slim(python_version=PYTHON)
        .add_local_file(lock, f"/{lock.name}", copy=True)
        .uv_pip_install(pins, extra_options=f"--constraint /{lock.name}", uv_version=versions["uv"])
        .add_local_python_source("colorscout", ignore=["**/__pycache__"])
    )


@contextmanager
def start_app(
    placement: Placement, timeout: int, detach: bool
) -> Iterator[tuple[str | None, Callable[[Any], modal.FunctionCall[Any]]]]:
    """Start an app. Yield its id, and a function that sends it one job."""
    app = modal.App("colorscout", include_source=False)
    function = app.function(
        image=build_image(),
        gpu=list(placement.gpus) if len(placement.gpus) > 1 else placement.gpus[0],
        cpu=CORES,
        memory=1024 * MEMORY_GIB,
        volumes={MOUNT: modal.Volume.from_name(VOLUME, create_if_missing=True, version=2)},
        timeout=timeout,
        retries=RETRIES,
        max_containers=placement.jobs,
        scaledown_window=IDLE_SECONDS,
    )(run_job)
    with app.run(detach=detach):
        yield app.app_id, lambda job: function.spawn(job | {"volume": MOUNT})
        return
    raise KeyboardInterrupt  # which `app.run` has swallowed


def poll_call(call: str) -> Poll:
    """Return the state of `call`. Raise one of `SERVICE_ERRORS` if Modal does not answer."""
    try:
        return Poll("ended", modal.FunctionCall.from_id(call).get(timeout=0).get("error"))
    except TimeoutError:
        return Poll("pending")
    except errors.FunctionTimeoutError:
        return Poll("ended", "timed out")
    except errors.DeserializationError as error:
        return Poll("ended", f"ended with a result that cannot be read: {error}")
    except errors.OutputExpiredError, errors.NotFoundError:
        return Poll("forgotten")
    except (errors.RemoteError, errors.InternalFailure, errors.ExecutionError) as error:
        return Poll("ended", f"was stopped: {describe_error(error)}")
    except (*SERVICE_ERRORS, OSError):
        raise
    except Exception as error:  # raised in the container, before the job could catch it
        return Poll("ended", f"could not start: {type(error).__name__}: {error}")


def cancel_call(call: str) -> None:
    """Cancel `call`. The live service refuses `terminate_containers=True`; idle ones just exit."""
    modal.FunctionCall.from_id(call).cancel()


def fetch_recent_output(call: str) -> str:
    """Return the last lines of the call's container output, if Modal still has them."""
    try:
        return "".join(entry.message for entry in modal.FunctionCall.from_id(call).logs.tail(100))
    except errors.NotFoundError:
        return ""


class VolumeFiles:
    """The Volume, read from outside a container.

    Listings are rate-limited, so one serves all runs.
    """

    def __init__(self) -> None:
        self.volume = modal.Volume.from_name(VOLUME)
        self._paths: dict[str, list[str]] = defaultdict(list)  # by run

    def refresh_listing(self, run_ids: Iterable[str]) -> None:
        """List the whole Volume; or if it is too large for that, the directories of `run_ids`."""
        self._paths.clear()
        try:
            entries = self._list_directory("/")
        except errors.ConflictError:  # "Too many files to list"
            entries = [entry for id_ in set(run_ids) for entry in self._list_directory(f"/{id_}")]
        for entry in entries:
            if entry.type == FileEntryType.FILE:
                path = entry.path.lstrip("/")
                self._paths[path.partition("/")[0]].append(path)

    def _list_directory(self, path: str) -> list[Any]:
        delays = iter(RETRY_DELAYS)
        while True:
            try:
                return self.volume.listdir(path, recursive=True)
            except errors.NotFoundError:  # there is no such Volume or directory yet
                return []
            except errors.ResourceExhaustedError:  # which the client does not retry
                if (delay := next(delays, None)) is None:
                    raise
                time.sleep(delay)

    def list_paths(self, directory: str) -> list[str]:
        """Return the files under a run's `directory`, as of the last listing."""
        return self._paths.get(directory, [])

    def read_file(self, path: str) -> bytes:
        """Return the contents of the file at `path`."""
        return b"".join(self.volume.read_file(path))
