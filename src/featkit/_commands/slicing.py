"""Cutting stored features by time."""

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from featkit._commands.ledger import Progress
from featkit._commands.rewriting import Encoding, Item, Rewriter
from featkit._commands.table_job import TableJob, TableSummary, skippable, table_job
from featkit._errors import DataError, JobError, UsageError, located
from featkit._inputs.captions import CAPTION_FORM, read_captions
from featkit._inputs.frames import RULES, Cutting, find_frame_rate
from featkit._inputs.segments import SEGMENT_FORM, Segment, read_segments
from featkit._streams.cursor import Cursor
from featkit._streams.lines import KeyedList
from featkit._streams.names import Name
from featkit._streams.spool import Spool
from featkit._tables.catalogs.base import Catalog, Entry, already_open
from featkit._tables.ranges import Part
from featkit._tables.stored import Dense, Loaded, Stored
from featkit._tables.values import Policy
from featkit._tables.writers import is_index_only

_COLUMNS = re.compile(r"([0-9]{1,7})(?:[-:]([0-9]{1,7}))?")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SliceSummary(TableSummary):
    frame_rate: float
    frame_rate_origin: str


def slice_features(
    source: Name,
    segments: Name,
    output: Name,
    index: Name | None = None,
    *,
    rule: str = "kaldi",
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    frame_length: float = 25.0,
    snip_edges: bool = True,
    min_segment_length: float = 0.0,
    columns: str | None = None,
    compress: bool = False,
    compression_method: int = 1,
    dtype: str | None = None,
    write_num_frames: Name | None = None,
    jobs: int | None = None,
    skip_bad: int | str | None = None,
    rejects: Name | None = None,
    trust_pickle: bool = False,
    allow_commands: bool = False,
    command_timeout: float | None = None,
    progress: Progress | None = None,
) -> SliceSummary:
    """Do what `featkit slice` does.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> _ = open("segments", "w").write("word spk1-utt1 0.5 1.0\\n")
    >>> featkit.slice_features("feats.ark", "segments", "word.npy", columns="0-12").frames
    48
    """
    policy = Policy(trust_pickle, allow_commands)
    with table_job(source, policy, progress, command_timeout) as job, Spool() as spool:
        encoding = Encoding(compress or None, compression_method, dtype)
        rewriter = Rewriter(job, output, index, encoding, write_num_frames)
        if rule not in RULES:
            raise UsageError(f"--rule must be one of {', '.join(RULES)}, not '{rule}'")
        if not (0 <= frame_length < 1e9 and 0 <= min_segment_length < 1e9):
            raise UsageError("--frame-length and --min-segment-length must be zero or more")
        assume = rule != "captions"
        rate = find_frame_rate(frame_rate, frame_shift, job.source, job.inputs, assume=assume)
        rewriter.set_frame_shift(rate.seconds)
        catalog = job.open(skip_bad, rejects)
        slicer = _Slicer(
            job,
            Cutting(rule, rate, frame_length, snip_edges),
            None if columns is None else _parse_columns(columns),
            min_segment_length,
            None if is_index_only(os.fspath(output)) else spool,
        )
        rewriter.run(slicer.slices(catalog, os.fspath(segments)), jobs)
    counts = dataclasses.asdict(job.summary())
    return SliceSummary(**counts, frame_rate=rate.hertz, frame_rate_origin=rate.origin)


def _parse_columns(text: str) -> list[int]:
    """As select-feats spells them: 0-12,20."""
    columns: list[int] = []
    for part in text.split(","):
        match = _COLUMNS.fullmatch(part.strip())
        if not match or not (run := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise UsageError(f"--columns cannot be '{text}'", "Write 0-12 or 0,2,5-9, from 0.")
        columns += run
    return columns


class _Slicer:
    def __init__(
        self,
        job: TableJob,
        cutting: Cutting,
        columns: Sequence[int] | None,
        shortest: float,
        spool: Spool | None,
    ) -> None:
        self._job, self._cutting, self._columns = job, cutting, columns
        self._shortest, self._spool = shortest, spool

    def slices(self, catalog: Catalog, name: str) -> Iterator[Item]:
        """In the list's order. A source is opened once: what is cut from it for later, waits."""
        listed, by_source = self._read(name), defaultdict(list)
        self._job.ledger.total = len(listed)
        sources = self._find(catalog, listed)
        listed = [segment for segment in listed if segment.recording in sources]
        for turn, segment in enumerate(listed):
            by_source[segment.recording].append(turn)
        waiting: dict[int, Callable[[], Stored] | None] = {}
        for turn, segment in enumerate(listed):
            if turns := by_source.pop(segment.recording, None):
                entry = sources.pop(segment.recording)
                cuts = self._cuts(entry, [listed[own] for own in turns], turns)
                waiting.update(zip(turns, cuts, strict=True))
            if opener := waiting.pop(turn):
                yield Entry(segment.key, self._where(segment), opener), opener()

    def _read(self, name: str) -> list[Segment]:
        job, captions = self._job, self._cutting.rule == "captions"
        file = KeyedList(name, CAPTION_FORM if captions else SEGMENT_FORM, job.inputs, job.problems)
        self._list_name = file.name
        listed = [cut for cut, _ in read_captions(file)] if captions else list(read_segments(file))
        job.problems.refuse_any()
        return listed

    def _where(self, segment: Segment) -> str:
        return f"{self._list_name}:{segment.line}: {segment.key}"

    def _find(self, catalog: Catalog, listed: list[Segment]) -> dict[str, Entry]:
        """The sources that are there. The segments of the others go to the ledger, together."""
        faults, sources = dict(catalog.missing()), {}
        for name in {segment.recording for segment in listed} - faults.keys():
            try:
                sources[name] = catalog.source_entry(name)
            except KeyError:
                faults[name] = DataError(f"{name} is not in {catalog.name}")
        lost = [segment for segment in listed if segment.recording in faults]
        self._job.ledger.bad([(s.key, located(faults[s.recording], self._where(s))) for s in lost])
        return sources

    def _cuts(
        self, entry: Entry, segments: list[Segment], turns: list[int]
    ) -> Iterator[Callable[[], Stored] | None]:
        """For each segment, what gives its slice, or None if it is in the ledger."""
        whole: Stored | DataError
        try:
            whole = self._open(entry)
        except DataError as error:
            whole = skippable(error)
        for number, (segment, turn) in enumerate(zip(segments, turns, strict=True)):
            try:
                if isinstance(whole, DataError):
                    raise whole
                part = self._part(whole, segment)
                if part and self._spool and turn != turns[0] + number:
                    yield _put_aside(part, self._spool)
                else:
                    yield already_open(part) if part else None
            except DataError as error:
                self._job.ledger.bad(
                    [(segment.key, skippable(located(error, self._where(segment))))]
                )
                yield None

    def _open(self, entry: Entry) -> Stored:
        whole = entry.open()
        if not whole.shape:
            raise DataError(f"{entry.where}: it is a single number, with no frames")
        rate = self._cutting.rate
        if rate.is_assumed and whole.frame_seconds not in (None, rate.seconds):
            cause = f"{entry.where}: its frames are {whole.frame_seconds} s apart, not 0.01 s"
            raise JobError(cause, "Give --frame-shift, in milliseconds.")
        if self._columns and (len(whole.shape) != 2 or max(self._columns) >= whole.shape[1]):
            raise DataError(f"{entry.where}: {whole.shape} has no column {max(self._columns)}")
        return whole

    def _part(self, whole: Stored, segment: Segment) -> Part | None:
        rows = self._cutting.rows(segment, whole.shape[0])
        # As extract-feature-segments does, this drops a slice of just the least length too.
        if len(rows) > int(self._shortest * self._cutting.rate.hertz + 0.5):
            return Part(whole, rows, self._columns)
        if self._shortest:
            self._job.ledger.filter(segment.key, f"{len(rows)} frames: see --min-segment-length")
        elif self._cutting.rule == "captions":
            self._job.ledger.filter(segment.key, "it holds no frame")
        else:
            hint = "To leave out short ones without counting them as bad, use --min-segment-length."
            raise DataError("it is too short to hold a frame", hint)
        return None


def _put_aside(part: Stored, spool: Spool) -> Callable[[], Stored]:
    tape, shape, dtype = spool.record([part.read().tobytes()]), part.shape, part.dtype

    def take_back() -> Stored:
        array = Dense(Cursor(tape), shape, dtype, "").read()
        tape.close()
        return Loaded(array, "")

    return take_back
