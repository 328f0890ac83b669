"""The color task: its grammar, its Bayes predictive, its batches and its measurements."""
