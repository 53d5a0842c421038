"""The C library under the toolchains that users have."""

import os
import platform
import subprocess
import sys

import pytest

from tests.engines.sanitize import SOURCES

# A compiler that writes empty files. It fails on `refused` commands unless they are `accepted`.
STAND_IN = """#!/bin/sh
case "$*" in {accepted}) ;; {refused}) exit 1 ;; esac
while [ "$1" != -o ]; do shift; done
: > "$2"
"""
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs a shell and GCC's flags")


@pytest.mark.parametrize(
    ("accepted", "refused", "libraries"), [("*-DKM_NO_VNNI*", "*avxvnni.c*", 1), ("none", "*", 0)]
)
def test_a_failed_build_drops_vnni_and_then_the_library(tmp_path, accepted, refused, libraries):
    compiler = tmp_path / "cc"
    compiler.write_text(STAND_IN.format(accepted=accepted, refused=refused))
    compiler.chmod(0o755)
    subprocess.run(
        [sys.executable, "setup.py", "build_ext", "-b", tmp_path / "lib", "-t", tmp_path / "temp"],
        cwd=SOURCES.parents[2],
        env={**os.environ, "CC": str(compiler), "LDSHARED": str(compiler)},
        check=True,
    )
    assert len(list(tmp_path.glob("lib/**/_kernels*"))) == libraries


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_avx_vnni_assembles_when_the_flags_offer_32_registers(program, tmp_path):
    """As `-march=native` does on a processor with AVX-512."""
    flags = ["-O2", "-march=skylake-avx512", "-c", SOURCES / "avxvnni.c"]
    subprocess.run([program("gcc"), *flags, "-o", tmp_path / "kernels.o"], check=True)
