"""The color task's score thresholds, and the bins of its analysis.

Each bin is a name and its upper edge. This module needs no torch.
"""

import math

PASS_MARGIN = 0.03  # below the ceiling
CALIBRATED_KL = 0.05  # nats of KL

CONFIDENT_BAND = "above 0.99"
BANDS = {"below 0.5": 0.5, "0.5 to 0.9": 0.9, "0.9 to 0.99": 0.99, CONFIDENT_BAND: math.inf}
HUE_GAPS = {"0° to 30°": 30, "30° to 90°": 90, "90° to 150°": 150, "150° to 180°": math.inf}
DISTANCES = {"1": 1, "√2": 2, "√3": 3, "2 to √5": 5, "√6 to 3": 9, "above 3": 75}  # squared

# The scores of a run trained on every token: each one's title, and the true grammar's key.
LANGUAGE_SCORES = {
    "penalty": ("concentration penalty", "grammar_penalty"),
    "bits": ("bits a token", "grammar_bits"),
    "greedy_loops": ("loops, greedy", "grammar_loops"),
    "sampled_loops": ("loops, sampled", "grammar_loops"),
}
