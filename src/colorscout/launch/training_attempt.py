"""One start or resume of a run: training from stop to stop, and saving what each stop needs."""

import statistics
import time
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from colorscout.components.errors import ComponentError, wrap_component_errors
from colorscout.components.recorder import InputRecorder
from colorscout.config.evaluation import DRAWS, Draw
from colorscout.evaluation.evaluate import draw_evaluation_contexts, evaluate_model, save_evaluation
from colorscout.evaluation.loading import build_hooked_model
from colorscout.launch.attempts import BillingInfo, create_attempt
from colorscout.launch.events import Event, EventCallback
from colorscout.launch.initial_state import Checkpoint
from colorscout.launch.scheduler import RunRequest
from colorscout.model.checks import find_reload_mismatch
from colorscout.model.weights import compute_fingerprints, load_weights
from colorscout.scoring.predictors import predict
from colorscout.scoring.types import Scores
from colorscout.store.run import EvalPoint, Result, StoredRun
from colorscout.store.tensors import write_state, write_weights
from colorscout.tasks.api import held_out
from colorscout.training.backends.eager import EagerBackend
from colorscout.training.loop import DivergenceError, MetricsLogger, train_until
from colorscout.training.trainer import State

PROGRESS_INTERVAL_SECONDS = 0.25


@dataclass
class TrainingAttempt:
    request: RunRequest
    run: StoredRun
    backend: EagerBackend
    checkpoint: Checkpoint  # the latest one
    recorder: InputRecorder
    report: EventCallback
    billing: BillingInfo | None
    start_time: float  # by `time.monotonic`

    def __post_init__(self) -> None:
        self.spec, trainer = self.request.spec, self.backend.trainer
        trainer.load_state_dict(self.checkpoint.state)
        self.previous = dict(self.checkpoint.progress)  # of all the earlier attempts
        self.curve: list[EvalPoint] = self.previous.pop("curve")
        if not self.previous["sittings"]:
            self.previous["first_weights"] = compute_fingerprints(trainer.model)
        self.attempt = create_attempt(
            self.backend, time.monotonic() - self.start_time, self.billing
        )
        self.last_report_time = self.start_time
        self.logger = MetricsLogger(trainer)
        self.contexts = held_out(
            self.spec.task, self.spec.evaluation.curve_context_count, "validation"
        )
        self.score_answers = trainer.task.create_curve_scorer(self.contexts)

    def train_run(self) -> None:
        """Train to `request.until`.

        If that is the last step, or the run diverges, write its result.
        """
        try:
            state = self._train_steps()
        except DivergenceError as error:
            return self._write_result({"state": "failed", "step": error.step, "error": str(error)})
        self.run.write_curve(self.curve)  # a kill may fall between a checkpoint and its curve
        if state.step == self.spec.steps:
            write_weights(self.run.get_weights_path(), state.scored_weights)
            step_seconds = statistics.median(
                point["step_seconds"]
                for point in self.curve
                if point["step"] > self.spec.first_step
            )
            scores = self._score_final_weights(state)
            self._write_result({"state": "done", "step_seconds": step_seconds, "scores": scores})

    def _train_steps(self) -> State:
        spec, request, run = self.spec, self.request, self.run
        state, unlogged_losses, _ = self.checkpoint
        eval_steps = set(spec.evaluation.list_steps(spec.steps))
        snapshots = {e.step for e, _ in request.scores if e.step is not None}
        snapshots |= {*request.snapshots, *(request.required_weights - {spec.steps})}
        if not self.curve and state.step == spec.first_step:
            self._record_first_step(state, state.step in snapshots)
        stops = {*eval_steps, *snapshots, *request.states, request.until}
        for stop in sorted(stop for stop in stops if state.step < stop <= request.until):
            clock, step_count = time.perf_counter(), stop - state.step
            state, losses = train_until(self.backend, state, stop, self._report_step)
            step_seconds, point = (time.perf_counter() - clock) / step_count, None
            if unlogged_losses is not None:
                losses = torch.cat([unlogged_losses, losses], 1)
            if stop in eval_steps:
                point = self._compute_curve_point(state, losses, step_seconds)
                self.curve.append(point)
            unlogged_losses = None if point else losses
            self._save_inputs()
            if stop in snapshots:
                write_weights(run.get_weights_path(stop), state.scored_weights)
            if not spec.restart_reason:
                if stop in request.states or stop == spec.steps:
                    write_state(run.get_state_path(stop), state)
                write_state(
                    run.checkpoint_path,
                    state,
                    unlogged_losses,
                    {"curve": self.curve, **self._get_progress()},
                )
            run.write_curve(self.curve)
            self.report(Event(spec.id, "progress", stop, point))
        return state

    def _record_first_step(self, state: State, is_snapshot: bool) -> None:
        """Start the curve with the model before any update. The first checkpoint stores it."""
        point = self._compute_curve_point(state, None, 0.0)
        self.curve.append(point)
        if is_snapshot:
            self._save_inputs()
            write_weights(self.run.get_weights_path(state.step), state.scored_weights)
        self.report(Event(self.spec.id, "progress", state.step, point))

    def _compute_curve_point(
        self, state: State, losses: Tensor | None, step_seconds: float
    ) -> EvalPoint:
        model = self.logger.load_model(state)
        losses = self.logger.compute_next_losses() if losses is None else losses
        point = self.logger.compute_metrics(state.step, losses)
        with wrap_component_errors(*self.spec.components):
            point |= self.score_answers(predict(model, self.contexts))
        return point | {
            "curve_contexts": self.spec.evaluation.curve_context_count,
            "step_seconds": step_seconds,
            "seconds": self._get_progress()["seconds"],
        }

    def _score_final_weights(self, state: State) -> dict[Draw, Scores]:
        """A user's model is scored as `load_model` gives it: a new instance, with the weights."""
        spec, trainer, scores = self.spec, self.backend.trainer, {}
        model = trainer.model
        if spec.components:
            model = build_hooked_model(spec, spec.steps).to(trainer.device)
            with wrap_component_errors(*spec.components):
                problem = find_reload_mismatch(trainer.model, model, trainer.get_sample_lines())
                load_weights(model, state.scored_weights)
            if problem and spec.model_components:
                raise ComponentError.create_for_any(spec.model_components, problem)
        for draw in DRAWS:
            result = evaluate_model(
                spec, model, draw_evaluation_contexts(spec.default_evaluation, draw)
            )
            save_evaluation(self.run, spec.default_evaluation, draw, result)
            scores[draw] = result.scores
        return scores

    def _get_progress(self) -> dict[str, Any]:
        """Return the time, the cost and the records of all attempts so far."""
        seconds, previous = time.monotonic() - self.start_time, self.previous
        progress = previous | {
            "seconds": previous["seconds"] + seconds,
            "sittings": [*previous["sittings"], self.attempt],
        }
        if self.billing:
            progress["dollars"] = previous.get("dollars", 0) + self.billing.price * seconds
        return progress

    def _report_step(self, step: int) -> None:
        if (now := time.monotonic()) - self.last_report_time > PROGRESS_INTERVAL_SECONDS:
            self.last_report_time = now
            self.report(Event(self.spec.id, "progress", step))

    def _save_inputs(self) -> None:
        """Call this before writing anything that depends on the inputs read so far."""
        self.recorder.check_unchanged()
        self.run.add_inputs(self.spec, self.recorder.inputs)

    def _write_result(self, outcome: dict[str, Any]) -> None:
        self._save_inputs()
        self.run.write_result(cast(Result, outcome | self._get_progress()))
