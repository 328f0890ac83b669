"""Runs, their results and scouts' manifests, on disk. It never runs a model or stored code."""
