"""From a table and its texts and labels to a pack."""

import contextlib
import os
import re
from typing import Any

from featkit._commands.cores import checked_jobs
from featkit._commands.ledger import Progress
from featkit._commands.pool import batched, in_order
from featkit._commands.table_job import TableJob, TableSummary, skippable, table_job
from featkit._errors import DataError, UsageError, located
from featkit._features.dither import utterance_seed
from featkit._inputs.frames import find_frame_rate
from featkit._inputs.joined import Joined, lists_of_directory
from featkit._streams.names import Name, optional_name, to_bytes
from featkit._tables.ark import label
from featkit._tables.catalogs.pack import Pack
from featkit._tables.packs.writer import PackWriter, Record, encode_record
from featkit._tables.stored import cast
from featkit._tables.values import Policy
from featkit._tables.vocabulary import Spelling, Vocabulary

_BATCH_RECORDS = 8
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) *([kmgt]?)b?", re.IGNORECASE)


def pack(
    source: Name,
    output: Name,
    *,
    text: Name | None = None,
    labels: Name | None = None,
    captions: Name | None = None,
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    vocab: Name | None = None,
    unit: str | None = None,
    start_token: str | None = None,
    end_token: str | None = None,
    unknown_token: str | None = None,
    dtype: str = "float32",
    shard_size: int | str = "1G",
    shuffle: bool = True,
    seed: int = 0,
    jobs: int | None = None,
    skip_bad: int | str | None = None,
    rejects: Name | None = None,
    trust_pickle: bool = False,
    allow_commands: bool = False,
    command_timeout: float | None = None,
    progress: Progress | None = None,
) -> TableSummary:
    """Do what `featkit pack` does.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> featkit.pack("feats.ark", "pack", dtype="float16").utterances
    4
    """
    if dtype not in ("float32", "float16"):
        raise UsageError(f"a pack's --dtype must be float32 or float16, not '{dtype}'")
    named = zip(Spelling._fields, (unit, start_token, end_token, unknown_token), strict=True)
    asked = {name: value for name, value in named if value is not None}
    spelling = Spelling(**asked).checked()
    with table_job(source, Policy(trust_pickle, allow_commands), progress, command_timeout) as job:
        writer = PackWriter(job.outputs, os.fspath(output), _bytes_of(shard_size))
        rate = None
        if captions is not None:
            rate = find_frame_rate(frame_rate, frame_shift, job.source, job.inputs, assume=False)
        vocabulary = (
            None if vocab is None else Vocabulary.read(os.fspath(vocab), spelling, job.inputs)
        )
        catalog = job.open(skip_bad, rejects)
        own = {} if captions else lists_of_directory(job.source)
        text, labels = text or own.get("text"), labels or own.get("labels")
        lists = {"text": text, "labels": labels, "captions": captions}
        rows = Joined(
            catalog, job.access, rate=rate, **{n: optional_name(x) for n, x in lists.items()}
        )
        order = _screen(job, rows, has_captions=captions is not None)
        if shuffle:  # By a hash, which no version of NumPy changes.
            order.sort(key=lambda row: utterance_seed(seed, rows.key(row)))
        texts, names = _write(job, writer, rows, order, dtype, checked_jobs(jobs))
        label_ids = {name: number for number, name in enumerate(sorted(names, key=to_bytes))}
        if isinstance(catalog, Pack):  # Ids that a model may have learned stay as they are.
            label_ids = catalog.labels if labels is None else label_ids
            if vocab is text is captions is None and (stored := catalog.vocabulary()):
                spelling = stored.spelling._replace(**asked)
                vocabulary = stored if spelling == stored.spelling else None
        if texts and not vocabulary:
            vocabulary = Vocabulary.gather(texts, spelling)
        writer.close(dtype, label_ids, vocabulary)
    return job.summary()


def _bytes_of(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size).strip())
    if not match or float(match[1]) <= 0:
        raise UsageError(f"--shard-size cannot be '{size}'", "Write bytes, or 500M or 1G.")
    return int(float(match[1]) * 1000 ** " kmgt".index(match[2].lower() or " "))


def _screen(job: TableJob, rows: Joined, *, has_captions: bool) -> list[int]:
    """The rows to write. What is known to be wrong goes to the ledger first, and together."""
    job.ledger.total = len(rows) + len(rows.faults) + len(rows.empty)
    missing = {} if has_captions else dict(rows.catalog.missing())
    job.ledger.bad(list((missing | dict(rows.faults)).items()))
    for key in rows.empty:
        job.ledger.filter(key, "it holds no frame")
    return [row for row in range(len(rows)) if not missing or rows.key(row) not in missing]


def _write(
    job: TableJob, writer: PackWriter, rows: Joined, order: list[int], dtype: str, jobs: int
) -> tuple[list[str], set[str]]:
    """Returns the texts and the labels of what was written."""

    def encode(row: int) -> tuple[Record, int, dict[str, Any]] | DataError:
        key = rows.key(row)
        try:
            array, fields = rows.load(row)
        except DataError as error:
            return skippable(error)
        try:
            if not array.size or not array.ndim:
                raise DataError("it has no frames")
            label(key)
            return encode_record(key, cast(array, dtype), fields), len(array), fields
        except DataError as error:
            return located(error, key)

    texts, names = [], set()
    batches = batched(order, lambda row: 1, _BATCH_RECORDS)
    done = in_order(
        lambda batch: [(row, encode(row)) for row in batch],
        batches,
        jobs,
        _BATCH_RECORDS,
        lambda: job.inputs.commands.stop(kill=True),
    )
    with contextlib.closing(done):
        for batch in done:
            job.ledger.bad([(rows.key(row), x) for row, x in batch if isinstance(x, DataError)])
            good = [(row, *x) for row, x in batch if not isinstance(x, DataError)]
            writer.write((row, record) for row, record, _, _ in good)
            texts += [fields["text"] for *_, fields in good if "text" in fields]
            names |= {fields["label"] for *_, fields in good if "label" in fields}
            job.count(len(good), sum(frames for _, _, frames, _ in good))
    return texts, names
