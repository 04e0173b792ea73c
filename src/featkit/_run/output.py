"""Writing a table in the job loop: type, compression and side files, in front of the writer."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featkit._columns import columns_of
from featkit._errors import DataError, JobError, UsageError
from featkit._extraction.provenance import FromAudio, FromTable, Origin
from featkit._frontend.settings import OutputOptions
from featkit._frontend.steps.cmvn_statistics import accumulate_cmvn
from featkit._io.outputs import Outputs
from featkit._rows import Array, MappedRows, Rows, map_rows, read_blocks, read_unless_long
from featkit._run.run import Result, Run, Stack, apply
from featkit._tables.formats.compressed import CompressedMatrix, compress, compress_long, decompress
from featkit._tables.lists import NumberWriter
from featkit._tables.provenance import FrameFacts
from featkit._tables.stored import DenseArray, checked_cast
from featkit._tables.writer_base import EncodedArray, TableWriter, copy_rows, reserve_in_spool

Listener = Callable[[list[Result]], None]


def check(
    options: OutputOptions, writer: TableWriter | type[TableWriter], *, changes_values: bool = False
) -> None:
    """Refuse what this writer, or class of writers, cannot do."""
    if not writer.holds_values and (
        changes_values or options.compress is not None or options.dtype
    ):
        raise UsageError(
            "an scp alone would only point into the input, so it can change no value",
            "For new values name an archive too: out.ark out.scp.",
        )
    if options.dtype and options.compress:
        raise UsageError("compressed matrices have no --dtype", "Give one of the two.")
    if options.dtype == "float16" and not writer.holds_float16:
        hint = "Use --compress, or write x.npz." if writer.takes_compression else "Write x.npz."
        raise UsageError("this output cannot hold float16", hint)
    if options.compress and not writer.takes_compression:
        raise UsageError("only an archive holds compressed matrices", "Drop --compress.")


@dataclass(frozen=True)
class Encoder:
    """Gives values the form that they are stored in. What is long stays lazy."""

    options: OutputOptions
    holds_compressed: bool = False  # If not, as in Kaldi's text, compression only shows in values.
    gathers_statistics: bool = False  # in `extra`; as in Kaldi, of what a reader will get
    origin: Origin | None = None  # It tells the padding, which the statistics leave out.
    clips: bool = False  # as Kaldi does with values that a compression method cannot hold

    def __call__(self, results: list[Result]) -> None:
        dtype = self.options.dtype
        apply(self._typed, [x for x in results if dtype or isinstance(x.value, Rows)])
        if not (self.options.compress or self.gathers_statistics):
            return
        if results := [
            x for x in results if isinstance(x.value, np.ndarray) and is_matrix(x.value)
        ]:
            try:
                self._compress(results)
            except DataError:  # To find which.
                apply(lambda result: self._compress([result])[0], results)

    def keeps(self, value: Any) -> bool:
        """Whether it is compressed as it should be, and so is copied without another loss."""
        wanted, method = self.options.compress, self.options.compression_method
        return (
            isinstance(value, CompressedMatrix)
            and self.holds_compressed
            and bool(value.size)
            and not self.options.dtype
            and (wanted is None or (wanted and value.is_result_of(method)))
        )

    def unpadded(self, result: Result) -> int | None:
        return self.origin.facts_of(result).unpadded if self.origin else None

    def _typed(self, result: Result) -> Any:
        value, dtype = result.value, self.options.dtype
        if self.keeps(value):
            head, body, _ = value.layout()
            return value if value.is_long else EncodedArray(head, body.whole())
        return (
            map_rows(value, functools.partial(checked_cast, dtype=dtype), dtype)
            if dtype
            else read_unless_long(value)
        )

    def _compress(self, results: list[Result]) -> list[Any]:
        values = matrices = [result.value for result in results]
        if self.options.compress:
            floats = [checked_cast(x, "float32") for x in matrices]
            values = compress(floats, self.options.compression_method, clips=self.clips)
            if self.gathers_statistics or not self.holds_compressed:
                matrices = decompress(values)
        totals = matrices
        if self.gathers_statistics:
            totals = accumulate_cmvn(
                [x[: self.unpadded(y)] for x, y in zip(matrices, results, strict=True)]
            )
        for result, value, total in zip(
            results, values if self.holds_compressed else matrices, totals, strict=True
        ):
            result.value, result.extra = value, total
        return [result.value for result in results]


def is_matrix(value: Array | Rows) -> bool:
    return value.ndim == 2 and bool(value.size)


def settled(rows: Rows, run: Run) -> Rows:
    """As float32 that costs little to read again and again."""
    if isinstance(rows, DenseArray) and rows.dtype == np.float32:
        return rows
    floats = MappedRows(rows, functools.partial(checked_cast, dtype="float32"), "float32")
    fill, kept = reserve_in_spool(floats, run.spool)
    copy_rows(floats, fill, run.pool.map)
    return kept


class Output:
    """The `listeners` are called with the results that have been written."""

    def __init__(
        self, run: Run, writer: TableWriter, encoder: Encoder, *listeners: Listener
    ) -> None:
        self._run, self.writer, self._encoder, self._listeners = run, writer, encoder, listeners
        self._stated_shift: float | None = None
        self._origin: Origin | None = None

    def remember(self, origin: Origin) -> None:
        """Record how the table was made, if it goes to files."""
        for side_files in (x for x in self._listeners if isinstance(x, SideFiles)):
            side_files.origin = origin
        self._origin = origin if self.writer.recorder and self.writer.recorder.has_place else None

    def _record(self, keys: Sequence[str], facts: list[FrameFacts]) -> None:
        recorder = self.writer.recorder
        assert recorder and self._origin
        if not (record := recorder.record):
            if not (provenance := self._origin.provenance(facts[0])):
                self._origin = None
                return
            record = recorder.begin(provenance)
        if facts.count(FrameFacts(record.provenance.timing)) < len(facts):
            for entry, own in zip(self.writer.entries_in_record(keys), facts, strict=True):
                record.note(entry, own)

    def prepare(self, results: list[Result]) -> None:
        self._encoder(results) if self.writer.holds_values else apply(_place, results)

    def take(self, results: list[Result]) -> None:
        self._follow_frame_shift(results)
        self.writer.write([(result.utterance.key, result.value) for result in results])
        self._tell(results)

    def take_long(self, result: Result) -> None:
        encoder, spool, each = self._encoder, self._run.spool, self._run.pool.map
        rows, is_compressed = result.value, encoder.keeps(result.value)
        if encoder.options.compress and is_matrix(rows) and not is_compressed:
            method = encoder.options.compression_method
            rows = compress_long(settled(rows, self._run), method, spool, each, clips=encoder.clips)
            is_compressed = encoder.holds_compressed
        result.extra = np.zeros((2, rows.shape[1] + 1)) if encoder.gathers_statistics else None
        rows_to_count = encoder.unpadded(result) or rows.shape[0]

        def gather(block: Array) -> None:
            nonlocal rows_to_count
            if encoder.gathers_statistics and block.ndim == 2 and rows_to_count > 0:
                accumulate_cmvn([block[:rows_to_count]], result.extra)
                rows_to_count -= len(block)

        self._follow_frame_shift([result])
        stored = rows.layout() if is_compressed else rows
        with self.writer.reserve(result.utterance.key, stored, spool) as fill:
            copy_rows(stored.body if is_compressed else rows, fill, each, gather)
        for block in (
            read_blocks(rows, each) if is_compressed and encoder.gathers_statistics else ()
        ):
            gather(block)
        self._tell([result])

    def _tell(self, results: list[Result]) -> None:
        if self._origin:
            keys = [result.utterance.key for result in results]
            self._record(keys, list(map(self._origin.facts_of, results)))
        for listener in self._listeners:
            listener(results)

    def _follow_frame_shift(self, results: list[Result]) -> None:
        """From a format that records it to one that does."""
        for result in results if self.writer.holds_frame_shift else ():
            if shift := getattr(result.origin, "frame_seconds", None):
                self.writer.frame_seconds = self._stated_shift = self._stated_shift or shift
                if shift != self._stated_shift:
                    raise JobError(
                        f"{result.utterance.source.where}: its frames are {shift:g} s apart, "
                        f"and earlier ones {self._stated_shift:g} s",
                        "Convert each kind on its own.",
                    )


def _place(result: Result) -> str:
    if (place := result.origin.place) is None:
        hint = "It can name only one range of an entry or a file. Write an archive."
        raise JobError("an scp cannot point to this", hint)
    return str(place)


class SideFiles:
    """Each key's frames and seconds. Stored features last as long as their unpadded frames."""

    origin: Origin = FromTable(None)

    def __init__(self, outputs: Outputs, options: OutputOptions, frame_seconds: float = 0) -> None:
        self.frame_seconds = frame_seconds
        self._durations, self._frame_counts = (
            NumberWriter(outputs, name) if name else None
            for name in (options.write_utt2dur, options.write_num_frames)
        )

    def __call__(self, results: list[Result]) -> None:
        self.write((x.utterance.key, x.frames, x.seconds or self._seconds(x)) for x in results)

    def _seconds(self, result: Result) -> float:
        timing, unpadded = self.origin.facts_of(result) if result.origin.facts else (None, None)
        own = timing.frame_seconds if timing else result.origin.frame_seconds
        return (result.frames if unpadded is None else unpadded) * (own or self.frame_seconds)

    def write(self, lengths: Iterable[tuple[str, int, float]]) -> None:
        lengths = list(lengths) if self._durations or self._frame_counts else ()
        if self._durations:
            self._durations.write((key, float(seconds)) for key, _, seconds in lengths)
        if self._frame_counts:
            self._frame_counts.write((key, frames) for key, frames, _ in lengths)


class PlainOutput(Output):
    """Values are stored as they come, so a stack need not be taken apart."""

    _listeners: tuple[SideFiles]

    def take_stack(self, stack: Stack) -> None:
        self.writer.write_stack(keys := columns_of(stack.utterances)[0], stack.rows, stack.frames)
        if isinstance(self._origin, FromAudio):  # A front end that pads makes no stacks.
            self._record(keys, [self._origin.at_rate(stack.rate)] * len(keys))
        self._listeners[0].write(zip(keys, stack.frames, stack.seconds, strict=True))


def open_output(
    run: Run,
    writer: TableWriter,
    options: OutputOptions,
    frame_seconds: float,
    listener: Listener | None = None,
    *,
    origin: Origin | None = None,
    clips: bool = False,
) -> Output:
    check(options, writer)
    if not options.binary:
        writer.prefer_text()
    writer.frame_seconds = frame_seconds
    side_files = SideFiles(run.outputs, options, frame_seconds)
    kind = Output if options.compress or options.dtype or listener else PlainOutput
    listeners: list[Listener] = [side_files, listener] if listener else [side_files]
    table = kind(run, writer, Encoder(options, writer.holds_compressed, clips=clips), *listeners)
    if origin:
        table.remember(origin)
    return table
