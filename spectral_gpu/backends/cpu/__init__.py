"""The CPU backend: NumPy and SciPy, with Numba where a loop must be fused."""

from spectral_gpu.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
