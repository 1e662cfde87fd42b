"""Compiles tank.c, and packs it with tank.xml as tank.fmu in the working folder. A modelling tool does this for you.

python examples/fmu/build.py
"""

import subprocess
import tempfile
import zipfile
from pathlib import Path

import fmpy
from fmpy.fmi2 import FMU2Slave
from fmpy.fmi3 import FMU3Slave

HERE = Path(__file__).parent


def compile_model(source, version=2):
    """Returns the binary. FMPy wants every function of the standard, so those that the source lacks give an error."""
    names = [name for name in dir(FMU2Slave if version == 2 else FMU3Slave) if name.startswith(f"fmi{version}")]
    with tempfile.TemporaryDirectory() as folder:
        stubs, binary = Path(folder, "stubs.c"), Path(folder, "binary")
        stubs.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 3; }}\n" for name in names))
        options = ["-shared", "-fPIC", f"-DFMI={version}", "-I", Path(fmpy.__file__).parent / "c-code"]
        subprocess.run(["cc", *options, source, stubs, "-lm", "-o", binary], check=True)
        return binary.read_bytes()


def pack(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # without today's date, so that each build has the same bytes


def build_tank(path):
    binary = f"binaries/{fmpy.platform}/tank{fmpy.sharedLibraryExtension}"
    pack(path, {"modelDescription.xml": (HERE / "tank.xml").read_bytes(), binary: compile_model(HERE / "tank.c")})


if __name__ == "__main__":
    build_tank("tank.fmu")
    print("Wrote tank.fmu")
