"""Input past the limits is refused before it is allocated, and a user's text stays text."""

import io
import pickle
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import colorscout as cs
from colorscout import UserError
from colorscout.config.dopesheet_csv import parse_dopesheet
from helpers.specs import TINY_TOML

TOO_LARGE = {
    "model = { width = 2048, depth = 64 }": "3,221,225,472 parameters is past the limit",
    "batch = 65536\nmodel.width = 512": "GB, past the limit",
    "batch = 1024\ntask.examples = 256": "GB, past the limit",
    "steps = 10_000_000_000": "less than or equal to 5000000",
    f"seeds = {[*range(20_000)]}": "20,000 runs is past the limit",
    f"x = {'[' * 5000}{']' * 5000}": "nested too deeply",
    f"{'x.' * 2000}x = 1": "nested too deeply",
    "#" * 10_000_001: "larger than the limit",
    '[[arms]]\nname = "\\u001b[2J"': "no control characters",
}


@pytest.mark.parametrize(("text", "message"), TOO_LARGE.items(), ids=lambda text: text[:30])
def test_scout_past_a_limit_is_refused_in_little_memory(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(f"[defaults]\n{text}")
    ended = subprocess.run(
        [sys.executable, "-m", "colorscout", "run", "s.toml"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9)),
        env={"OPENBLAS_NUM_THREADS": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 2 and message in ended.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["s.toml"]


def test_sheet_past_a_limit_is_refused():
    def create_wide_sheet(count):
        return "STEP," + ",".join(f"x{n}" for n in range(count)) + "\n0" + ",1" * count

    for text in create_wide_sheet(101), "STEP,lr\n" + "0,1\n" * 100_001:
        with pytest.raises(UserError, match="at most 100,000 rows and 100 columns"):
            parse_dopesheet(text)
    with pytest.raises(UserError, match="past the limit"):
        parse_dopesheet(create_wide_sheet(50)).values(5_000_000)


def test_array_that_claims_to_be_huge_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<i8", "fortran_order": False, "shape": (10**14, 4)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("a.npy", header.getvalue())
    (tmp_path / "p.npy").write_bytes(header.getvalue())
    for load, name in (cs.load_contexts, "x.npz"), (cs.load_answers, "p.npy"):
        with pytest.raises(UserError, match=r"not an \.np. file"):
            load(tmp_path / name)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_nothing_is_unpickled(cli, scout_file):
    cs.run(scout_file(), jobs=1)
    run, trap = cs.Store().find("tiny-s0"), np.array([Trap()])
    cli("sample", "-n", 1, "--out", "x.npz")
    np.savez("trap.npz", a=trap)
    np.save("trap.npy", trap)
    np.savez(run.directory / "replies-test.npz", format=1, eem=trap)
    run.get_weights_path().write_bytes(pickle.dumps(trap))
    cli("ceiling", "--contexts", "trap.npz", code=2)
    cli("score", "--contexts", "x.npz", "--answers", "trap.npy", code=2)
    cli("compare", "tiny-s0", "tiny-s0", code=2)
    cli("score", "tiny-s0", "--recompute", code=2)
    assert not Path("sprung").exists()
    np.load("trap.npy", allow_pickle=True)
    assert Path("sprung").exists()


@pytest.mark.parametrize("name", ["[red]x[/] :smile: [/b]", "../../up", "=1+1</script><b>"])
def test_name_is_shown_as_typed_and_stays_in_the_store(cli, tmp_path, name):
    report = f"[report]\ncompare = [['{name}', '{name}'], ['{name}-s0', '{name}-s0']]"
    Path("s.toml").write_text(f"title = '{name}'\n{TINY_TOML}{report}\n[[arms]]\nname = '{name}'")
    store = "--store", "deep/er/runs"
    assert f"{name}-s0: training" in cli("run", "s.toml", "--no-png", *store).stderr
    for arguments in ["plan", "s.toml"], ["results", "s"], ["compare", name, name]:
        assert name in cli(*arguments, *store).stdout
    outside = {p.name for p in tmp_path.rglob("*") if "runs" not in p.relative_to(tmp_path).parts}
    assert outside == {"s.toml", "deep", "er"}
    directory = Path(store[1], "reports", "s")
    assert "</script><b>" not in (directory / "index.html").read_text()
    assert (directory / "over-seeds.csv").read_text().splitlines()[1][0] != "="
