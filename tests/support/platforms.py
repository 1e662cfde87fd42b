"""The marks of tests that need another platform's program, which `./run test -m MARK` installs."""

import os
import shutil

import pytest


def _needs(mark, program):
    return [mark, pytest.mark.skipif(not (shutil.which(program) or os.environ.get("CI")), reason=f"needs {program}")]


needs_godot = _needs(pytest.mark.godot, "godot3-server")
needs_dotnet = _needs(pytest.mark.dotnet, "dotnet")

# The SDK reports to Microsoft, and asks NuGet for updates and advisories, unless it is told not to.
os.environ.update(
    DOTNET_CLI_TELEMETRY_OPTOUT="1",
    DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE="true",
    DOTNET_GENERATE_ASPNET_CERTIFICATE="false",
    DOTNET_NOLOGO="1",
    DOTNET_SYSTEM_GLOBALIZATION_INVARIANT="1",  # so that it needs no ICU
    NuGetAudit="false",
)
