"""The names of the files in a run's folder."""

SETTINGS = "settings.json"
SETTINGS_FORMAT = 2  # it stands for the JSON Lines files and the fingerprint as well
FINGERPRINT = "fingerprint.json"
METRICS = "metrics.jsonl"
TASKS = "tasks.jsonl"
EVENTS = "events.jsonl"
RUN_STATE = "run-state.json"
RECORDING = "recording"
CRASHES = "crashes"
BUFFERS = "buffer"
LOCK = ".lock"
BEST = "best"
SNAPSHOTS = "snapshots"
WEIGHTS = "weights.safetensors"  # which a kept policy has in place of a checkpoint


def policy_file(name: str | None = None) -> str:
    return f"policy-{name}.onnx" if name else "policy.onnx"
