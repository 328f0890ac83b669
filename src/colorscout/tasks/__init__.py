"""Tasks with an exact Bayes predictive: their interface, and the built-in ones."""
