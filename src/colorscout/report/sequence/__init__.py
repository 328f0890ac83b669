"""The figures and tables of any task but the color task."""
