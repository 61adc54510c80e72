"""Compilation, threads, SIMD, memory layouts and random numbers for the kernels."""
