"""The objective, the optimizers, the step and its backends. `train_until` advances a state."""
