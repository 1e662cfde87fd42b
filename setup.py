"""Builds the compiled kernels. All else about the package is in pyproject.toml."""

from glob import glob

SOURCES = ["native/portable.c", "native/vectorised.c", "native/avx512.c"]
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno"]

if __name__ == "__main__":
    from setuptools import Extension, setup

    kernels = Extension(
        "rollmq.native._kernels",
        ["native/module.c", *SOURCES],
        depends=sorted(glob("native/*.h")),
        extra_compile_args=FLAGS,
        libraries=["m"],
        py_limited_api=True,
        optional=True,  # without a compiler, rollmq still installs, and has the torch engine
    )
    setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
