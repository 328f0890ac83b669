import importlib
import itertools
import pickle
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import colorscout as cs
from colorscout import UserError
from colorscout.model.compiler import disable_dynamo_lru_cache, patch_compiler_config
from colorscout.model.runtime import Runtime
from colorscout.training.backends import cuda_graph
from colorscout.training.backends.cpu_threads import _choose_thread_count
from colorscout.training.backends.eager import EagerBackend
from colorscout.training.backends.precompile import start_precompiler
from colorscout.training.backends.thread_pool import ThreadPool
from colorscout.training.loop import MetricsLogger, create_backend, train_until
from colorscout.training.trainer import Trainer
from helpers.specs import create_tiny_spec
from helpers.training import PLAIN, RECIPES, TUNED, OperationTrace, assert_same_training, train_spec

SWITCHES = {
    "data": ["fresh", "corpus"],
    "rows": ["lines", "crops"],
    "loss": ["answers", "all"],
    "targets": ["predictive", "exact", "sampled"],
}
# An optimizer sees only the gradients, so each set of switches needs only one of them.
OPTIMIZERS = ["mixed-muon", "muon", "adam"]
COMBINATIONS = pytest.mark.parametrize(
    "switches",
    [
        dict(zip(SWITCHES, values, strict=True), optimizer=OPTIMIZERS[(index + index // 3) % 3])
        for index, values in enumerate(itertools.product(*SWITCHES.values()))
    ],
    ids=lambda switches: "-".join(switches.values()),
)


def create_cheap_spec(recipe):
    """Only the fast recipe needs two blocks, as its last one runs at fewer positions."""
    model = {"width": 16, "depth": 2 if recipe == "fast" else 1, "heads": 2}
    return create_tiny_spec(recipe=recipe, model=model)


@RECIPES
def test_compiled_step_matches_eager_resumes_and_never_recompiles(recipe):
    """Three checks in one test, so that only one process compiles the step."""
    spec = create_cheap_spec(recipe)
    tuned = train_spec(spec, TUNED)
    assert_same_training(spec, tuned, train_spec(spec, PLAIN), tolerance=2e-3)

    resumed = train_spec(spec, TUNED, start=train_spec(spec, TUNED, steps=5).state_dict())
    torch.testing.assert_close(resumed.state_dict(), tuned.state_dict(), rtol=0, atol=0)

    # Long enough for the threads to meet a change of shape together about 90 times.
    other = spec.model_copy(update={"steps": 600, "seed": 3, "lr": 0.003, "muon_ratio": 1.5})
    with torch.compiler.set_stance("fail_on_recompile"):
        assert train_spec(other, TUNED).step_tensor == 600


def test_second_process_can_build_the_step_and_never_outlives_its_use():
    with start_precompiler(partial(create_backend, create_tiny_spec()), PLAIN) as process:
        assert process.wait(timeout=120) == 0
    with start_precompiler(partial(create_backend, create_tiny_spec()), TUNED) as process:
        pass
    assert process.returncode < 0


def test_compilers_cache_keys_do_not_depend_on_who_imported_torch(monkeypatch):
    before = pickle.dumps(torch.contiguous_format)
    for name in list(sys.modules)[:3]:
        monkeypatch.setattr(sys.modules[name], "torch", torch, raising=False)
    assert pickle.dumps(torch.contiguous_format) == before
    assert pickle.loads(before) is torch.contiguous_format


def test_compilers_settings_reach_the_thread_that_compiles():
    with patch_compiler_config():
        assert ThreadPool(2).run_on_worker(lambda: torch._dynamo.config.recompile_limit) == 256


@pytest.mark.parametrize(
    ("rows", "threads", "size"), [(128, 2, 2), (128, 6, 4), (127, 8, 1), (8, 8, 2), (1, 2, 1)]
)
def test_threads_take_equal_shares_of_the_rows(rows, threads, size):
    assert (
        _choose_thread_count(Trainer(create_tiny_spec(batch=rows), replace(TUNED, threads=threads)))
        == size
    )
    assert (
        type(create_backend(create_tiny_spec(batch=rows), replace(PLAIN, threads=threads)))
        is EagerBackend
    )


@pytest.mark.parametrize(("recipe", "compiled"), [("fast", True), ("reference", False)])
def test_bf16_follows_float32(recipe, compiled):
    spec = create_tiny_spec(recipe=recipe, steps=4, bare_until=False)  # one shape to compile
    step = train_spec(spec, replace(PLAIN, precision="bf16", compiled=compiled))
    plain = train_spec(spec, PLAIN)
    assert_same_training(spec, step, plain, tolerance=0.3)
    assert not torch.equal(step.losses, plain.losses)
    trained_tensors = [*step.model.parameters(), *step.state_dict().optimizer.values()]
    assert {tensor.dtype for tensor in trained_tensors} == {torch.float32}


@pytest.mark.parametrize(
    ("feature", "expected"),
    [("avx2", "float32"), ("amx_bf16", "bf16"), ("neon", "float32"), ("bf16", "bf16")],
)
def test_bf16_is_used_only_where_the_processor_has_it(monkeypatch, feature, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert Runtime.from_options("cpu").precision == expected
    if expected == "float32":
        with pytest.raises(UserError, match="no bf16 instructions"):
            Runtime.from_options("cpu", "bf16")


@COMBINATIONS
def test_step_could_be_captured(switches):
    """The meta device has no values to read, and a graph replays whatever one step did."""
    step = create_backend(
        create_tiny_spec(noise_ramp=False, op_weights=False, **switches),
        replace(PLAIN, device="meta"),
    ).step
    step()  # the next two have the same view
    with OperationTrace() as first:
        step()
    with OperationTrace() as second:
        step()
    assert first.calls == second.calls
    assert first.devices == {"meta"}


def test_all_that_a_step_changes_is_changed_in_place():
    def get_addresses():
        tensors = {
            **dict(step.model.named_parameters()),
            **step.optimizer.get_state(),
            **step.rates,
        }
        tensors |= {"losses": step.losses, "count": step.step_tensor}
        return {name: tensor.data_ptr() for name, tensor in tensors.items()}

    step = Trainer(create_tiny_spec(), PLAIN)
    before = get_addresses()
    EagerBackend(step).step()
    step.load_state_dict(step.state_dict())
    assert get_addresses() == before


def test_each_update_uses_its_own_rate(tmp_path):
    """Adam's first update moves a scalar by exactly the rate; a rate of 0 moves nothing."""
    (tmp_path / "s.csv").write_text(
        "STEP,lr::linear,replacement::linear\n0,0.5,0\n1,1,\n3,0,\n4,,0.4"
    )
    spec = create_tiny_spec(steps=4, lr=0.02, schedule=tmp_path / "s.csv")
    step = Trainer(spec, PLAIN)
    scalar, rows = [1.0], []
    for done in range(1, 5):
        rows.append(
            MetricsLogger(step).compute_metrics(
                done, train_until(EagerBackend(step), step.state_dict(), done)[1]
            )
        )
        scalar.append(step.model.blocks[0].mlp.s_u.item())
    assert [row["lr"] for row in rows] == pytest.approx([0.01, 0.02, 0.01, 0])
    assert [row["replacement"] for row in rows] == pytest.approx([0, 0.1, 0.2, 0.3])
    assert abs(scalar[1] - 1) == pytest.approx(0.01, rel=1e-3)
    assert scalar[4] == scalar[3] != scalar[2]


@RECIPES
def test_training_learns_to_read_the_operands(recipe):
    """Under lighten alone, a channel is level i with chance (2i + 1)/36. That entropy, 1.6155 nats
    a channel, is the best that a model can do without looking at the query.
    """
    task = {"ops": ["lighten"], "replacement": 0, "uniform_noise": 0, "examples": 0}
    batch = 128 if recipe == "fast" else 8
    spec = create_tiny_spec(
        recipe=recipe, task=task, steps=200, lr=0.03, batch=batch, model={"width": 32, "depth": 1}
    )
    contexts = cs.held_out(spec.task, 500)
    assert (
        cs.score(contexts, cs.predict(train_spec(spec, PLAIN).model, contexts))["kl"]
        < 3 * 1.6155 - 1
    )


def test_graph_that_differs_from_step_is_refused(monkeypatch):
    step = Trainer(create_tiny_spec(bare_until=False), PLAIN)
    arguments = (
        partial(step.run_step, step.batches.selections[False]),
        lambda: step.load_state_dict(step.initial_state, force=True),
        lambda: step.state_dict().weights,
    )

    def run_stuck_step():  # as if its batch and its rate had been frozen at capture
        step.step_tensor.zero_()
        arguments[0]()

    monkeypatch.setattr(cuda_graph, "record_graph", lambda run: run)
    assert cuda_graph.capture_verified_graph(*arguments) is arguments[0] and step.step_tensor == 0
    monkeypatch.setattr(cuda_graph, "record_graph", lambda run: run_stuck_step)
    with pytest.raises(cuda_graph.CaptureError, match="differs from the step"):
        cuda_graph.capture_verified_graph(*arguments)


@pytest.mark.parametrize("error", ["TritonMissing", "GPUTooOldForTriton", "InvalidCxxCompiler"])
def test_any_failure_to_compile_falls_back_and_keeps_its_advice(monkeypatch, tmp_path, error):
    kind = getattr(importlib.import_module("torch._inductor.exc"), error)

    def raise_error(*_, **__):
        failure = kind.__new__(kind)
        failure.args = ("it broke\n\nTry `brew install libomp`\nSet TORCHDYNAMO_VERBOSE=1",)
        raise failure

    raise_error.aot_compile = raise_error
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # which has no saved step
    monkeypatch.setattr(torch, "compile", lambda *_, **__: raise_error)
    step = create_backend(create_tiny_spec(), TUNED)
    assert step.runtime == PLAIN and step.fallbacks[0].endswith(
        "it broke Try `brew install libomp`"
    )


def test_dynamo_lru_cache_switch_exists_and_is_restored():
    switch = torch._C._dynamo.eval_frame._set_lru_cache
    with disable_dynamo_lru_cache():
        assert switch(False) is False
    assert switch(True) is True


def test_bf16_needs_onednn(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert Runtime.from_options("cpu").precision == "float32"


def test_callers_tf32_setting_is_suspended_and_restored(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with PLAIN.apply_torch_settings():
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "tf32"
