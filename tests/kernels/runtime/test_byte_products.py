"""The byte products compile for processors that may not be the one that runs the tests."""

import os
import platform
import subprocess
import sys

import pytest

COMPILING_SCRIPT = """
import numba
from openset_oracle.kernels.runtime.byte_products import add_byte_sums, multiply_add_bytes
from openset_oracle.kernels.runtime.simd import VECTOR_WIDTH, load_vector, store_vector

@numba.njit("void(float32[::1])", _nrt=False, no_cpython_wrapper=True)
def multiply(values):
    vector = load_vector(values, 0, VECTOR_WIDTH)
    store_vector(values, 0, add_byte_sums(vector, multiply_add_bytes(vector, values[0], vector)))

print(*multiply.inspect_asm().values())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="requires x86")
@pytest.mark.parametrize(("feature", "instruction"), [("avx512bw", "vpmaddubsw"), ("avx512vnni", "vpdpbusd")])
def test_products_use_whole_avx512_registers(feature, instruction):
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": f"+avx2,+avx512f,+avx512bw,+{feature}"}
    assembly = subprocess.check_output(
        [sys.executable, "-c", COMPILING_SCRIPT], env=os.environ | target, text=True
    )
    assert sum(instruction in line and "zmm" in line for line in assembly.splitlines()) == 4
