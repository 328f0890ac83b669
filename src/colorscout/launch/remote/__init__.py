"""Runs on Modal. `job` runs in a container, `volume` on both sides, and the rest locally."""
