import pytest

import colorscout as cs
from colorscout.tasks.sequence.oracle_check import check_oracle
from helpers.components import create_spec, train_specs
from helpers.tasks import write_coins

pytestmark = pytest.mark.usefixtures("working_directory")

PREDICT = "def compute_predictive(self, tokens):\n    p = super().compute_predictive(tokens)\n    "
SAMPLE = "def sample_sequences(self, count, rng):\n    "
FAULTS = {
    PREDICT
    + "p[:, 3] *= 0.9; return p": "not normalised: at position 3 it sums to 0.9, an error of 0.1",
    PREDICT + "p[:, 2, 0] = np.nan; return p": "not normalised: at position 2",
    PREDICT + "p[:, 5] = -0.5, 1.5; return p": "negative probability, -0.5, at position 5",
    PREDICT + "return p[..., 0]": "gave a predictive of shape",
    PREDICT + "return np.eye(2)[tokens]": "not causal: .* at position 0 by 1",
    PREDICT
    + "p[:, 9] = self.compute_beliefs(tokens)[:, 9]; return p": "not causal: .* at position 9",
    PREDICT + "p[:, 7] = 0.5; return p": "not calibrated: at position 7",
    PREDICT + "return 0 * p + 0.5": "not calibrated",
    PREDICT + "return Coins(0.78).compute_predictive(tokens)": r"not calibrated: .* error of 0\.0",
    PREDICT + "return p.round().clip(0, 1) * (p != 0.5) + (p == 0.5) / 2": "probability 0 to the",
    SAMPLE + "return super().sample_sequences(count, np.random.default_rng())": "not deterministic",
    SAMPLE + "return super().sample_sequences(count, np.random.default_rng(0))": "ignores `rng`",
    SAMPLE + "return super().sample_sequences(count, rng) + 1": "include 2",
    SAMPLE + "return super().sample_sequences(count, rng) / 1": "float64, not integers",
    SAMPLE + "return super().sample_sequences(count, rng)[:, 1:]": "have the shape",
    SAMPLE + "return 1 / 0": r"coins.py, line \d+: ZeroDivisionError",
    "scored_positions = [16]": "positions from 0 to 15",
    "vocabulary_size = 2.5": "vocabulary_size = 2.5",
}


@pytest.mark.parametrize(("body", "message"), FAULTS.items(), ids=range(len(FAULTS)))
def test_wrong_task_is_refused_before_training(body, message, steps_taken):
    with pytest.raises(cs.UserError, match=message):
        train_specs(create_spec(task=write_coins(body)))
    assert not steps_taken


@pytest.mark.parametrize("bias", [0.5, 0.6, 0.9, 0.999])
def test_correct_task_passes(bias):
    assert check_oracle(cs.TaskSpec(use=write_coins(), bias=bias).component) is None


def test_task_may_use_the_global_generator():
    task = write_coins(
        SAMPLE
        + "return super().sample_sequences(count, np.random.default_rng(np.random.randint(2**31)))"
    )
    assert check_oracle(cs.TaskSpec(use=task).component) is None
    test, repeated, validation = (
        cs.held_out(task, 50, draw).tokens for draw in ("test", "test", "validation")
    )
    assert test.equal(repeated) and not test.equal(validation)
