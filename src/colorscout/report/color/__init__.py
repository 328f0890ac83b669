"""The figures and tables that only the color task has."""
