"""Scoring that holds for every task: predictions, edits, answers and statistics."""
