"""From a table and its texts and labels to a pack."""

import contextlib
import logging
import os
import re
from dataclasses import replace
from typing import Any

from featkit._errors import DataError, FeatkitError, Filtered, UsageError
from featkit._features.dither import utterance_seed
from featkit._inputs.frames import find_frame_rate
from featkit._inputs.joined import Joined, lists_of_directory
from featkit._inputs.recorded import Recorded, recorded_front_end
from featkit._inputs.utterances import Utterance
from featkit._options.declare import take
from featkit._options.keywords import also_takes
from featkit._rows import Rows
from featkit._run.front_ends import as_recorded
from featkit._run.output import Encoder, SideFiles, check
from featkit._run.request import Choice, named_front_end
from featkit._run.run import Result, Run, apply
from featkit._run.settings import OutputOptions, RunFlags, Settings, config_at_hand
from featkit._run.summaries import TableSummary
from featkit._run.tables import TableReader
from featkit._streams.framing import key_problem
from featkit._streams.inputs import Inputs
from featkit._streams.names import Name, optional_name, to_bytes
from featkit._tables.base import TableWriter
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.pack import Pack
from featkit._tables.packs.writer import PackWriter, Record, encode_record
from featkit._tables.vocabulary import Spelling, Vocabulary

_log = logging.getLogger(__name__)

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) *([kmgt]?)b?", re.IGNORECASE)


@also_takes(OutputOptions, RunFlags)
def pack(
    source: Name,
    output: Name,
    *,
    text: Name | None = None,
    labels: Name | None = None,
    captions: Name | None = None,
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    preset: str | None = None,
    model: Name | None = None,
    config: Name | None = None,
    vocab: Name | None = None,
    unit: str | None = None,
    start_token: str | None = None,
    end_token: str | None = None,
    unknown_token: str | None = None,
    shard_size: int | str = "1G",
    shuffle: bool = True,
    seed: int = 0,
    trust_pickle: bool = False,
    **flags: Any,
) -> TableSummary:
    """Do what `featkit pack` does.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> featkit.pack("feats.ark", "pack", dtype="float16").utterances
    4
    """
    source, options = os.fspath(source), OutputOptions(**take(flags, OutputOptions))
    check(options, TableWriter)
    if (dtype := options.dtype or "float32") == "float64" or not options.binary:
        raise UsageError("a pack holds float32 or float16, in binary form", "Drop the flag.")
    tokens = zip(Spelling._fields, (unit, start_token, end_token, unknown_token), strict=True)
    asked = {name: value for name, value in tokens if value is not None}
    spelling = Spelling(**asked).checked()
    with Run(RunFlags(**flags)) as run:
        writer = PackWriter(run.outputs, os.fspath(output), _bytes_of(shard_size))
        beside = source if captions is not None or options.write_utt2dur else ""
        named = named_front_end(run.inputs, preset=preset, model=model, config=config)
        front = as_recorded(named) if named else None
        rate = find_frame_rate(
            frame_rate, frame_shift, beside, run.inputs, front, assume=captions is None
        )
        side_files = SideFiles(run.outputs, options, rate.seconds)
        vocabulary = (
            None if vocab is None else Vocabulary.read(os.fspath(vocab), spelling, run.inputs)
        )
        catalog = open_catalog(source, access := run.begin(source, trust_pickle=trust_pickle))

        own = {} if captions else lists_of_directory(source)
        text, labels = text or own.get("text"), labels or own.get("labels")
        lists = {"text": text, "labels": labels, "captions": captions}
        rows = Joined(catalog, access, rate=rate, **{n: optional_name(x) for n, x in lists.items()})
        order = _screen(run, rows, has_captions=captions is not None)
        if shuffle:  # By a hash, which no version of NumPy changes.
            order.sort(key=lambda row: utterance_seed(seed, rows.key(row)))
        records = _Records(run, rows, writer, Encoder(replace(options, dtype=dtype)), side_files)
        entries = (rows.entry(row)._replace(row=row) for row in order)
        run.feed((Utterance(x.key, x) for x in entries), TableReader(records.load), records)

        label_ids = {
            name: number for number, name in enumerate(sorted(records.labels, key=to_bytes))
        }
        if isinstance(catalog, Pack):  # Ids that a model may have learned stay as they are.
            label_ids = catalog.labels if labels is None else label_ids
            if vocab is text is captions is None and (stored := catalog.vocabulary()):
                spelling = stored.spelling._replace(**asked)
                vocabulary = stored if spelling == stored.spelling else None
        if records.texts and not vocabulary:
            vocabulary = Vocabulary.gather(records.texts, spelling)
        front = _front_end(source, named, records.widths, run.inputs)
        writer.close(dtype, label_ids, vocabulary, front._asdict() if front else None)
    return TableSummary(**run.counts())


def _front_end(
    source: str, named: Settings | None, widths: set[tuple[int, ...]], inputs: Inputs
) -> Recorded | None:
    """The one that is named, or else the source's own, as long as it fits the records."""
    own = None
    if recorded := recorded_front_end(source, inputs):
        with contextlib.suppress(FeatkitError):  # A directory's config may be its user's own.
            config = config_at_hand(source, recorded.config)
            own = Choice(recorded.features, config=config).settings(inputs)
    if named:
        if widths != {(named.features.columns,)}:
            found = " and ".join(sorted("x".join(map(str, width or "1")) for width in widths))
            cause = (
                f"that front end gives {named.features.columns} columns, and {source} has {found}"
            )
            raise UsageError(cause, "Name the one that these features came from.")
        if own and own.features != named.features:
            _log.warning("%s records another front end than the one that is named", source)
        return as_recorded(named)
    if recorded and own and widths == {(own.features.columns,)}:
        return recorded._replace(config=own.of_front_end().as_config())
    return None


def _bytes_of(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size).strip())
    if not match or float(match[1]) <= 0:
        raise UsageError(f"--shard-size cannot be '{size}'", "Write bytes, or 500M or 1G.")
    return int(float(match[1]) * 1000 ** " kmgt".index(match[2].lower() or " "))


def _screen(run: Run, rows: Joined, *, has_captions: bool) -> list[int]:
    """The rows to write. What is known to be wrong is left out first, and together."""
    run.ledger.total = len(rows) + len(rows.faults) + len(rows.empty)
    missing = {} if has_captions else dict(rows.catalog.missing())
    run.leave_out(list((missing | dict(rows.faults)).items()))
    run.leave_out([(key, Filtered("it holds no frame")) for key in rows.empty])
    return [row for row in range(len(rows)) if not missing or rows.key(row) not in missing]


class _Records:
    """A result's `extra` is its fields. The texts and the labels are of what has been written."""

    def __init__(
        self, run: Run, rows: Joined, writer: PackWriter, encoder: Encoder, side_files: SideFiles
    ) -> None:
        self._run, self._rows, self._writer = run, rows, writer
        self._encoder, self._side_files = encoder, side_files
        self.texts, self.labels, self.widths = list[str](), set[str](), set[tuple[int, ...]]()

    def load(self, result: Result) -> Any:
        value, result.extra = self._rows.contents(result.utterance.source.row, result.origin)
        if not value.size or not value.ndim:
            raise DataError("it has no frames")
        if problem := key_problem(result.utterance.key):
            raise DataError(problem, "Rename it.")
        self.widths.add(value.shape[1:])
        return value

    def prepare(self, results: list[Result]) -> None:
        self._encoder(results)
        apply(self._encode, [x for x in results if not isinstance(x.value, Rows | DataError)])

    def _encode(self, result: Result) -> Record:
        key, run = result.utterance.key, self._run
        return encode_record(key, result.value, result.extra, run.spool, run.pool.map)

    def take(self, results: list[Result]) -> None:
        self._writer.write((x.utterance.source.row, x.utterance.key, x.value) for x in results)
        self._side_files(results)
        self.texts += [x.extra["text"] for x in results if "text" in x.extra]
        self.labels |= {x.extra["label"] for x in results if "label" in x.extra}

    def take_long(self, result: Result) -> None:
        result.value = self._encode(result)
        self.take([result])
