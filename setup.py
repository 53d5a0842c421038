"""Builds the optional C library. The package's metadata is in setup.cfg."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("kneron_mdl/native/src")


class BuildLibrary(build_ext):
    """The library is loaded with ctypes, so it needs no Python headers and has no PyInit."""

    def get_export_symbols(self, extension: Extension) -> list[str]:
        return []

    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type != "msvc":
            flags = ["-O3", "-g0", "-fno-trapping-math", "-fvisibility=hidden", "-pthread"]
            extension.extra_compile_args = flags
            extension.extra_link_args = ["-pthread"]
            self._compile_side_by_side()
        try:
            super().build_extension(extension)
        except CompileError:  # a compiler can know VNNI while its assembler does not
            extension.define_macros = [("KM_NO_VNNI", None)]
            super().build_extension(extension)

    def _compile_side_by_side(self) -> None:
        """Each instruction set takes some seconds, and setuptools compiles one file at a time."""
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda path: compile_files([path], **options)[0], sources))

        self.compiler.compile = compile_each


setup(
    cmdclass={"build_ext": BuildLibrary},
    ext_modules=[
        Extension(
            "kneron_mdl.native._kernels",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            optional=True,
            py_limited_api=True,
        )
    ],
)
