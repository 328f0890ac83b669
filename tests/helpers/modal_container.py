"""What the fake server runs in place of a container: one call of the submitted function.

It checks that colorscout comes from the mounted files, and lets that package import only what the
image installs.
"""

import builtins
import importlib
import pickle
import sys
from pathlib import Path

directory, source = map(Path, sys.argv[1:])
order = pickle.loads((directory / "order").read_bytes())
allowed = {"colorscout", "modal", *order["installed"], *sys.stdlib_module_names}
real_import = builtins.__import__


def check_import(name, globals=None, *rest, **named):
    importer = (globals or {}).get("__name__", "")
    if importer.startswith("colorscout") and name.partition(".")[0] not in allowed:
        raise ModuleNotFoundError(f"the image does not install {name}, which {importer} imports")
    return real_import(name, globals, *rest, **named)


for name in [name for name in sys.modules if name.partition(".")[0] == "colorscout"]:
    del sys.modules[name]  # the fork server's copy
builtins.__import__ = check_import
context = importlib.import_module("modal._runtime.execution_context")
context._current_function_call_id.set(order["call"])
experimental = importlib.import_module("modal.experimental")
experimental.stop_fetching_inputs = (directory / "retired").touch
module = importlib.import_module(order["module"])
assert Path(module.__file__).is_relative_to(source), module.__file__


def call(arguments):
    (job,), _ = pickle.loads(arguments)
    volume = str(directory / "volume")
    job = {key: volume if value == order["mount"] else value for key, value in job.items()}
    return getattr(module, order["function"])(job)


exec(order["setup_code"])
(directory / "result").write_bytes(pickle.dumps(call(order["arguments"])))
