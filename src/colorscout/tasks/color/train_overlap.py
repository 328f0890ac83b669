"""The overlap between a fixed training corpus and the contexts that a run is scored on."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from colorscout.config.color_task import TaskSpec
from colorscout.config.run import RunSpec
from colorscout.scoring.types import ContextScores
from colorscout.tasks.color.batches import ColorBatches
from colorscout.tasks.color.colors import COLOR_COUNT
from colorscout.tasks.color.contexts import Contexts
from colorscout.tasks.color.grammar import UNIFORM_SOURCE
from colorscout.tasks.color.tokens import Lines

MAX_PAIRS_SEARCHED = 100_000_000


def measure_train_overlap(
    spec: RunSpec, contexts: Contexts, scores: ContextScores
) -> dict[str, Any] | None:
    """Return the scores on seen and on unseen queries, or None if the run has no corpus.

    A query is seen if its op answers its operands anywhere in the corpus's training part.
    """
    if (
        spec.data != "corpus"
        or spec.corpus_lines * (spec.color_task.examples + 1) > MAX_PAIRS_SEARCHED
    ):
        return None
    if contexts.task.own_ops != spec.color_task.own_ops:
        return None  # their indices mean different ops
    answered, lines = _index_corpus(spec.color_task, spec.corpus_lines)
    seen = answered[contexts.op, contexts.a[:, -1], contexts.b[:, -1]].numpy()

    def summarize_rows(rows: NDArray[np.bool_]) -> dict[str, Any]:
        means = {m: float(scores[m][rows].mean()) if rows.any() else None for m in ("eem", "kl")}
        return {"contexts": int(rows.sum()), **means}

    return {
        "contexts_in_corpus": int(np.isin(_hash_prompts(contexts), lines).sum()),
        "seen": summarize_rows(seen),
        "unseen": summarize_rows(~seen),
    }


@lru_cache(maxsize=1)  # the two sides of an audit mostly share a corpus
def _index_corpus(task: TaskSpec, corpus_lines: int) -> tuple[Tensor, Tensor]:
    """Return whether each (op, a, b) occurs in the corpus, and a hash of each line."""
    spec, hashes = RunSpec(recipe="reference", task=task, corpus_lines=corpus_lines), []
    ops = torch.tensor(spec.color_task.op_indices)
    answered = torch.zeros(len(task.all_ops), COLOR_COUNT, COLOR_COUNT, dtype=torch.bool)
    for lines, source in ColorBatches(spec, torch.device("cpu")).samplers[0].iter_corpus():
        by_op = source != UNIFORM_SOURCE
        answered[ops[source[by_op]], lines.a[by_op], lines.b[by_op]] = True
        hashes.append(_hash_prompts(lines))
    return answered, torch.cat(hashes)


def _hash_prompts(lines: Lines) -> Tensor:  # (n,)
    """Return a 64-bit hash of each prompt. The products overflow on purpose."""
    tokens = lines.to_prompts()
    factors = np.random.default_rng(0).integers(2**63, size=tokens.shape[1])
    return (tokens * torch.from_numpy(factors)).sum(1)
