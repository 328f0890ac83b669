import math
import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

import colorscout as cs
from colorscout.cli import main
from colorscout.config.dopesheet_csv import parse_dopesheet
from colorscout.store.migration import compute_legacy_id
from helpers.paths import ROOT
from helpers.specs import RUN_OPTIONS, TINY_TOML

DOCS = ROOT / "docs"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def read_commands(page):
    lines = "".join(read_code_blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("colorscout")]


@pytest.fixture
def checkout(cli):
    shutil.copytree(DOCS.parent / "results", "results")


def test_tutorial_runs(cli, checkout):
    *code, losses = read_code_blocks("tutorial.md", "python")
    exec("\n".join(code), names := {})
    assert names["scores"]["gap"] == pytest.approx(0.02, abs=0.005)
    assert names["scores"]["kl"] == pytest.approx(0.12, abs=0.01)
    r2 = names["probes"].set_index(["layer", "position"])["r2"]
    assert r2[2, 21] < 0.01 < 0.3 < r2[2, 16] and r2[3, 21] == pytest.approx(0.64, abs=0.01)
    effects = names["patches"].set_index(["layer", "position"])["effect"]
    cells = [effects[2, 4], effects[3, 4], effects[2, 21], effects[3, 21]]
    assert cells == pytest.approx([0.2, 0, 0, 0.7], abs=0.05)
    assert max(names["score_patched_heads"]([head])["eem"] for head in range(8)) < 0.12
    assert names["patched"]["eem"] == pytest.approx(0.4, abs=0.05)

    Path("losses.py").write_text(losses)
    scout = read_code_blocks("tutorial.md", "toml")[0]
    Path("mine.toml").write_text(scout.replace("[defaults]", TINY_TOML).replace("steps = 4000", ""))
    for name, *arguments in read_commands("tutorial.md"):
        cli(name, *arguments, *{"run": RUN_OPTIONS, "figures": ["--no-png"]}.get(name, ()))
    anti = cs.curves("mine.toml").query("arm == 'anchored'").groupby("step")["anti"].mean()
    assert anti[12] < anti[3]


def test_extending_examples_run(cli):
    Path("mine.py").write_text("\n\n".join(read_code_blocks("extending.md", "python")))
    edit = "[evaluations.e]\nedit = { use = 'mine.py:scale', by = 2 }"
    Path("mine.toml").write_text("\n".join([*read_code_blocks("extending.md", "toml"), edit]))
    rows = cli(*read_commands("extending.md")[0], "--only", "[!g]*", *RUN_OPTIONS, "--json")
    assert [row["arm"] for row in rows] == [
        "loss-0",
        "loss-0.5",
        "head",
        "routed",
        "signs",
        "adamw",
        "burn",
    ]
    Path("mine.toml").write_text("\n".join(read_code_blocks("extending.md", "toml")))
    assert len(cli(*read_commands("extending.md")[0], *RUN_OPTIONS, "--json")) == 8


def test_hook_examples_run(cli, checkout):
    exec("\n".join(read_code_blocks("hooks.md", "python")), names := {})
    assert [len(names[table]) for table in ("table", "patches", "heads")] == [44, 110, 32]
    cli(*read_commands("hooks.md")[0])
    Path("mine.py").write_text("\n\n".join(read_code_blocks("extending.md", "python")))
    Path("s.toml").write_text(TINY_TOML + read_code_blocks("hooks.md", "toml")[0])
    assert (
        cli("run", "s.toml", "--set", "model.depth=3", *RUN_OPTIONS, "--json")[0]["arm"] == "routed"
    )


def test_evaluation_examples_run(cli):
    Path("noise.toml").write_text(TINY_TOML + read_code_blocks("comparing.md", "toml")[0])
    for name, *arguments in read_commands("comparing.md")[:4]:
        cli(name, *arguments, *RUN_OPTIONS * (name == "run"))
    files = {path.stem for path in Path("runs/reports/noise").glob("*.csv")}
    assert {"sweep-task-replacement", "evaluation-task-examples"} <= files


def test_branch_and_screening_examples_load(tmp_path):
    (tmp_path / "s.toml").write_text("".join(read_code_blocks("branches.md", "toml")))
    _, branch, *_, screened = cs.load_scout(tmp_path / "s.toml").runs
    assert branch.spec.first_step == 4420 and screened.screen.keep == 0.5


@pytest.mark.parametrize("page", ["../README.md", *sorted(p.name for p in DOCS.glob("*.md"))])
def test_commands_parse_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("X.npz", "P.npy"):
        Path(name).touch()
    for name, *arguments in read_commands(page):
        main.commands[name].make_context(name, arguments)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (DOCS / page).read_text()):
        path = (DOCS / page).parent / (target or Path(page).name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_measurement_and_proctor_examples_run():
    exec(
        "\n".join(
            read_code_blocks("architecture.md", "python") + read_code_blocks("proctor.md", "python")
        ),
        names := {},
    )
    assert len(names["table"]) == 11 and names["table"]["top_mass"].between(0, 1).all()


def test_transplant_and_proctor_scouts_load(tmp_path):
    (tmp_path / "s.toml").write_text(
        read_code_blocks("proctor.md", "toml")[0] + read_code_blocks("comparing.md", "toml")[1]
    )
    donor, first, *_ = cs.load_scout(tmp_path / "s.toml").runs
    assert (first.label, first.spec.donor, first.spec.proctor) == (
        "from-real-s10-s0",
        donor.spec,
        1,
    )


def test_upgrade_step_gives_the_old_id():
    settings = tomllib.loads(read_code_blocks("../CHANGELOG.md", "toml")[-1])
    assert (
        compute_legacy_id(cs.RunSpec(**settings, evaluation={"records": 20})) == "30d5e00c297c7ff2"
    )


def test_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(read_code_blocks("python.md", "python")), {})
    assert [row["label"] for row in cs.results("optimizers")] == ["muon-s0", "adam-s0"]


def test_analysis_example_runs_and_every_measurement_is_documented():
    exec(read_code_blocks("measurements.md", "python")[0], names := {})
    page = (DOCS / "measurements.md").read_text()
    assert [name for name in names["tables"] if f"`{name}`" not in page] == []


def test_scout_example_loads(tmp_path):
    (tmp_path / "s.toml").write_text(read_code_blocks("scouts.md", "toml")[0])
    assert "sweep-0.00316-s1" in [run.label for run in cs.load_scout(tmp_path / "s.toml").runs]


def test_dopesheet_example_loads():
    sheet = parse_dopesheet(read_code_blocks("dopesheets.md", "csv")[0])
    assert cs.RunSpec(schedule=sheet).build_schedule_tables()["replacement"][[0, -1]].tolist() == [
        0,
        0.3,
    ]


def test_reference_is_current_and_has_every_setting():
    page = (DOCS / "reference.md").read_text()
    expected = runpy.run_path(str(DOCS / "generate_reference.py"))["render_reference"]()
    assert page == expected, "run `make docs`"
    names = set(cs.RunSpec.list_setting_names()) - {"task.own_ops", "evaluation"}
    assert [name for name in names if f"- `{name}`" not in page] == []
    assert "- `steps` (5200; reference: 105600; other tasks: 1000)" in page


def test_task_example(cli):
    task, usage = read_code_blocks("tasks.md", "python")
    Path("modular.py").write_text(task)
    Path("s.toml").write_text(
        read_code_blocks("tasks.md", "toml")[0].replace("[defaults]", TINY_TOML)
    )
    cli("run", "s.toml", *RUN_OPTIONS)
    scores = cli("score", "s-s0", "--on", "longer", "--json")
    assert scores["scored_positions"] == list(range(1, 20, 2))
    assert scores["by_position"]["bayes_loss"][1] == pytest.approx(math.log(5))
    exec(task + usage, names := {"__name__": "__main__"})
    assert names["scores"]["loss"] > names["scores"]["bayes_loss"]
