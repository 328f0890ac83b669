"""The nGPT, its tuned kernels, and the interface of any model. It does not depend on training."""
