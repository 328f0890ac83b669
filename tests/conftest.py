import compileall
import os
import signal

import pytest
from click.testing import CliRunner
from filelock import FileLock
from hypothesis import settings

import colorscout as cs
from colorscout.cli import main
from colorscout.training.backends.eager import EagerBackend
from helpers.paths import ROOT, TESTS
from helpers.specs import TINY_TOML, parse_strict_json

# No test may reach the real service, whatever token its machine has.
os.environ["MODAL_SERVER_URL"] = "http://127.0.0.1:9"
os.environ["MODAL_CONFIG_PATH"] = str(TESTS / "no-such-config.toml")
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
# Or every new process would compile the package, wherever Python is told to cache no bytecode.
compileall.compile_dir(ROOT / "src", quiet=1)
# Tests run side by side, so an idle thread of torch's must not spin on another test's core.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OMP_NUM_THREADS": "1"}
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in an empty directory, and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return parse_strict_json(result.stdout) if "--json" in arguments and code != 2 else result

    return invoke


@pytest.fixture
def scout_file(tmp_path):
    """Write a scout of tiny runs with the given arms."""

    def write(arms="", name="tiny"):
        path = tmp_path / f"{name}.toml"
        path.write_text(TINY_TOML + arms)
        return path

    return write


@pytest.fixture
def steps_taken(monkeypatch):
    """A list that gains a run's seed whenever this process takes a step of it."""
    seeds, step = [], EagerBackend.step
    monkeypatch.setattr(
        EagerBackend, "step", lambda self: seeds.append(self.trainer.spec.seed) or step(self)
    )
    return seeds


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Run the test in an empty directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def trained_smoke_store(tmp_path_factory, worker_id):
    """A store of the scout `smoke`, which only the first worker trains. Copy it to change it."""
    directory = tmp_path_factory.getbasetemp()
    store = (directory if worker_id == "master" else directory.parent) / "trained-smoke"
    with FileLock(store.with_suffix(".lock")):
        cs.run("smoke", store, jobs=1)
    return store
