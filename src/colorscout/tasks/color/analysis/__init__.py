"""Tables that show where a predictor of the color task departs from Bayes."""
