"""A stored result never answers for code or data that has changed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import colorscout as cs
from colorscout import UserError
from helpers.components import EAGER, create_spec, execute_cell, train_specs, write_file
from helpers.paths import TESTS
from helpers.specs import RUN_OPTIONS, TINY_TOML

pytestmark = pytest.mark.usefixtures("working_directory")

HEADER = "import importlib, os, sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
LOSS = "def constant(x):\n    return get_value() + 0 * x.logits.sum()\n"


def set_module(path):
    return lambda value: write_file(path, f"VALUE = {value}\n")


def set_text(path):
    return lambda value: write_file(path, str(value))


def set_tensor(value):
    save_file({"value": torch.tensor(float(value))}, "project/value-1.safetensors")


def set_file_count(value):
    for index in range(value):
        write_file(f"project/shards/{index}", "")


def set_flag(value):
    return value == 2 and write_file("project/flag", "")


# The code that defines get_value(), and a function that makes it return 1 or 2.
DEPENDENCIES = {
    "helper": (
        "from helper import VALUE\nget_value = lambda: VALUE",
        set_module("project/helper.py"),
    ),
    "import in a function": (
        "def get_value():\n    from package.inner import VALUE\n    return VALUE",
        set_module("project/package/inner.py"),
    ),
    "import_module": (
        "get_value = lambda: importlib.import_module('hel' + 'per').VALUE",
        set_module("project/helper.py"),
    ),
    "sys.path": (
        "sys.path.insert(0, str(HERE.parent / 'lib'))\nimport shared\n"
        "get_value = lambda: shared.VALUE",
        set_module("lib/shared.py"),
    ),
    "runpy": (
        "import runpy\nget_value = lambda: runpy.run_path(str(HERE / ('con' + 'fig.py')))['VALUE']",
        set_module("project/config.py"),
    ),
    "text file": (
        "get_value = lambda: int((HERE / f'value-{1}.txt').read_text())",
        set_text("project/value-1.txt"),
    ),
    "relative file": (
        "get_value = lambda: int(open(f'value-{1}.txt').read())",
        set_text("value-1.txt"),
    ),
    "native reader": (
        "from safetensors.torch import load_file\n"
        "get_value = lambda: load_file(HERE / f'value-{1}.safetensors')['value']",
        set_tensor,
    ),
    "listing": ("get_value = lambda: len(os.listdir(HERE / 'shards'))", set_file_count),
    "existence": ("get_value = lambda: 1 + (HERE / 'flag').exists()", set_flag),
    "environment": (
        "VALUE = int(os.environ['TEST_VALUE'])\nget_value = lambda: VALUE",
        lambda value: os.environ.update(TEST_VALUE=str(value)),
    ),
}


def get_last_loss(scout, store="runs"):
    return cs.curves(scout, store)["constant"].iloc[-1]


@pytest.fixture
def scout():
    settings = "steps = 4\nbatch = 4\nlosses.constant = 'mine.py:constant'\ntask.ops = 'mix screen'"
    write_file("project/s.toml", TINY_TOML.replace("steps = 12\nbatch = 8", settings))
    return "project/s.toml"


@pytest.mark.parametrize("dependency", DEPENDENCIES)
def test_changed_input_gives_a_new_run(dependency, scout, monkeypatch, steps_taken):
    monkeypatch.setenv("TEST_VALUE", "")
    code, set_value = DEPENDENCIES[dependency]
    write_file("project/mine.py", f"{HEADER}{code}\n{LOSS}")
    set_value(1)
    (first,) = cs.run(scout, **EAGER)
    steps_taken.clear()
    assert cs.run(scout, **EAGER) == cs.results(scout) == [first] and steps_taken == []
    assert get_last_loss(scout) == 1

    set_value(2)
    assert cs.results(scout) == [] and cs.plan(scout)[0]["state"] == "new"
    assert cs.results("s") == [first]  # the bare name is the scout as it was last run
    (second,) = cs.run(scout, **EAGER)
    assert second["id"] != first["id"] and get_last_loss(scout) == 2


def test_reverted_input_and_a_moved_project_find_their_run(scout, working_directory):
    code, set_value = DEPENDENCIES["text file"]
    write_file("project/mine.py", f"{HEADER}{code}\n{LOSS}")
    ids = [set_value(value) or cs.run(scout, **EAGER)[0]["id"] for value in (1, 2)]
    set_value(1)
    shutil.move("project", "moved")
    assert [row["id"] for row in cs.results("moved/s.toml")] == ids[:1]
    record = cs.Store().get_run(ids[0]).directory / "inputs.json"
    assert str(working_directory) not in record.read_text()


def test_file_that_is_first_read_late_in_training_is_an_input(scout):
    write_file("project/mine.py", f"""{HEADER}
def constant(x, late=0):
    return (int((HERE / f"value-{{1}}.txt").read_text()) if late > 0.9 else 0) + 0 * x.logits.sum()
""")  # fmt: skip
    write_file("project/late.csv", "STEP,lr,constant.late::linear\n0,1,0\n3,1,1\n4,1,1\n")
    Path(scout).write_text(Path(scout).read_text() + "schedule = 'late.csv'")
    for value in (1, 2):
        write_file("project/value-1.txt", str(value))
        assert cs.results(scout) == []
        cs.run(scout, **EAGER)
        assert get_last_loss(scout) == value


def test_edits_during_a_scout_reach_neither_its_code_nor_its_results(scout):
    code, set_value = DEPENDENCIES["helper"]
    write_file("project/mine.py", f"{code}\n{LOSS}")
    Path(scout).write_text(Path(scout).read_text() + "seeds = [0, 1]")
    set_value(1)
    rows = cs.run(scout, report=lambda event: set_value(2), **EAGER)
    assert len(rows) == 2 and set(cs.curves("s")["constant"]) == {1} and cs.results(scout) == []


def test_data_that_changes_during_a_run_stops_it(scout):
    code, set_value = DEPENDENCIES["text file"]
    write_file("project/mine.py", f"{HEADER}{code}\n{LOSS}")
    set_value(1)
    with pytest.raises(UserError, match=r"value-1\.txt has changed since the run started"):
        cs.run(scout, report=lambda event: set_value(2), **EAGER)
    set_value(1)
    assert cs.results(scout) == [] and cs.plan(scout)[0]["state"] == "new"


def test_files_that_a_component_writes_are_not_inputs(scout):
    write_file("project/mine.py", f"""{HEADER}import numpy, safetensors.torch, torch
def get_value():
    with open("log.txt", "a") as file:
        print("called", file=file)
    torch.save(torch.rand(()), "latest.pt")
    numpy.save("latest.npy", numpy.random.rand())
    safetensors.torch.save_file({{"x": torch.rand(())}}, "latest.safetensors")
    return 1
{LOSS}""")  # fmt: skip
    rows = cs.run(scout, **EAGER)
    for name in ("log.txt", "latest.pt", "latest.npy", "latest.safetensors"):
        write_file(name, "")
    assert cs.results(scout) == rows != []


def test_result_that_depends_on_a_subprocess_is_never_reused(scout):
    code = "import subprocess\nVALUE = int(subprocess.check_output(['cat', 'value']))"
    write_file("project/mine.py", f"{code}\nget_value = lambda: VALUE\n{LOSS}")
    for value in (1, 2):
        write_file("value", str(value))
        assert len(cs.run(scout, **EAGER)) == 1 and get_last_loss("s") == value
        assert cs.results(scout) == []


def test_loss_that_loads_a_stored_run_depends_on_that_run(scout):
    code = "import colorscout as cs\nVALUE = len(cs.load_model('r0-s0').blocks)"
    write_file("project/mine.py", f"{code}\nget_value = lambda: VALUE\n{LOSS}")
    for depth in (1, 2):
        train_specs(create_spec(model={"width": 16, "depth": depth, "heads": 2}, steps=1))
        assert cs.results(scout) == []
        assert cs.run(scout, **EAGER) == cs.results(scout) and get_last_loss(scout) == depth


def test_module_that_is_never_imported_is_neither_stored_nor_an_input(scout):
    write_file("project/settings.py", "KEY = 'secret-one'")
    write_file("project/helper.py", "VALUE, TOKEN = 1, 'secret-two'")
    main = "if __name__ == '__main__':\n    import settings"
    write_file("project/mine.py", f"{DEPENDENCIES['helper'][0]}\n{LOSS}{main}")
    rows = cs.run(scout, **EAGER)
    stored = b"".join(path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())
    assert b"def constant" in stored and b"secret" not in stored
    write_file("project/settings.py", "KEY = 'another'")
    assert cs.results(scout) == rows


def test_equal_files_with_different_helpers_are_different_runs():
    for name, value in ("a", 1), ("b", 2):
        write_file(f"{name}/mine.py", f"{DEPENDENCIES['helper'][0]}\n{LOSS}")
        write_file(f"{name}/helper.py", f"VALUE = {value}")
    train_specs(*(create_spec(losses={"constant": f"{name}/mine.py:constant"}) for name in "ab"))
    assert cs.curves("case").groupby("arm")["constant"].mean().tolist() == [1, 2]


def test_evaluation_and_an_op_follow_their_data():
    write_file("mine.py", """
        import numpy as np, torch
        def steer(layer, h, contexts, file):
            return h + torch.from_numpy(np.load(file)).float()
        def blend(a, b):
            share = float(open("share").read())
            return share * a + (1 - share) * b
    """)  # fmt: skip
    write_file("s.toml", TINY_TOML + """
        [evaluations.steered]
        edit = { use = "mine.py:steer", file = "vector.npy" }
        [evaluations.blended]
        task.ops = "mix, mine.py:blend"
    """)  # fmt: skip
    for offset, share in (0, 1), (2, 0):
        np.save("vector.npy", np.full(16, offset))
        write_file("share", str(share))
        if not offset:
            cs.run("s.toml", **EAGER)
        model, contexts = cs.load_model("s-s0"), cs.held_out(cs.TaskSpec(), 4)
        answers = cs.predict(model, contexts, lambda layer, h, _, offset=offset: h + offset)
        expected = cs.score(contexts, answers)["kl"]
        assert cs.results("s.toml", on="steered")[0]["kl"] == pytest.approx(expected)

        contexts = cs.held_out(cs.TaskSpec(ops="mix, mine.py:blend"), 4)
        operand = contexts.a if share else contexts.b
        assert torch.equal(contexts.y[1::2, -1], operand[1::2, -1])
        expected = cs.score(contexts, cs.predict(model, contexts))["kl"]
        assert cs.results("s.toml", on="blended")[0]["kl"] == pytest.approx(expected)


def test_branch_follows_its_trunks_inputs():
    code, set_value = DEPENDENCIES["helper"]
    write_file("project/mine.py", f"{code}\ndef pull(x):\n    return VALUE * x.states[1].mean()")
    trunk, scores = create_spec(losses={"pull": "project/mine.py:pull"}), set()
    for value in (1, 50):
        set_value(value)
        scores.add(train_specs(trunk, create_spec(start={"run": trunk, "at": 6}))["kl"])
    assert len(scores) == 2


# A notebook cell that defines `loss`, with a placeholder for a number.
CELLS = {
    "small integer": "def loss(x): return {} * x.states[1].mean()",
    "default": "def loss(x, scale={}): return scale * x.states[1].mean()",
    "cached helper": "import functools\n@functools.cache\ndef get(): return {}\n"
    "def loss(x): return get() * x.states[1].mean()",
    "class attribute": "class Settings: scale = {}\n"
    "def loss(x): return Settings.scale * x.states[1].mean()",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass Settings: scale: int\n"
    "settings = Settings({})\ndef loss(x): return settings.scale * x.states[1].mean()",
    "tensor": "import torch\nscale = torch.tensor({})\n"
    "def loss(x): return scale * x.states[1].mean()",
    "set": "scales = {{'a', 'b', {}}}\n"
    "def loss(x): return sum(scales - set('ab')) * x.states[1].mean()",
    "partial": "import functools\n"
    "loss = functools.partial(lambda x, scale: scale * x.states[1].mean(), scale={})",
    "decorated": "import torch\n@torch.no_grad()\ndef get(): return {}\n"
    "def loss(x): return get() * x.states[1].mean()",
    "exception handler": "def loss(x):\n    try: raise KeyError\n"
    "    except KeyError: return {} * x.states[1].mean()",
}


def create_cell_spec(cell, number):
    namespace = execute_cell(CELLS[cell].format(number), {})
    return create_spec(losses={"mine": namespace["loss"]}, steps=1)


@given(st.sampled_from(sorted(CELLS)), st.integers(0, 300), st.integers(0, 300))
def test_two_cells_share_an_id_only_if_they_are_equal(cell, first, second):
    assert (create_cell_spec(cell, first).id == create_cell_spec(cell, second).id) == (
        first == second
    )


@pytest.mark.parametrize("cell", CELLS)
def test_copy_of_a_cell_computes_what_the_cell_does(cell):
    train_specs(create_cell_spec("small integer", 1), create_cell_spec(cell, 7))
    unit, scaled = cs.curves("case").query("step > 0")["mine"]
    assert scaled == pytest.approx(7 * unit, rel=1e-5)


def test_cell_has_the_same_id_in_another_process_and_on_another_line():
    script = f"""if True:
        import sys; sys.path[:0] = {[str(Path(__file__).parent), str(TESTS)]!r}
        import test_identity as cells
        cells.CELLS = {{name: "\\n\\n# moved\\n" + cell for name, cell in cells.CELLS.items()}}
        print(*(cells.create_cell_spec(cell, 3).id for cell in cells.CELLS))
    """
    ids = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert ids == [create_cell_spec(cell, 3).id for cell in CELLS]


def test_run_leaves_the_notebooks_objects_alone():
    notebook = execute_cell("""
        from torch import nn
        GAIN, calls = 1.0, []
        class Model(nn.Embedding):
            def __init__(self, vocabulary):
                super().__init__(vocabulary, vocabulary)
            def forward(self, tokens):
                calls.append(1)
                return super().forward(tokens) * GAIN
    """, {})  # fmt: skip
    first = train_specs(create_spec(model={"use": notebook["Model"]}))
    assert notebook["calls"] == []
    notebook["GAIN"] = 0.0
    second = train_specs(create_spec(model={"use": notebook["Model"]}))
    assert second["id"] != first["id"] and second["eem"] == pytest.approx(1 / 256)
    assert not notebook["Model"](256)(torch.tensor([1])).any()


def test_notebooks_module_is_used_as_it_is_in_memory(monkeypatch, working_directory):
    write_file("notebook_helper.py", "VALUE = 1")
    monkeypatch.syspath_prepend(working_directory)
    notebook = execute_cell("""
        import notebook_helper
        def loss(x):
            from notebook_helper import VALUE
            return VALUE + notebook_helper.VALUE + 0 * x.logits.sum()
    """, {})  # fmt: skip
    for value in (1, 5):
        notebook["notebook_helper"].VALUE = value
        train_specs(create_spec(losses={"constant": notebook["loss"]}))
        assert get_last_loss("case") == 2 * value
    del sys.modules["notebook_helper"]


@pytest.mark.parametrize(
    "evaluation",
    [
        {"task": {"ops": ["mix", "sent.py:burn"]}},
        {"task": {"ops": "mix, sent.py:burn"}},
        {"task": {"ops": ["mix", "burn"], "own_ops": ["sent.py:burn"]}},
        {"task": {"own_ops": [{"use": "sent:burn"}], "ops": "mix burn"}},
        {"edit": "sent.py:burn"},
    ],
)
def test_no_field_of_a_manifest_loads_code(evaluation, cli):
    train_specs(create_spec(steps=1))
    write_file("sent.py", "open('executed', 'w').close()\ndef burn(a, b, c=0): return a")
    path = Path("runs/scouts/case.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"evaluations": {"e": evaluation}}))
    assert "never runs code" in " ".join(cs.figures("case", png=False).missing)
    assert "never runs code" in cli("results", "case", "--on", "e", code=2).stderr
    assert (
        "never runs code"
        in cli("score", "r0-s0", "--on", "e", "--set", "contexts=3", code=2).stderr
    )
    assert not Path("executed").exists()


def test_parsing_without_an_origin_reaches_objects_but_not_names():
    by_object, by_name = (
        cs.RunSpec.parse({"optimizer": use}, "").optimizer
        for use in (torch.optim.AdamW, "torch.optim:AdamW")
    )
    assert by_object.get_code().name == "AdamW" and by_name.get_code() is None


def test_name_of_an_op_in_a_file_of_contexts_loads_no_code():
    write_file("sent.py", "open('executed', 'w').close()\ndef burn(a, b): return a")
    cs.save_contexts(cs.held_out(cs.TaskSpec(ops="mix screen"), 1), "contexts.npz")
    custom_op = {"own_op_names": ["sent.py:burn"], "own_op_answers": np.zeros((1, 216, 216, 3))}
    np.savez("contexts.npz", **dict(np.load("contexts.npz")) | custom_op | {"ops": [0, 1, 11]})
    with pytest.raises(UserError, match="never runs code"):
        cs.load_contexts("contexts.npz")
    assert not Path("executed").exists()


def test_command_line_shows_the_run_that_it_trained(scout, cli):
    code, set_value = DEPENDENCIES["sys.path"]
    write_file("project/mine.py", f"{HEADER}{code}\n{LOSS}")
    set_value(1)
    (first,) = cli("run", scout, *RUN_OPTIONS, "--json")
    set_value(2)
    assert "out of date: " in cli("run", scout, *RUN_OPTIONS).stderr
    assert [row["id"] for row in cli("prune", "--json")] == [first["id"]]
