"""`rollmq export`: one ONNX file from raw observations to actions."""

from pathlib import Path

from rollmq._api.loaded_policy import network_of
from rollmq._api.loading import load, policy_names
from rollmq.learner.export.standalone_onnx import is_standalone, standalone
from rollmq.learner.storage.file_io import replace_file
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.run_file_names import SETTINGS, policy_file


def export(folder: Path, out: Path | None, policy: str | None, masks: bool = False) -> Path:
    folder = folder.expanduser()
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give the one that was --out in training.")
    if policy and (folder / policy_file()).exists() and not policy_names(folder):
        raise UsageError(f"{folder} has a single policy. Leave out --policy.")
    network = network_of(load(folder, policy))
    out = out.expanduser() if out else folder / (f"export-{policy}.onnx" if policy else "export.onnx")
    data = standalone(network.data, network.info, masks)
    try:
        _check_target(out)
        replace_file(out, data)
    except OSError as error:
        raise Error(f"Cannot write {out}: {error.strerror}. Make room, or choose another --out.") from None
    return out


def _check_target(out: Path) -> None:
    if out.suffix != ".onnx":
        raise UsageError(f"--out takes a file whose name ends in .onnx, not {out}.")
    # Even a new file of such a name would be taken for one of the run's policies.
    if (out.match(policy_file()) or out.match(policy_file("*"))) and (out.parent / SETTINGS).exists():
        raise UsageError(f"In a run's folder the name {out.name} is kept for the run. Choose another --out.")
    if out.exists() and not (out.is_file() and is_standalone(out.read_bytes())):
        raise UsageError(f"{out} exists and is not an earlier export. Remove it, or choose another --out.")
