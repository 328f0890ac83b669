"""The callback of `cs.run`, step 0 of a curve, and W&B in its offline mode."""

import json
from pathlib import Path

import pytest
from wandb.proto.wandb_internal_pb2 import Record

import colorscout as cs
from colorscout.training.trainer import Trainer
from helpers.components import create_spec, train_specs
from helpers.processes import ForkedProcess
from helpers.specs import RUN_OPTIONS
from helpers.training import PLAIN, train_spec

pytestmark = pytest.mark.usefixtures("working_directory")


def test_callback_gets_each_row_from_step_0():
    events, spec = [], create_spec(bare_until=False)
    train_specs(spec, report=events.append)
    rows = [event.row for event in events if event.row]
    assert rows == cs.Store().find("r0").curve() and [row["step"] for row in rows] == [0, 6, 12]
    assert {event.label for event in events} == {"r0-s0"}

    contexts = cs.held_out(spec.task, 4, "validation")
    untrained = cs.score(contexts, cs.predict(Trainer(spec, PLAIN).model, contexts))
    assert rows[0]["kl"] == pytest.approx(untrained["kl"])
    assert rows[0]["train_loss"] == pytest.approx(float(train_spec(spec, PLAIN, 1).losses[0, 0]))


def read_records(path):
    """Yield the records of a W&B log: LevelDB's framing, in blocks of 32 KiB."""
    data, offset, record = path.read_bytes(), 7, b""
    while (offset := offset + (-offset % 2**15 if -offset % 2**15 < 7 else 0)) < len(data):
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        record, offset = record + data[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""


def test_wandb_gets_each_curve_and_nothing_of_the_machine(scout_file):
    path = scout_file("seeds = [0, 1]")
    process = ForkedProcess("colorscout", "run", path, "--wandb", "trial", *RUN_OPTIONS)
    output = "".join(process.communicate())
    assert process.returncode == 0, output
    logs = {}
    for log in Path("runs/wandb").glob("offline-*/*.wandb"):
        records = list(read_records(log))
        (run,) = [record.run for record in records if record.HasField("run")]
        assert run.project == "trial"
        assert not {r.WhichOneof("record_type") for r in records} & {
            "output_raw",
            "stats",
            "files",
            "environment",
        }
        logs[run.display_name] = [
            {
                item.key or ".".join(item.nested_key): json.loads(item.value_json)
                for item in r.history.item
            }
            for r in records
            if r.HasField("history")
        ]
    assert logs.keys() == {"tiny-s0", "tiny-s1"}
    for label, rows in logs.items():
        expected = [(point["step"], point["kl"]) for point in cs.Store().find(label).curve()]
        assert [(row["_step"], row["kl"]) for row in rows] == expected


def test_missing_wandb_is_reported_before_training(monkeypatch):
    monkeypatch.setattr("colorscout.launch.wandb_logger.find_spec", lambda name: None)
    with pytest.raises(cs.UserError, match=r"install colorscout\[wandb\]"):
        train_specs(create_spec(), wandb="trial")
    assert not Path("runs").exists()
