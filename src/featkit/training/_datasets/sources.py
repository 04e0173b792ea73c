"""What a dataset asks of each of its sources, and what it works out over all of them.

A source is one table, pack or corpus. Its records are numbered by *row*, from 0. A dataset may have
several sources, which must then agree on their keys, fields and labels.
"""

import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from featkit._errors import DataError, UsageError
from featkit._rows import Array
from featkit.training._datasets.options import DatasetOptions, ListPerSource
from featkit.training._datasets.selection import Int64s

_log = logging.getLogger(__name__)

Item = dict[str, Any]  # what a dataset serves: a record's fields, by name


class RecordSource(Protocol):
    """What can be known of a source's records without loading their features or their audio."""

    name: str
    size: int  # the number of rows in use: all, or the first `limit`
    has_label_sequences: bool  # integers such as alignments, in place of classes

    def __len__(self) -> int:
        """The number of all its records, whatever the `limit`."""

    def key(self, row: int) -> str: ...

    def peek(self, row: int) -> Item:
        """Return a record's small fields, such as `text` and `label`, as cheaply as can be."""

    def durations(self, rows: Int64s) -> Array:
        """Return the seconds of audio in these records, before any speed. NaN means unknown."""

    def lengths(self, rows: Int64s, times_served: Int64s) -> Int64s:
        """Return the lengths that these records will have when loaded, before the dataset's steps.

        A length can depend on `times_served`, because that seeds the record's speed.
        """

    def labels(self) -> Iterable[Hashable]:
        """The classes of all records, perhaps with repeats."""

    def stored_label_ids(self) -> Mapping[Any, int]:
        """The map from labels to ids that was stored with the records, or an empty one."""

    def fingerprint(self) -> int:
        """A checksum of the records in use. Loader states store it, so it must not change."""


def check_shared_keys(
    sources: Sequence[RecordSource],
    suspect_rows: Sequence[Iterable[int]],
    **lists: ListPerSource,
) -> None:
    """Warn if two sources have a key in common. If one of `lists` serves both, that is an error.

    Only the `suspect_rows` of each source are looked at.
    """
    first_source: dict[str, RecordSource] = {}
    repeats: list[tuple[str, RecordSource]] = []
    for source, rows in zip(sources, suspect_rows, strict=True):
        for key in map(source.key, rows):
            if first_source.setdefault(key, source) is not source:
                repeats.append((key, source))
    if not repeats:
        return

    key, source = repeats[0]
    both = f"{first_source[key].name} and {source.name}"
    cause = f"{len(repeats)} keys come again, such as {key} in {both}"
    for keyword, given in lists.items():
        if given is not None and not isinstance(given, list | tuple):
            hint = f"Give {keyword} a list for each source, which may be the same file."
            raise DataError(f"{cause}, and would share their lines of {keyword}", hint)
    _log.warning("%s. Records with one key get the same augmentation.", cause)


def have_label_sequences(sources: Sequence[RecordSource], options: DatasetOptions) -> bool:
    """Whether the labels are sequences of integers. Refuse them beside classes or ids."""
    with_sequences = [source for source in sources if source.has_label_sequences]
    if not with_sequences:
        return False
    cause = f"the labels of {with_sequences[0].name} are sequences of integers"
    if options.label_ids or options.background:
        raise UsageError(f"{cause}, which are not numbered", "Drop label_ids and background.")
    for source in sources:
        if not source.has_label_sequences and (source.stored_label_ids() or list(source.labels())):
            hint = "Give labels a list of the same kind for each source."
            raise DataError(f"{cause}, and those of {source.name} are classes", hint)
    return True


def number_labels(sources: Sequence[RecordSource], *, background: bool) -> dict[Any, int]:
    """Return the map from labels to ids: the one that all sources store, or else by sorted order.

    All records count, whatever the limits, so that a trial run has the same classes as a full one.
    With `background`, the id 0 is left free.
    """
    stored_maps = [source.stored_label_ids() for source in sources]
    ids = stored_maps[0]
    if not ids or any(other != ids for other in stored_maps):
        labels: set[Any] = set()
        for source, stored in zip(sources, stored_maps, strict=True):
            labels.update(stored or source.labels())
        numbers_then_names = sorted(labels, key=lambda label: (isinstance(label, str), label))
        ids = {label: number for number, label in enumerate(numbers_then_names)}
    shift = 1 if background and min(ids.values(), default=1) == 0 else 0
    return {label: number + shift for label, number in ids.items()}
