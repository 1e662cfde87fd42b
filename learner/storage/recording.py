"""Batches as Parquet files. A file appears whole or not at all, and holds whole batches."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from rollmq.learner.storage import recorded_logs
from rollmq.learner.storage.file_io import replace_file
from rollmq.schemas.arrow_columns import from_arrow, nested_from_arrow, to_arrow
from rollmq.schemas.batch import Batch, layouts_of, rows_of, table_of
from rollmq.schemas.errors import Error, UsageError, check_format, suggest
from rollmq.schemas.rows import MASKS, PolicyLayouts, Rows, in_one_shape
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.wire.orders import Task

FORMAT = 1
VARYING_FORMAT = 2  # of a file whose observations have a text or a sequence
METADATA_KEY = b"rollmq"
FILE_BYTES = 64 << 20  # in memory
ROW_GROUP_BYTES = 64 << 20  # Parquet cannot read back a row group that has over 2**31 values in a column
_PIECE_BYTES = 1 << 20  # decoded at a time, because Parquet needs over ten bytes for each pixel while it does so
_OBSERVATIONS = "obs", "next_obs"
_NAME = re.compile(r"(\d{9,})-\d{9,}\.parquet")


class Description(msgspec.Struct, frozen=True):
    format: int
    spaces: Spaces
    observation_space: str  # for people
    action_space: str
    info_keys: tuple[str, ...] = ()
    tasks: dict[int, tuple[Task, ...]] = {}  # from each of these iterations on


def files(folder: Path, pattern: str = "*.parquet") -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if _NAME.fullmatch(path.name))


def trim(folder: Path, iterations: int) -> None:
    """Removes what came after a checkpoint. No file spans one."""
    for path in (*recorded_logs.files(folder), *files(folder, "**/*.parquet")):
        if int(path.name.partition("-")[0]) > iterations:
            path.unlink()


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: list[tuple[int, Mapping[str, Batch], tuple[Task, ...]]] = []
        self._bytes = 0
        self._masked: set[str] = set()
        self._info_models: dict[tuple[str, str], np.ndarray] = {}  # by policy and key: a row that shows its shape

    def add(self, iteration: int, batches: Mapping[str, Batch], tasks: tuple[Task, ...]) -> None:
        """Earlier batches are final by now, so they may be written."""
        widths = [_state_widths(held) for held in (batches, *(held[1] for held in self._held[-1:]))]
        if self._bytes >= FILE_BYTES or widths[0] != widths[-1]:
            self.flush(iteration - 1)
        if tasks and not (self._held and tasks == self._held[-1][2]):
            self._bytes += 3 * len(msgspec.json.encode(tasks))  # Parquet has them twice, and once of those in base64
        self._held.append((iteration, batches, tasks))
        for batch in batches.values():
            self._bytes += sum(rows_of(batch).sizes.values()) + len(batch) * layouts_of(batch).obs.nbytes  # next_obs

    def flush(self, up_to: int) -> None:
        """Writes the batches up to that iteration, and forgets any later one."""
        if held := [item for item in self._held if item[0] <= up_to]:
            changes = {n: tasks for i, (n, _, tasks) in enumerate(held) if tasks and (not i or tasks != held[i - 1][2])}
            name = f"{held[0][0]:09}-{held[-1][0]:09}.parquet"
            for policy in held[0][1]:
                table = self._table(policy, {number: batches[policy] for number, batches, _ in held}, changes)
                rows = min(_rows_within(ROW_GROUP_BYTES, table.nbytes // max(len(table), 1)), 1 << 20)
                parquet.write_table(table, sink := pa.BufferOutputStream(), rows, compression="zstd")
                folder = self._folder / policy if len(held[0][1]) > 1 else self._folder
                replace_file(folder / name, memoryview(sink.getvalue()))
            logs = [(rows_of(batches[policy]).fragments, tasks) for _, batches, tasks in held]  # the same for all
            recorded_logs.write(self._folder / name, logs)
        self._held, self._bytes = [], 0

    def _table(self, policy: str, batches: Mapping[int, Batch], tasks: dict[int, tuple[Task, ...]]) -> pa.Table:
        if any(MASKS[0] in batch for batch in batches.values()):
            self._masked.add(policy)  # a batch in which all is allowed has no mask, but the files should agree
        tables = []
        for number, batch in batches.items():
            table = table_of(batch, [*(k for k in batch.keys() if k not in MASKS), *MASKS * (policy in self._masked)])  # noqa: SIM118
            tables.append(table.add_column(0, "iteration", to_arrow(np.full(len(batch), number))))
        spaces, keys = layouts_of(batch).spaces, layouts_of(batch).info_keys
        for key in keys:
            columns = self._info_columns(policy, key, [batch[key] for batch in batches.values()])
            place = tables[0].schema.get_field_index(key)
            tables = [one.set_column(place, key, to_arrow(own)) for one, own in zip(tables, columns, strict=True)]
        written = VARYING_FORMAT if spaces.observation.varies else FORMAT
        about = Description(written, spaces, str(to_gym(spaces.observation)), str(to_gym(spaces.action)), keys, tasks)
        return pa.concat_tables(tables).replace_schema_metadata({METADATA_KEY: msgspec.json.encode(about)})

    def _info_columns(self, policy: str, key: str, columns: list[np.ndarray]) -> list[np.ndarray]:
        """A batch without the key has no shape for it, but the files should agree."""
        if arrays := [column for column in columns if column.ndim > 1]:
            self._info_models.setdefault((policy, key), np.zeros((1, *arrays[0].shape[1:])))
        return in_one_shape(key, [*columns, self._info_models.get((policy, key), np.zeros(0))])[:-1]


def _rows_within(limit: int, row_bytes: int) -> int:
    return max(1, limit // max(row_bytes, 1))


def _state_widths(batches: Mapping[str, Batch]) -> list[int]:
    return [batch["state"].shape[1] if "state" in batch else 0 for batch in batches.values()]


def read(paths: list[Path]) -> Iterator[Batch]:
    return (batch for file in paths for batch in _batches_in(file))


def files_of(path: Path, policy: str | None) -> list[Path]:
    """One policy's files, in order."""
    if path.is_file():
        return [path]
    if names := sorted({file.parent.name for file in files(path, "*/*.parquet")}):
        if policy not in names:
            raise UsageError(f"{path} has rows for each policy, so name one. {suggest(policy or '', names)}")
        path /= policy
    elif policy is not None and files(path):
        raise UsageError(f"{path} has one policy, without a name. Leave out policy={policy!r}.")
    if not (found := files(path)):
        raise UsageError(f"{path} holds no recording. Make one with `rollmq sample --out` or `rollmq train --record`.")
    return found


def _batches_in(path: Path) -> Iterator[Batch]:
    rows, numbers, layouts = read_rows(path)
    for indices in np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(numbers)) + 1) if len(numbers) else ():
        yield Batch(rows.take(indices), layouts)


def read_rows(path: Path) -> tuple[Rows, np.ndarray, PolicyLayouts]:
    """All of a file's rows, and the iteration of each."""
    with _opened(path) as (file, about):
        layout = PolicyLayouts(about.spaces).obs
        pieces = file.iter_batches(_rows_within(_PIECE_BYTES, layout.nbytes), use_threads=False)
        table = pa.Table.from_batches(pieces, file.schema_arrow)
        obs, next_obs = (_observations(layout, table[name]) for name in _OBSERVATIONS)
        others = (name for name in table.column_names if name not in _OBSERVATIONS)
        leaves = {name: from_arrow(table[name].combine_chunks()) for name in others}
        (numbers,), action = map(leaves.pop, ("iteration", "action"))
    columns = {name: column for name, (column,) in leaves.items()}
    rows = Rows(columns, obs, action, np.arange(len(numbers)), next_obs)
    return rows, numbers, PolicyLayouts(about.spaces, "agent" in columns, about.info_keys)


def _observations(layout: Layout, column: pa.ChunkedArray) -> Arrays:
    if not (layout.varies and len(column)):
        return nested_from_arrow(layout, column.combine_chunks())
    # One Arrow array cannot hold all the texts of a large batch. The copy has no offset, which a chunk may have.
    parts = [nested_from_arrow(layout, pa.concat_arrays([chunk])) for chunk in column.chunks]
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def read_columns(path: Path, names: Collection[str]) -> tuple[Description, dict[str, np.ndarray]]:
    """Those of these columns that the file has. It leaves the others on the disk."""
    with _opened(path) as (file, about):
        table = file.read([name for name in file.schema_arrow.names if name in names])
        return about, {name: from_arrow(table[name].combine_chunks())[0] for name in table.column_names}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[parquet.ParquetFile, Description]]:
    try:
        with parquet.ParquetFile(path) as file:
            fields = msgspec.json.decode(file.metadata.metadata[METADATA_KEY], type=dict)
            check_format(path, fields["format"], VARYING_FORMAT)
            yield file, msgspec.convert(fields, Description, str_keys=True)
    except (pa.ArrowException, OSError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise Error(f"{path} is damaged, or is not a recording of rollmq's: {error!r}") from None
