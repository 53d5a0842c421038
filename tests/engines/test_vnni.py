"""The VNNI kernels on any x86 processor with AVX2, through SIMDe's intrinsics in plain C."""

import ctypes
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings

from kneron_mdl.native import library
from tests.engines.graphs import all_graphs
from tests.engines.helpers import assert_engines_equal_plain
from tests.engines.sanitize import SOURCES
from tests.graphs import seeds

NAMES = ("avx512vnni", "avxvnni")
FLAGS = ["-O1", "-mavx2", "-DKM_ROLLED", "-Wno-psabi", "-shared", "-fPIC"]


@pytest.fixture(scope="module")
def emulated(program, tmp_path_factory):
    compiler, built = program("gcc"), tmp_path_factory.mktemp("simde") / "kernels.so"
    command = [compiler, *FLAGS, "-include", Path(__file__).with_name("simde.h")]
    found = subprocess.run([*command, "-E", "-xc", "-"], input=b"", capture_output=True)
    if found.returncode or "avx2" not in library.instruction_sets():
        pytest.skip("SIMDe is not installed, or this processor has no AVX2")
    subprocess.run([*command, *(SOURCES / f"{name}.c" for name in NAMES), "-o", built], check=True)
    loaded = ctypes.CDLL(built)
    sets = {name: library.KernelRecord.in_dll(loaded, f"km_{name}").described() for name in NAMES}
    with mock.patch.object(library, "instruction_sets", return_value=sets):
        yield sets


@settings(max_examples=settings().max_examples * 2)
@given(graph=all_graphs(max_size=11), seed=seeds)
def test_chains_of_layers(emulated, graph, seed):
    assert not any(kernels.saturating_bytes for kernels in emulated.values())
    assert_engines_equal_plain(graph, seed)
