"""Ways to execute a `Trainer`'s step: eagerly, compiled on CPU threads, or as a CUDA graph."""
