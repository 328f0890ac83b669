"""A user's own loss, model, optimizer and op, from a file or from a notebook."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import colorscout as cs
from colorscout import UserError
from colorscout.model.runtime import Runtime
from colorscout.tasks.color.tokens import Lines
from colorscout.training.backends.eager import EagerBackend
from colorscout.training.backends.split_gradients import compute_split_gradients
from colorscout.training.backends.thread_pool import ThreadPool
from colorscout.training.loop import create_backend
from colorscout.training.trainer import Trainer
from helpers.components import COMPONENT_ARMS, COMPONENT_SOURCE
from helpers.processes import run_script
from helpers.specs import IN_PROCESS, RUN_OPTIONS, TINY, create_tiny_spec, read_weight_file

LABELS = [f"{arm}-s0" for arm in ("loss", "model", "optimizer", "library", "op")]


@pytest.fixture
def component_file(tmp_path):
    (tmp_path / "helper.py").write_text("POWER = 2\n")
    (tmp_path / "own.py").write_text(COMPONENT_SOURCE)
    return tmp_path / "own.py"


def test_each_kind_trains_alike_here_in_workers_and_after_a_pause(
    component_file, scout_file, tmp_path
):
    scout, stores = scout_file(COMPONENT_ARMS), [tmp_path / name for name in ("here", "workers")]
    assert [row["label"] for row in cs.run(scout, stores[0], **IN_PROCESS)] == LABELS
    assert cs.run(scout, stores[1], until=5, **IN_PROCESS) == []
    cs.run(scout, stores[1], **IN_PROCESS | {"jobs": 2})
    for label in LABELS:
        assert read_weight_file(stores[0], label) == read_weight_file(stores[1], label), label

    net = cs.load_model(f"{scout}/model-s0", stores[0])
    assert net.rnn.hidden_size == 12 and net.table.weight.norm(dim=1).min() > 1.5  # no sphere
    assert list(cs.Store(stores[0]).find("op-s0").read_scores()["by_op"]) == ["mix", "left"]
    assert cs.compare("loss-s0", "model-s0", stores[0])["kl"]["difference"] != 0


def test_predictive_includes_custom_op(component_file):
    task = cs.TaskSpec(ops=[{"use": f"{component_file}:left"}], replacement=0, uniform_noise=0)
    contexts = cs.held_out(task, 50)
    assert torch.equal(contexts.y, contexts.a)
    assert torch.equal(cs.predictive(task, contexts).argmax(1), contexts.a[:, -1])


def test_id_depends_on_code_but_not_comments_or_path(component_file, scout_file, tmp_path):
    def get_id(scout):
        return cs.run(cs.load_scout(scout).only("loss"), tmp_path, **IN_PROCESS)[0]["id"]

    first = get_id(scout := scout_file(COMPONENT_ARMS))
    component_file.write_text(
        "# A note.\n" + COMPONENT_SOURCE.replace("Keep a layer", "Hold a layer")
    )
    (moved := tmp_path / "moved").mkdir()
    for path in (component_file, scout, tmp_path / "helper.py"):
        shutil.copy(path, moved)
    assert get_id(scout) == get_id(moved / scout.name) == first

    component_file.write_text(COMPONENT_SOURCE.replace(".mean()", ".sum()"))
    (moved / "helper.py").write_text("POWER = 4\n")
    assert len({first, get_id(scout), get_id(moved / scout.name)}) == 3


def test_edited_code_is_what_runs_next_in_the_same_process(component_file, scout_file, tmp_path):
    scout, means = scout_file("losses.axis = { use = 'own.py:axis', layer = 0 }"), []
    for power in (2, 0):
        (tmp_path / "helper.py").write_text(f"POWER = {power}\n")
        assert not means or cs.results(scout, tmp_path) == []
        cs.run(scout, tmp_path, **IN_PROCESS)
        means.append(cs.curves(scout, tmp_path)["axis"].mean())
    assert means == [pytest.approx(1 / 16, abs=0.03), 1]


def test_loss_of_weight_zero_is_no_loss(component_file):
    assert (
        create_tiny_spec(losses={"axis": {"use": f"{component_file}:axis", "weight": 0}}).id
        == create_tiny_spec(bare_until=False).id
    )


def test_sheet_drives_seven_losses_and_their_arguments(component_file, scout_file, tmp_path):
    names = [f"term{n}" for n in range(7)]
    head = ",".join(f"{name}::linear" for name in [*names, "term0.shift"])
    (tmp_path / "s.csv").write_text(f"STEP,lr,{head}\n0,1{',0' * 8}\n12,1{',1' * 7},24\n")
    losses = "".join(f"losses.{name} = {{ use = 'own.py:axis', weight = 6 }}\n" for name in names)
    cs.run(scout := scout_file(f"schedule = 's.csv'\n{losses}"), tmp_path, **IN_PROCESS)
    curve = cs.curves(scout, tmp_path)
    # Step 0 shows update 0. The last update before each later point is number 2, 5, 8 or 11.
    assert list(curve["term6.weight"]) == pytest.approx([0, 1, 2.5, 4, 5.5])
    assert list(curve["term0.shift"]) == pytest.approx([0, 4, 10, 16, 22])
    assert 17**2 < curve["term0"].iloc[-1] < 23**2  # shifts of 18 to 22, from a unit vector


def test_loss_input_contains_op_and_posterior():
    seen = []
    step = Trainer(
        create_tiny_spec(losses={"spy": lambda x: x.logits.sum() * 0}, op_weights=False), Runtime()
    )
    step.objective.auxiliary_losses[0].function = lambda x: seen.append(x) or 0
    step.schedule["replacement"].fill_(0.3)
    EagerBackend(step).step()
    (x,) = seen
    assert [h.shape for h in x.states] == [(8, 22, 16)] * 3
    assert x.where("query.equals")[0].nonzero().tolist() == [[21]]
    assert x.where("example.answer")[0].nonzero().flatten().tolist() == [4, 10, 16]
    assert (x.op == x.op[:, :1]).all() and (x.random == x.random[:, :1]).all()
    assert len(set(x.random[:, 0].tolist())) == 8
    lines = Lines(x.tokens[:, 0::6], x.tokens[:, 2::6], x.tokens[:, [4, 10, 16, 0]])
    expected = cs.posterior(cs.TaskSpec(), lines).float()  # which never reads the last answer
    torch.testing.assert_close(x.posterior[:, -1], expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(x.posterior[:, 3], torch.full((8, 11), 1 / 11))


def test_loss_sees_the_whole_batch_however_many_threads_share_it():
    def compute_variance(x):  # the mean of two halves' variances is not the variance
        return 100 * x.states[1][:, -1, 0].var()

    actual = []
    for threads in (1, 2):
        step = Trainer(create_tiny_spec(losses={"spread": compute_variance}), Runtime())
        values, parts = compute_split_gradients(
            step.objective,
            step.draw_batch(),
            step.batches.selections[False],
            Runtime(),
            ThreadPool(threads),
        )
        actual.append([values, *(sum(part[w] for part in parts) for w in step.model.parameters())])
    torch.testing.assert_close(*actual, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(x):\n    return x.states[9].mean()", r"bad.py, line 2: IndexError"),
        ("import no_such_thing\ndef f(x): ...", r"bad.py, line 1: ModuleNotFoundError"),
        ("def f(x):\n    return x.states[0]", r"bad.py, line 1\) gave the shape \(8, 22, 16\)"),
        ("def f(x):\n    return x.where('comma').sum()", r"bad.py, line 2: .*'comma'"),
    ],
)
def test_component_error_reports_line_and_other_runs_finish(scout_file, tmp_path, code, message):
    (tmp_path / "bad.py").write_text(code)
    scout = scout_file("[[arms]]\nname = 'bad'\nlosses.f = 'bad.py:f'\n[[arms]]\nname = 'good'")
    events = []
    with pytest.raises(UserError, match=message):
        cs.run(scout, tmp_path, report=events.append, **IN_PROCESS)
    kinds = [event.kind for event in events]
    assert kinds.index("error") < kinds.index("started")
    assert [row["label"] for row in cs.results(scout, tmp_path)] == ["good-s0"]


def test_edit_unsupported_by_one_model_applies_to_others(component_file, scout_file, tmp_path):
    scout = scout_file(
        COMPONENT_ARMS + "[evaluations.e]\nedit = { use = 'project_out', direction = 0 }"
    )
    with pytest.raises(
        UserError, match=r"^model-s0 is unfinished: an evaluation failed: Net.*NGPT takes it$"
    ):
        cs.run(scout, tmp_path, **IN_PROCESS)
    report = cs.figures(scout, tmp_path, png=False)
    assert len(report.page.with_name("evaluations.csv").read_text().splitlines()) == 1 + 4
    assert [line.partition(":")[0] for line in report.missing] == [
        "model is not scored under the evaluation e"
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "losses.axis = { use = 'own.py:axis', layr = 0 }",
            "no argument 'layr'; did you mean 'layer'",
        ),
        (
            "optimizer = { use = 'muon', momentun = 0.9 }",
            "no argument 'momentun'; did you mean 'momentum'",
        ),
    ],
)
def test_misspelt_argument_is_refused_before_training(
    component_file, scout_file, tmp_path, steps_taken, setting, message
):
    with pytest.raises(UserError, match=message):
        cs.run(scout_file(setting), tmp_path, **IN_PROCESS)
    assert not steps_taken and not any(cs.Store(tmp_path).iter_runs())


def test_reading_a_store_runs_none_of_its_code(component_file, scout_file, cli, tmp_path):
    component_file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n" + COMPONENT_SOURCE)
    cli("run", scout_file(COMPONENT_ARMS), *RUN_OPTIONS)
    assert len(list(Path("runs").rglob("code-*.py"))) >= 4
    for path in ("ran", "own.py", "tiny.toml"):
        Path(path).unlink()
    reader = """if True:
        import colorscout as cs
        assert len(cs.results("tiny", draw="validation")) == 5 and cs.figures("tiny", png=False)
        cs.load_model("loss-s0"), cs.load_model("op-s0"), cs.compare("loss-s0", "model-s0")
        cs.load_model("model-s0")
    """
    _, errors = run_script(reader)
    assert "needs the model own.py:Net, and reading a store never runs code" in errors
    assert not Path("ran").exists()


def test_notebooks_function_reaches_workers_and_its_variables_count(tmp_path):
    notebook = f"""if True:
        import colorscout as cs
        def loss(x):
            return SCALE + 0 * x.logits.sum()
        runs = []
        for SCALE in (2.0, 3.0):
            runs.append(cs.ScoutRun(f"by{{SCALE}}", cs.RunSpec(**{TINY}, losses={{"mine": loss}})))
        cs.run(scout := cs.Scout("cell", tuple(runs)), jobs=2, device="cpu")
        print(cs.curves(scout).groupby("arm")["mine"].mean().tolist())
    """
    actual = subprocess.check_output([sys.executable, "-c", notebook], cwd=tmp_path, text=True)
    assert actual.strip() == "[2.0, 3.0]"


def test_loss_is_compiled_once_or_else_runs_eagerly_and_reports_it(component_file):
    def branch_on_data(x):
        return x.states[1].mean() if x.logits.sum().item() > 0 else x.states[0].mean()

    def take_step(loss, **settings):
        model = {"width": 16, "depth": 1, "heads": 2}
        step = create_backend(
            create_tiny_spec(model=model, losses={"mine": loss}, **settings), runtime
        )
        step.step()
        assert step.runtime.compiled and step.trainer.losses[2, 0] != 0
        return step

    with (runtime := Runtime(compiled=True)).apply_torch_settings():
        assert take_step(f"{component_file}:axis").fallbacks == []
        (counters := torch._dynamo.utils.counters).clear()
        heavier = {"use": f"{component_file}:axis", "weight": 7}
        assert take_step(heavier, steps=99, lr=0.1, schedule="cosine").fallbacks == []
        # Only the new copy of the loss is traced, and its compiled code is in the cache.
        assert (
            counters["stats"]["unique_graphs"]
            == counters["aot_autograd"]["autograd_cache_hit"]
            == 1
        )
        assert "the loss mine runs eagerly" in take_step(branch_on_data).fallbacks[0]
