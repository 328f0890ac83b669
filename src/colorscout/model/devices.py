"""This machine's processors and memory allocator."""

import ctypes
import os
import platform
from functools import cache

import torch

BF16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16")  # x86, then ARM


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


@cache
def find_cuda_problem() -> str | None:
    """Return why CUDA cannot be used, or None. A build of torch may lack kernels for the GPU."""
    if not torch.cuda.is_available():
        return "torch finds no CUDA device here"
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        return f"torch cannot run a kernel on this GPU ({str(error).partition('\n')[0]})"
    return None


def list_visible_gpus() -> list[str]:
    """Return the value of `CUDA_VISIBLE_DEVICES` that selects each of this process's GPUs."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [gpu.strip() for gpu in visible.split(",")][:count]
        if visible
        else [*map(str, range(count))]
    )


def has_bf16(device: str) -> bool:
    """Return whether `device` has bf16 instructions that this build of torch can use."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    has_instructions = any(map(torch.cpu.get_capabilities().get, BF16_FEATURES))
    return has_instructions and torch.backends.mkldnn.is_available()  # macOS builds lack oneDNN


def get_device_name(device: str) -> str:
    """Return the name of the GPU or of the CPU."""
    if device == "cuda":
        return torch.cuda.get_device_name()
    return torch.cpu.get_capabilities().get("cpu_name") or platform.machine()


def configure_malloc() -> None:
    """Stop glibc from returning each large temporary to the kernel, to be faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
