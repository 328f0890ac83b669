"""What is particular to a GPU. The tests that need one are skipped without it."""

from dataclasses import replace

import pytest
import torch

import colorscout as cs
from colorscout import UserError
from colorscout.components.binding import Behavior, Binding
from colorscout.launch import bench_gpu
from colorscout.launch.local import create_worker_environments
from colorscout.launch.remote import compile_cache
from colorscout.model.devices import find_cuda_problem
from colorscout.model.runtime import Runtime
from colorscout.training.backends import cuda_graph
from colorscout.training.loop import create_backend, train_until
from colorscout.training.trainer import Trainer
from helpers.specs import IN_PROCESS, create_tiny_spec
from helpers.training import PLAIN, RECIPES, TUNED, assert_same_training, train_spec

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
BRANCHES = """seeds = [0, 1]
[[arms]]
name = "trunk"
[[arms]]
name = "branch"
round = 2
start = { run = "trunk-s{seed}", at = 5 }
"""


def test_bench_refuses_step_that_differs_from_cpu(monkeypatch):
    def create_stuck_backend(spec, runtime):
        step = create_backend(spec, PLAIN)
        step.trainer.schedule["lr"] *= not runtime.compiled
        return step

    assert bench_gpu.measure_error_against_cpu(create_tiny_spec(), PLAIN) == 0
    monkeypatch.setattr(bench_gpu, "create_backend", create_stuck_backend)
    with pytest.raises(UserError, match="differ from the CPU's"):
        bench_gpu.measure_error_against_cpu(create_tiny_spec(), TUNED)


def fail_to_compile(*_, **__):
    def raise_error(*_, **__):
        raise RuntimeError("no compiler")

    return raise_error


def penalize_axis(x):
    return x.states[1][..., 0].square().mean()


def create_step_as_if_on_a_gpu(spec, monkeypatch):
    """Without a compiler. Returns the step, and the functions that it recorded as graphs."""
    recorded = []
    monkeypatch.setattr(torch, "compile", fail_to_compile)
    monkeypatch.setattr(cuda_graph, "record_graph", lambda run: recorded.append(run) or run)
    monkeypatch.setattr(torch.cuda, "get_rng_state", torch.get_rng_state)
    return cuda_graph.CudaGraphBackend(Trainer(spec, TUNED)), recorded


@pytest.mark.parametrize("settings", [{}, {"losses": {"axis": penalize_axis}}])
def test_step_that_cannot_be_compiled_is_still_captured(monkeypatch, settings):
    step, recorded = create_step_as_if_on_a_gpu(spec := create_tiny_spec(**settings), monkeypatch)
    assert step.is_captured and len(recorded) == (1 if settings else 2)
    train_until(step, step.trainer.initial_state, spec.steps)
    assert_same_training(spec, step.trainer, train_spec(spec, PLAIN), tolerance=1e-4)


def test_loss_whose_python_code_must_run_is_never_captured(monkeypatch):
    binding = Binding("id", behavior=Behavior(eager_components=("losses.axis",)))
    spec = create_tiny_spec(losses={"axis": penalize_axis}).copy_unvalidated(binding=binding)
    step, recorded = create_step_as_if_on_a_gpu(spec, monkeypatch)
    assert not recorded and "losses.axis must run at every step" in step.fallbacks[-1]


@pytest.mark.parametrize(
    ("visible", "expected"), [("", ["0", "1", "0"]), ("5, 3", ["5", "3", "5"])]
)
def test_each_gpu_gets_a_worker(monkeypatch, visible, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    environments = create_worker_environments("cuda", 3)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == expected


def test_auto_uses_the_cpu_if_no_kernel_runs_on_the_gpu(monkeypatch, request):
    def raise_error(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_error)
    find_cuda_problem.cache_clear()
    request.addfinalizer(find_cuda_problem.cache_clear)
    with pytest.warns(UserWarning, match="using the CPU, as .*no kernel image"):
        assert Runtime.from_options().device == "cpu"
    with pytest.raises(UserError, match="no kernel image"):
        Runtime.from_options("cuda")


def test_reused_container_saves_all_that_it_has_compiled(monkeypatch, tmp_path):
    batches, loaded = iter([b"shared kernels", b"later kernels"]), []
    monkeypatch.setattr(compile_cache, "_container_artifacts", {})
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (next(batches), None))
    monkeypatch.setattr(
        torch.compiler, "load_cache_artifacts", lambda data: loaded.append(data) or 1
    )
    for spec in create_tiny_spec(), create_tiny_spec(batch=4):
        compile_cache.CompileCache(tmp_path, spec, "L4").save_artifacts()
    assert compile_cache.CompileCache(tmp_path, create_tiny_spec(batch=4), "L4").load_artifacts()
    assert sorted(loaded) == [b"later kernels", b"shared kernels"]


@needs_gpu
@pytest.mark.parametrize(
    "settings", [{}, {"recipe": "reference"}, {"losses": {"a": penalize_axis}}]
)
def test_graph_of_an_eager_step_agrees_with_the_cpu(monkeypatch, settings):
    monkeypatch.setattr(torch, "compile", fail_to_compile)
    spec, runtime = create_tiny_spec(**settings), replace(TUNED, device="cuda")
    with runtime.apply_torch_settings():
        step = create_backend(spec, runtime)
        train_until(step, step.trainer.initial_state, spec.steps)
    assert step.is_captured, step.fallbacks
    assert_same_training(spec, step.trainer, train_spec(spec, PLAIN), tolerance=0.02)


@needs_gpu
@RECIPES
def test_cuda_graph_agrees_with_the_cpu_also_after_a_resume(recipe):
    spec, graphed = create_tiny_spec(recipe=recipe), replace(TUNED, device="cuda")
    plain = train_spec(spec, PLAIN)
    step = train_spec(spec, graphed)
    assert_same_training(spec, step, plain, tolerance=0.02)
    resumed = train_spec(spec, graphed, start=train_spec(spec, PLAIN, steps=5).state_dict())
    torch.testing.assert_close(resumed.losses[:, 5:].cpu(), plain.losses[:, 5:], rtol=2e-3, atol=0)


@needs_gpu
def test_cuda_graph_reads_rate_and_never_synchronizes():
    backend = create_backend(create_tiny_spec(), Runtime.from_options("cuda"))
    train_until(backend, (step := backend.trainer).initial_state, 3)
    assert backend.is_captured, backend.fallbacks
    step.schedule["lr"].zero_()
    before = step.state_dict()
    torch.cuda.set_sync_debug_mode("error")
    try:
        backend.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.step_tensor == 4
    torch.testing.assert_close(step.state_dict().weights, before.weights)


@needs_gpu
def test_scout_with_branches_agrees_with_the_cpu(scout_file, tmp_path):
    scout = scout_file(BRANCHES)
    actual, expected = (
        [row["kl"] for row in cs.run(scout, tmp_path / way["device"], precision="float32", **way)]
        for way in ({"device": "cuda", "compiled": True}, IN_PROCESS)
    )
    assert actual == pytest.approx(expected, abs=0.005)
