"""Builds the compiled kernels. All else about the package is in pyproject.toml."""

import os
import shutil
import sys
from glob import glob

SOURCES = ["native/portable.c", "native/vectorised.c", "native/avx512.c"]
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno"]
# Windows aligns the stack to 16 bytes only, and GCC keeps wider vectors there as if they were aligned.
MINGW_FLAGS = [*FLAGS, "-Wa,-muse-unaligned-vector-move"]

if __name__ == "__main__":
    from setuptools import Extension, setup

    windows = sys.platform == "win32"
    kernels = Extension(
        "rollmq.native._kernels",
        ["native/module.c", *SOURCES],
        depends=sorted(glob("native/*.h")),
        extra_compile_args=MINGW_FLAGS if windows else FLAGS,
        extra_link_args=["-static-libgcc"] if windows else [],
        libraries=["python3"] if windows else ["m"],  # python3.dll, so that one wheel serves every Python
        py_limited_api=True,
        optional=True,  # without a compiler, rollmq still installs, and has the torch engine
    )
    options = {"bdist_wheel": {"py_limited_api": "cp311"}}
    if not windows:
        setup(ext_modules=[kernels], options=options)
    elif shutil.which("gcc") or "CC" in os.environ:  # Microsoft's compiler lacks the kernels' vector types
        setup(ext_modules=[kernels], options=options | {"build_ext": {"compiler": "mingw32"}})
    else:
        print("warning: MinGW-w64's gcc is not on PATH, so the native engine is left out", file=sys.stderr)
        setup()
