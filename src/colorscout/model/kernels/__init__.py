"""A faster forward pass for the unmodified nGPT. The tests compare it with `ngpt.py`."""
