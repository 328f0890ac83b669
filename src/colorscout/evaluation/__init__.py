"""Stored runs under their labels: lazily computed scores, tables and comparisons."""
