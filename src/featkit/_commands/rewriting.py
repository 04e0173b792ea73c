"""The back half of `convert` and `slice`: stored arrays to an output, changed if need be."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from featkit._commands.cores import checked_jobs
from featkit._commands.pool import batched, in_order
from featkit._commands.settings import DTYPES
from featkit._commands.table_job import TableJob, skippable
from featkit._errors import DataError, UsageError, located
from featkit._streams.names import Name, optional_name, to_bytes
from featkit._tables.ark import ArkWriter, label
from featkit._tables.catalogs.base import Entry
from featkit._tables.compressed import Compressed
from featkit._tables.numbers import NumberWriter
from featkit._tables.stored import Array, Stored, cast
from featkit._tables.writers import (
    Value,
    compressor,
    is_index_only,
    open_writer,
    records_frame_shift,
    set_frame_shift,
)

_BATCH_BYTES = 2**22

Item = tuple[Entry, Stored]
Change = Callable[[str, Array], Array]


class Encoding(NamedTuple):
    compress: bool | None = None  # None leaves each entry as it is
    method: int = 1
    dtype: str | None = None


class Rewriter:
    def __init__(
        self,
        job: TableJob,
        output: Name,
        index: Name | None,
        encoding: Encoding,
        write_num_frames: Name | None,
        *,
        changes_values: bool = False,
    ) -> None:
        self._job, self._encoding, output = job, encoding, os.fspath(output)
        self._index, self._writer, self._pack = None, None, None
        if not is_index_only(output):
            self._writer = open_writer(job.outputs, output, optional_name(index))
        elif index is not None or changes_values or encoding.compress is not None or encoding.dtype:
            raise UsageError(
                f"{output} would only point into the input, so it can change no value",
                "For new values name an archive too: out.ark out.scp.",
            )
        else:
            self._index = job.outputs.listing(output, is_index=True)
        if encoding.dtype not in (None, *DTYPES):
            raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not '{encoding.dtype}'")
        if not 1 <= encoding.method <= 7:
            raise UsageError(f"--compression-method must be 1 to 7, not {encoding.method}")
        is_ark = isinstance(self._writer, ArkWriter)
        if encoding.dtype and encoding.compress:
            raise UsageError("compressed matrices have no --dtype", "Give one of the two.")
        if encoding.dtype == "float16" and (is_ark or output.startswith("htk:")):
            raise UsageError(f"{output} cannot hold float16", "Use --compress, or write x.npz.")
        if self._writer and encoding.compress:
            self._pack = compressor(self._writer, encoding.method)
        self._keeps_packed = isinstance(self._writer, ArkWriter) and self._writer.is_binary
        self._frame_counts = None
        if write_num_frames:
            self._frame_counts = NumberWriter(job.outputs, os.fspath(write_num_frames))

    def set_frame_shift(self, seconds: float) -> None:
        if self._writer:
            set_frame_shift(self._writer, seconds)

    def run(self, items: Iterable[Item], jobs: int | None, change: Change | None = None) -> None:
        if self._index:
            for entry, stored in items:
                if stored.place is None:
                    raise DataError(
                        f"{entry.where}: an scp cannot point to this",
                        "It can name only one range of an entry or a file. Write an archive.",
                    )
                self._index.write([label(entry.key), to_bytes(stored.place), b"\n"])
                self._count([(entry.key, stored)])
            return

        def work(batch: list[Item]) -> list[tuple[str, Value | DataError]]:
            return [(entry.key, self._outcome(entry, stored, change)) for entry, stored in batch]

        if self._writer and records_frame_shift(self._writer):
            items = self._keeping_frame_shift(items)
        assert self._writer
        batches = batched(items, lambda item: 4096 + 4 * item[1].size, _BATCH_BYTES)
        done = in_order(work, batches, checked_jobs(jobs), _BATCH_BYTES, lambda: None)
        with contextlib.closing(done):
            for batch in done:
                self._job.ledger.bad([(key, x) for key, x in batch if isinstance(x, DataError)])
                values = [(key, x) for key, x in batch if not isinstance(x, DataError)]
                self._writer.write(values)
                self._count(values)

    def _keeping_frame_shift(self, items: Iterable[Item]) -> Iterator[Item]:
        first = None
        for entry, stored in items:
            if stored.frame_seconds and first is None:
                self.set_frame_shift(first := stored.frame_seconds)
            elif stored.frame_seconds and stored.frame_seconds != first:
                cause = (
                    f"its frames are {stored.frame_seconds:g} s apart, and earlier ones {first:g} s"
                )
                raise DataError(f"{entry.where}: {cause}", "Convert each kind on its own.")
            yield entry, stored

    def _count(self, written: Sequence[tuple[str, Stored | Value]]) -> None:
        counts = [(key, value.shape[0] if value.shape else 1) for key, value in written]
        if self._frame_counts:
            self._frame_counts.write(counts)
        self._job.count(len(counts), sum(count for _, count in counts))

    def _outcome(self, entry: Entry, stored: Stored, change: Change | None) -> Value | DataError:
        try:
            return self._value(entry.key, stored, change)
        except DataError as error:
            return skippable(located(error, entry.where))

    def _value(self, key: str, stored: Stored, change: Change | None) -> Value:
        compress, method, dtype = self._encoding
        unchanged = self._keeps_packed and compress is not False and not (change or dtype)
        if (
            unchanged
            and isinstance(stored, Compressed)
            and stored.size
            and (not compress or stored.is_result_of(method))
        ):
            return stored.packed()
        array = stored.read()
        if change:
            array = change(key, array)
        if dtype:
            array = cast(array, dtype)
        if self._pack and array.ndim == 2 and array.size:
            return self._pack([cast(array, "float32")])[0]
        return array
