"""Recordings of given batches."""

from pathlib import Path

from rollmq.learner.storage import recording


def record(batches, folder="rows", first=1):
    recorder, number = recording.Recorder(Path(folder)), first
    for number, batch in enumerate(batches, first):
        recorder.add(number, batch if isinstance(batch, dict) else {"": batch}, ({"goal": number // 3},))
    recorder.flush(number)
