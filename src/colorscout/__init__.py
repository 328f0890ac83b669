"""Train tiny transformers on in-context tasks, and score them against exact Bayes.

The names below load on first use, so that `import colorscout` does not import torch.
"""

from colorscout.version import __version__
lazy from colorscout.config.color_task import OPS, TaskSpec
lazy from colorscout.config.dopesheet_csv import load_dopesheet
lazy from colorscout.config.evaluation import EvaluationSpec
lazy from colorscout.config.lr_finder import FinderSpec
lazy from colorscout.config.model import ModelSpec
lazy from colorscout.config.run import RunSpec
lazy from colorscout.config.scout import Scout, ScoutRun
lazy from colorscout.config.scout_loader import load_scout
lazy from colorscout.errors import UserError
lazy from colorscout.evaluation.comparison import compare
lazy from colorscout.evaluation.loading import load_model
lazy from colorscout.evaluation.tables import curves, results, table
lazy from colorscout.launch.events import Event
lazy from colorscout.launch.gpus import Placement
lazy from colorscout.launch.local import run
lazy from colorscout.launch.lr_finder import lr_find
lazy from colorscout.launch.plans import plan
lazy from colorscout.launch.remote.monitor import cancel, fetch, logs, status
lazy from colorscout.launch.remote.submission import lr_find_on_modal, submit
lazy from colorscout.model.hooks import HookInput
lazy from colorscout.model.ngpt import NGPT, ParamGroup
lazy from colorscout.report.page import figures
lazy from colorscout.scoring.activations import get_activations
lazy from colorscout.scoring.answers import load_answers, save_answers
lazy from colorscout.scoring.edits import project_out
lazy from colorscout.scoring.predictors import predict, states
lazy from colorscout.scoring.proctor import proctor_loss
lazy from colorscout.store.model_files import save_model
lazy from colorscout.store.pruning import prune
lazy from colorscout.store.store import Store
lazy from colorscout.tasks.api import (
    ceiling,
    compare_answers,
    draw_contexts,
    held_out,
    load_contexts,
    predictive,
    prompts,
    save_contexts,
    score,
    score_each,
)
lazy from colorscout.tasks.color.analysis.correlation import leak_correlation
lazy from colorscout.tasks.color.analysis.cube import expected_answers, expected_answers_by_hue_gap
lazy from colorscout.tasks.color.analysis.gap import (
    gap_by_band,
    gap_by_noise,
    hsvmix_by_hue_gap,
    top_answer_agreement,
)
lazy from colorscout.tasks.color.analysis.leak import (
    leak_by_distance,
    leak_by_op,
    op_confusion,
    op_overlap,
)
lazy from colorscout.tasks.color.analysis.tables import analyze
lazy from colorscout.tasks.color.bayes import posterior
lazy from colorscout.tasks.color.contexts import Contexts
lazy from colorscout.tasks.color.edit_metrics import score_edits
lazy from colorscout.tasks.color.language import language_scores
lazy from colorscout.tasks.color.removal import removal
lazy from colorscout.tasks.color.tokens import parse_line, positions
lazy from colorscout.tasks.interpretability import (
    ablate_heads,
    draw_counterfactuals,
    patch_activations,
    probe,
)
lazy from colorscout.tasks.sequence.base import SequenceTask
lazy from colorscout.tasks.sequence.contexts import Sequences
lazy from colorscout.training.losses import LossInput

__all__ = [
    "NGPT",
    "OPS",
    "Contexts",
    "EvaluationSpec",
    "Event",
    "FinderSpec",
    "HookInput",
    "LossInput",
    "ModelSpec",
    "ParamGroup",
    "Placement",
    "RunSpec",
    "Scout",
    "ScoutRun",
    "SequenceTask",
    "Sequences",
    "Store",
    "TaskSpec",
    "UserError",
    "__version__",
    "ablate_heads",
    "analyze",
    "cancel",
    "ceiling",
    "compare",
    "compare_answers",
    "curves",
    "draw_contexts",
    "draw_counterfactuals",
    "expected_answers",
    "expected_answers_by_hue_gap",
    "fetch",
    "figures",
    "gap_by_band",
    "gap_by_noise",
    "get_activations",
    "held_out",
    "hsvmix_by_hue_gap",
    "language_scores",
    "leak_by_distance",
    "leak_by_op",
    "leak_correlation",
    "load_answers",
    "load_contexts",
    "load_dopesheet",
    "load_model",
    "load_scout",
    "logs",
    "lr_find",
    "lr_find_on_modal",
    "op_confusion",
    "op_overlap",
    "parse_line",
    "patch_activations",
    "plan",
    "positions",
    "posterior",
    "predict",
    "predictive",
    "probe",
    "proctor_loss",
    "project_out",
    "prompts",
    "prune",
    "removal",
    "results",
    "run",
    "save_answers",
    "save_contexts",
    "save_model",
    "score",
    "score_each",
    "score_edits",
    "states",
    "status",
    "submit",
    "table",
    "top_answer_agreement",
]
