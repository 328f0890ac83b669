"""A fake of Modal's service on loopback, for the real client to talk to.

It builds no image, but it does run each call, in a subprocess that has only the shipped files. A
directory plays the Volume. A container works on its own copy, and others see only what it commits.
"""

import asyncio
import hashlib
import math
import os
import pickle
import re
import shutil
import signal
import socket
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web
from google.protobuf import message_factory
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal_proto import api_pb2 as api

from helpers.processes import ForkedProcess

SUCCESS, TIMEOUT, TERMINATED, FAILURE = (
    getattr(api.GenericResult, f"GENERIC_STATUS_{name}")
    for name in ("SUCCESS", "TIMEOUT", "TERMINATED", "FAILURE")
)
MOUNTED_FILES = {}  # by hash; servers share them, so that each is uploaded once
MOUNT_CACHE = tempfile.TemporaryDirectory()


@dataclass
class Call:
    id: str
    function: api.FunctionCreateRequest
    arguments: bytes
    result: api.GenericResult | None = None
    expired: bool = False
    starts: int = 0
    output: str = ""
    process: ForkedProcess | None = None
    stopped_by: str | None = None
    # For each start in turn, what interrupts it once it has committed a checkpoint.
    interruptions: list[str] = field(default_factory=list)
    stalled: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def job(self):
        return pickle.loads(self.arguments)[0][0]

    @property
    def definition(self):
        ranked = self.function.function_data.ranked_functions
        return ranked[0].function if ranked else self.function.function


def create_client_environment(home, url="http://127.0.0.1:9", token="ak-user"):
    """An environment in which the client can reach nothing but `url`."""
    clean = {name: value for name, value in os.environ.items() if not name.startswith("MODAL_")}
    return clean | {
        "MODAL_SERVER_URL": url,
        "MODAL_STREAMS_URL": url,
        "MODAL_CONFIG_PATH": str(home / "no-such-config.toml"),
        "MODAL_DISABLE_API_PROXY": "1",
        "MODAL_LOGS_TIMEOUT": "0",
        **({"MODAL_TOKEN_ID": token, "MODAL_TOKEN_SECRET": "as-secret"} if token else {}),
    }


def unpack_mounts(mounts):
    """Return a directory of the mounts' files. Containers share it, and so its cached bytecode."""
    directory = (
        Path(MOUNT_CACHE.name)
        / hashlib.sha256(pickle.dumps([sorted(m.items()) for m in mounts])).hexdigest()
    )
    for mount in () if directory.exists() else mounts:
        for name, data in mount.items():
            (path := directory / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    return directory


class FakeModalServer:
    """Calls stay queued until `start`, unless `eager` is set."""

    def __init__(self, directory):
        self.directory, self.volume = directory, directory / "volume"
        self.apps, self.images, self.functions, self.calls = [], [], [], []
        self.blobs, self.mounts = {}, {}
        self.eager, self.setup_code, self.truncate = False, "", None
        self.workspace, self.image_builder = "lab", "2026.10"
        self.max_listed_files = self.listings_per_second = math.inf
        self.listings = []  # when each was made
        self.crashes_allowed = math.inf  # past that, an app fails all its pending calls
        self.before = {}  # RPC name → a function that may raise, or act first
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self._await(self._listen())

    def create_environment(self, token="ak-user"):
        return create_client_environment(self.directory, self.url, token)

    def start(self, call, *interruptions):
        call.interruptions = list(interruptions)
        asyncio.run_coroutine_threadsafe(self._execute(call), self.loop)

    def run(self, call, *interruptions):
        self.start(call, *interruptions)
        assert call.ended.wait(120), call.output

    def close(self):
        async def shut_down():
            for call in self.calls:
                self._stop(call, "closing", signal.SIGKILL)
            self.server.close()
            await self.server.wait_closed()
            await self.http.cleanup()

        self._await(shut_down())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()

    def _await(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    # The transport.

    async def _listen(self):
        rpc, http = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        for listener in rpc, http:  # or each reply waits 40 ms for an acknowledgement
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url, self.http_url = (f"http://127.0.0.1:{s.getsockname()[1]}" for s in (rpc, http))
        self.server = Server([self])
        await self.server.start(sock=rpc)
        application = web.Application(client_max_size=2**26)
        application.add_routes(
            [web.put("/blob/{id}", self._put), web.get("/file/{path:.*}", self._get)]
        )
        self.http = web.AppRunner(application)
        await self.http.setup()
        await web.SockSite(self.http, http).start()

    def __mapping__(self):
        def handler(method):
            request_type, reply_type = map(
                message_factory.GetMessageClass, (method.input_type, method.output_type)
            )

            async def answer(stream):
                request = await stream.recv_message()
                if not hasattr(self, method.name):
                    raise GRPCError(Status.UNIMPLEMENTED, method.name)
                self.before.get(method.name, lambda: None)()
                self.caller = stream.metadata.get("x-modal-token-id")
                reply = getattr(self, method.name)(request)
                if asyncio.iscoroutine(reply):
                    reply = await reply
                await stream.send_message(reply_type(**(reply or {})))

            kind = Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY
            return Handler(answer, kind, request_type, reply_type)

        service = api.DESCRIPTOR.services_by_name["ModalClient"]
        return {f"/{service.full_name}/{item.name}": handler(item) for item in service.methods}

    async def _put(self, request):
        body = self.blobs[request.match_info["id"]] = await request.read()
        return web.Response(headers={"ETag": hashlib.md5(body).hexdigest()})

    async def _get(self, request):
        path = request.match_info["path"]
        body = (self.volume / path).read_bytes()
        return web.Response(body=body[:-99] if self.truncate and self.truncate in path else body)

    # Starting an app.

    def AppCreate(self, request):
        self.apps.append(request)
        return {"app_id": f"ap-{len(self.apps)}"}

    def WorkspaceNameLookup(self, request):
        return {"username": self.workspace}

    def AppPublish(self, request): ...
    def AppHeartbeat(self, request): ...
    def AppClientDisconnect(self, request): ...

    def AppGetLogs(self, request):
        return {"app_done": True}

    def EnvironmentGetOrCreate(self, request):
        settings = {"image_builder_version": self.image_builder}
        return {
            "environment_id": "en-1",
            "metadata": {"name": request.deployment_name or "main", "settings": settings},
        }

    def MountBatchedCheckExistence(self, request):
        missing = [digest for digest in request.sha256_hex_hashes if digest not in MOUNTED_FILES]
        return {"missing_sha256_hex_hashes": missing}

    def MountPutFile(self, request):
        MOUNTED_FILES[request.sha256_hex] = request.data
        return {"exists": True}

    def MountGetOrCreate(self, request):
        mount = f"mo-{len(self.mounts)}"
        self.mounts[mount] = {
            file.filename: MOUNTED_FILES[file.sha256_hex] for file in request.files
        }
        return {"mount_id": mount}

    def ImageGetOrCreate(self, request):
        self.images.append(request.image)
        return {"image_id": f"im-{len(self.images)}", "result": {"status": SUCCESS}}

    def FunctionPrecreate(self, request):
        return {"function_id": f"fu-{len(self.functions)}"}

    def FunctionCreate(self, request):
        self.functions.append(request)
        ranked = request.function_data.ranked_functions or [{"function": request.function}]
        formats = [api.DATA_FORMAT_PICKLE]
        return {
            "function_id": f"fu-{len(self.functions) - 1}",
            "function": request.function,
            "function_data": {"ranked_functions": ranked},
            "handle_metadata": {"function_name": "job", "supported_input_formats": formats},
        }

    # Calls.

    def BlobCreate(self, request):
        blob = f"bl-{len(self.blobs)}"
        self.blobs[blob] = b""
        return {"blob_ids": [blob], "upload_urls": {"items": [f"{self.http_url}/blob/{blob}"]}}

    def FunctionMap(self, request):
        received = request.pipelined_inputs[0].input
        function = self.functions[int(request.function_id.removeprefix("fu-"))]
        call = Call(
            f"fc-{len(self.calls)}", function, received.args or self.blobs[received.args_blob_id]
        )
        self.calls.append(call)
        if self.eager:
            self.start(call)
        self.before.get("the reply to FunctionMap", lambda: None)()
        return {"function_call_id": call.id, "pipelined_inputs": [{"input_id": "in-1"}]}

    def _call(self, call_id):
        return self.calls[int(call_id.removeprefix("fc-"))]

    async def FunctionGetOutputs(self, request):
        call = self._call(request.function_call_id)
        if call.expired:
            return {}
        if call.result is None:
            await asyncio.sleep(min(request.timeout, 0.2))
            return {"num_unfinished_inputs": 1}
        return {"outputs": [{"result": call.result, "data_format": api.DATA_FORMAT_PICKLE}]}

    def FunctionCallCancel(self, request):
        call = self._call(request.function_call_id)
        if request.terminate_containers:  # as the live service is reported to answer
            raise GRPCError(Status.FAILED_PRECONDITION, "terminate_containers must be false")
        self.before.get(f"the cancel of {call.id}", lambda: None)()
        self._stop(call, "cancel", signal.SIGKILL)
        call.result = call.result or api.GenericResult(status=TERMINATED)

    def FunctionCallFromId(self, request):
        return {"function_call_id": request.function_call_id, "metadata": {"app_id": "ap-1"}}

    def AppFetchLogs(self, request):
        lines = self._call(request.function_call_id).output.splitlines(keepends=True)
        return {"batches": [{"items": [{"data": line} for line in lines[-request.limit :]]}]}

    def _stop(self, call, cause, how):
        if call.process and call.process.returncode is None:
            call.stopped_by = cause
            call.process.send_signal(how)

    async def _execute(self, call):
        retries = call.definition.retry_policy.retries
        while call.result is None:
            container_directory = await self._container(call)
            if call.stopped_by == "preempt":
                continue
            if call.stopped_by == "timeout" and (retries := retries - 1) >= 0:
                continue
            if call.stopped_by:
                status = TIMEOUT if call.stopped_by == "timeout" else TERMINATED
                call.result = api.GenericResult(status=status)
            elif (container_directory / "result").exists():
                call.result = api.GenericResult(
                    status=SUCCESS, data=(container_directory / "result").read_bytes()
                )
            else:
                crash = call.output.strip().splitlines()[-1]
                call.result = api.GenericResult(status=FAILURE, exception=crash)
                self.crashes_allowed -= 1
                for other in self.calls if self.crashes_allowed < 0 else ():
                    if other.function is call.function and other.result is None:
                        other.result = api.GenericResult(status=TERMINATED)
        call.ended.set()

    async def _container(self, call):
        call.starts += 1
        call.stopped_by, function = None, call.definition
        container_directory = self.directory / f"{call.id}.{call.starts}"
        source = unpack_mounts([self.mounts[mount] for mount in function.mount_ids]) / "root"
        (container_directory / "volume").mkdir(parents=True)
        commands = " ".join(line for image in self.images for line in image.dockerfile_commands)
        order = {
            "call": call.id,
            "module": function.module_name,
            "function": function.implementation_name,
            "arguments": call.arguments,
            "mount": function.volume_mounts[0].mount_path,
            "installed": re.findall(r"(\w+)==", commands),
            "setup_code": self.setup_code,
        }
        (container_directory / "order").write_bytes(pickle.dumps(order))
        call.process = ForkedProcess(
            "helpers.modal_container",
            container_directory,
            source,
            env=self.create_environment(token=container_directory.name),
            cwd=container_directory,
            python_path=[source],
        )
        call.output += "".join(await asyncio.to_thread(call.process.communicate))
        return container_directory

    # The Volume. A container's token is the name of its directory.

    def VolumeGetOrCreate(self, request):
        if request.object_creation_type == api.OBJECT_CREATION_TYPE_CREATE_IF_MISSING:
            self.volume.mkdir(exist_ok=True)
        if not self.volume.exists():
            raise GRPCError(Status.NOT_FOUND, "no such Volume")
        return {"volume_id": "vo-1", "metadata": {"version": api.VOLUME_FS_VERSION_V2}}

    def VolumeReload(self, request):
        shutil.copytree(self.volume, self.directory / self.caller / "volume", dirs_exist_ok=True)
        (self.directory / self.caller / "inherited").write_text("\n".join(_list_files(self.volume)))

    async def VolumeCommit(self, request):
        container_directory = self.directory / self.caller
        call = self._call(self.caller.partition(".")[0])
        inherited = set((container_directory / "inherited").read_text().splitlines())
        custom = {
            str(Path(name).parent)
            for name in set(_list_files(container_directory / "volume")) - inherited
        }
        assert not custom & {str(Path(name).parent) for name in inherited}, (
            "two writers, one directory"
        )
        for attempt in custom:
            shutil.rmtree(self.volume / attempt, ignore_errors=True)
            shutil.copytree(container_directory / "volume" / attempt, self.volume / attempt)

        manifests = (
            path for attempt in custom for path in (self.volume / attempt).glob("manifest*")
        )
        if call.interruptions and any("checkpoint" in path.read_text() for path in manifests):
            interruption = call.interruptions.pop(0)
            if interruption == "stall":
                call.stalled.set()
            else:
                self._stop(
                    call,
                    interruption,
                    signal.SIGINT if interruption == "preempt" else signal.SIGKILL,
                )
            await asyncio.to_thread(call.process.wait)
        return {"skip_reload": True}

    def VolumeListFiles2(self, request):
        now, directory = time.monotonic(), self.volume / request.path.lstrip("/")
        if sum(then > now - 1 for then in self.listings) >= self.listings_per_second:
            raise GRPCError(Status.RESOURCE_EXHAUSTED, "rate limit exceeded")
        self.listings.append(now)
        if len(_list_files(directory)) > self.max_listed_files:
            raise GRPCError(Status.FAILED_PRECONDITION, "Too many files to list")
        if not directory.is_dir():
            raise GRPCError(Status.NOT_FOUND, "no such directory")
        return {
            "entries": [
                {
                    "path": str(path.relative_to(self.volume)),
                    "type": api.FileEntry.FILE if path.is_file() else api.FileEntry.DIRECTORY,
                }
                for path in directory.rglob("*")
            ]
        }

    def VolumeGetFile2(self, request):
        if not (path := self.volume / request.path).is_file():
            raise GRPCError(Status.NOT_FOUND, "no such file")
        size = path.stat().st_size
        return {"get_urls": [f"{self.http_url}/file/{request.path}"], "size": size, "len": size}


def _list_files(root):
    return [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
