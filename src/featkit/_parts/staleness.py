"""Decide whether a finished part can be kept, and tell the user why one is made again.

`StalenessCheck.judge` is the one rule, for the command and for its workers alike. It compares the
part's record with what is wanted now, and with the files on the disk.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from featkit._corpus.variants import Variants
from featkit._options.declare import as_flag, format_option_value
from featkit._options.job import InputOptions
from featkit._parts.files import PartFiles
from featkit._parts.plan import Part
from featkit._parts.records import PartRecord, RecordOptions

_log = logging.getLogger(__name__)

_OTHER_OPTIONS = "the last run had other options"  # `report_stale_parts` says which.
_FILES_CHANGED = "its own files were removed, changed, copied or touched"
_LONGEST_SHOWN_VALUE = 40  # A whole matrix of statistics may be the value of an option.

# featkit 0.1 read only the first of joined MP4 files, and shifted the sound of some videos.
_MP4_OR_VIDEO = (
    *(".m4a", ".m4b", ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".flv", ".wmv"),
    *(".asf", ".ogv", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf"),
)


class PartVerdict(NamedTuple):
    """What is known of a part before any work."""

    record: PartRecord | None  # None if it has no record that can be read
    why_stale: str = ""  # "" if it is up to date, or was never made

    @property
    def valid_record(self) -> PartRecord | None:
        """The record, if the part is up to date."""
        return None if self.why_stale else self.record


@dataclass(frozen=True)
class StalenessCheck:
    """What this run wants of every part, beyond the part's own fingerprint."""

    files: PartFiles
    part_count: int
    options: RecordOptions

    def judge(self, part: Part) -> PartVerdict:
        """Whether the part was made from what is wanted now, and is still as it was left.

        A change behind an opaque source cannot be seen here. See `find_unprovable_parts`.
        """
        record = self.files.read_record(part.number)
        if record is None:
            if os.path.exists(self.files.archive_path(part.number)):
                return PartVerdict(None, "its record is missing, damaged or of a later featkit")
            return PartVerdict(None)
        if reason := self._why_inputs_differ(part, record):
            return PartVerdict(record, reason)
        try:
            return self._judge_files(part, record)
        except FileNotFoundError:  # Another run is replacing the part.
            return PartVerdict(record, _FILES_CHANGED)

    def _why_inputs_differ(self, part: Part, record: PartRecord) -> str:
        if record.options != self.options:
            return _OTHER_OPTIONS
        if record.parts != self.part_count:
            return f"the last run had {record.parts} parts, and this one has {self.part_count}"
        if record.inputs != part.fingerprint.inputs:
            return "its lines of the lists have changed, or the size or time of its audio"
        if self._has_corrected_values(part, record):
            return f"featkit {record.featkit} made it, and its values have since been corrected"
        if record.identity not in ("", part.fingerprint.identity):
            return "audio of the same size and time was replaced, moved or touched"
        return ""

    def _has_corrected_values(self, part: Part, record: PartRecord) -> bool:
        """Whether an earlier featkit made the part, in one of the ways that it got wrong."""
        if _ignored_a_cast(part, record):
            return True
        if not record.featkit.startswith("0.1."):
            return False
        if self.files.has_statistics and "pad_to" in record.options:
            return True  # Its statistics counted the padding.
        if "speed" in record.options:
            return True  # A mix, or audio of over 16 bits, had no floor.
        if _lacks_lhotse_padding(part, record):
            return True
        return any(
            source.name.lower().endswith(_MP4_OR_VIDEO)
            for utterance in part.utterances
            for source in utterance.source.parts or [utterance.source]
        )

    def _judge_files(self, part: Part, record: PartRecord) -> PartVerdict:
        if not self.files.is_intact(part.number, record):
            return PartVerdict(record, _FILES_CHANGED)
        checksum = self.files.statistics_checksum(part.number)
        if record.identity:
            return PartVerdict(record, "" if record.checksum == checksum else _FILES_CHANGED)
        # A record of version 1 has no identity and no checksum. It vouches only for audio that has
        # not been touched since it was written, and is brought up to date when it is joined.
        fingerprint = part.fingerprint
        recorded_ns = os.stat(self.files.part_record_path(part.number)).st_mtime_ns
        last_change_ns = fingerprint.last_change_ns
        if self.files.has_statistics:
            statistics = os.stat(self.files.statistics_path(part.number))
            last_change_ns = max(last_change_ns, statistics.st_ctime_ns)
        if last_change_ns > recorded_ns or fingerprint.opaque_source:
            reason = "its record, of an earlier featkit, cannot vouch for its audio"
            return PartVerdict(record, reason)
        return PartVerdict(
            replace(record, identity=fingerprint.identity, checksum=checksum, provisional=True)
        )


def find_unprovable_parts(
    files: PartFiles, parts: Sequence[Part], finished: Mapping[int, PartRecord], *, joins: bool
) -> set[int]:
    """The `finished` parts that must be made again, since their audio may have changed unseen.

    These are the parts with an opaque source. A run that `joins` keeps those that runs with
    `--part` have just made for it, or all their work would be done twice. The user is warned of
    every part that is kept without proof.
    """
    of_version_1: list[int] = []
    trusted: dict[int, str] = {}  # each with its opaque source
    unprovable: dict[int, str] = {}
    for number, _, fingerprint in parts:
        if number not in finished:
            continue
        is_provisional = finished[number].provisional
        if not fingerprint.opaque_source:
            if is_provisional:
                of_version_1.append(number)
        elif is_provisional and joins:
            trusted[number] = fingerprint.opaque_source
        else:
            unprovable[number] = fingerprint.opaque_source
    if of_version_1:
        _log.warning(
            "keeping %s of an earlier featkit, which cannot tell whether a link or a folder now "
            "leads to other audio of the same size and time. If so, delete the archives.",
            _name_archives(files, of_version_1),
        )
    if trusted:
        _log.warning(
            "keeping %s from --part, though %s may give other audio by now",
            _name_archives(files, trusted),
            trusted[min(trusted)],
        )
    if unprovable:
        _log.info(
            "making %s again: it cannot be told whether %s still gives the same audio",
            _name_archives(files, unprovable),
            unprovable[min(unprovable)],
        )
    return set(unprovable)


def report_readable_again(files: PartFiles, part_numbers: Mapping[str, int]) -> None:
    """Say that parts are made again for these keys, which an earlier run had to skip."""
    if part_numbers:
        archives = _name_archives(files, set(part_numbers.values()))
        _log.info("making %s again: %s can be read now", archives, min(part_numbers))


def report_stale_parts(
    check: StalenessCheck, verdicts: Mapping[int, PartVerdict], defaults: RecordOptions
) -> None:
    """Give one line for each reason. Other options get a warning, as they may be a mistake."""
    by_changed_options: dict[str, list[int]] = defaultdict(list)
    by_reason: dict[str, list[int]] = defaultdict(list)
    for number, (record, reason) in verdicts.items():
        if record and reason == _OTHER_OPTIONS:
            changes = _describe_changes(record.options, check.options, defaults)
            by_changed_options[changes].append(number)
        elif reason:
            by_reason[reason].append(number)
    for changes, numbers in by_changed_options.items():
        archives = _name_archives(check.files, numbers)
        _log.warning("replacing %s: the last run had another %s", archives, changes)
    for reason, numbers in by_reason.items():
        _log.info("making %s again: %s", _name_archives(check.files, numbers), reason)


def _describe_changes(old: RecordOptions, new: RecordOptions, defaults: RecordOptions) -> str:
    """For example, "--low-freq (20, now 40), --num-mel-bins (80, now 40)"."""
    if old.get("features") != new.get("features"):
        return f"kind of features ({old.get('features')}, now {new.get('features')})"
    # A record implies --compress by having a method.
    old = defaults | old | {"compress": "compression_method" in old}
    new = defaults | new | {"compress": "compression_method" in new}
    changes = []
    for name in sorted(old | new):
        if old.get(name) != new.get(name):
            was = _show_value(old.get(name, ""))
            now = _show_value(new.get(name, ""))
            changes.append(as_flag(name) if was == now else f"{as_flag(name)} ({was}, now {now})")
    return ", ".join(changes)


def _show_value(value: object) -> str:
    text = format_option_value(value) or "none"
    return text if len(text) <= _LONGEST_SHOWN_VALUE else f"{text[:_LONGEST_SHOWN_VALUE]}..."


def _name_archives(files: PartFiles, numbers: Iterable[int]) -> str:
    """For example, "/data/out.3.ark and 2 more"."""
    first, *others = sorted(numbers)
    archive = files.archive_path(first)
    return f"{archive} and {len(others)} more" if others else archive


def _lacks_lhotse_padding(part: Part, record: PartRecord) -> bool:
    """Whether one of lhotse's cuts came out shorter than stated, where it is now padded."""
    variants = _variants_of(record)
    # The chunks of a line add up to it, and each of its channels is as long as the others.
    by_channel: dict[tuple[str, int | None], float] = defaultdict(float)
    for key, seconds in zip(record.keys, record.seconds, strict=True):
        line, variant = variants.parse(key)
        by_channel[line, variant.channel] += seconds
    made_seconds = {line: seconds for (line, _), seconds in by_channel.items()}
    for key, _, segment, _, _ in part.utterances:
        stated = segment.constraints if segment and key in made_seconds else None
        if segment and stated and stated.rate and stated.times in ("exact", "whole"):
            end = min(segment.end, stated.recording_seconds or segment.end)
            if (end - segment.start - made_seconds[key]) * stated.rate > 0.5:
                return True
    return False


def _ignored_a_cast(part: Part, record: PartRecord) -> bool:
    """Whether a row of a table came out at another rate, or with more channels, than it states."""
    if not part.utterances.has_shards:
        return False
    casts = {key: source.cast for key, source, *_ in part.utterances if source.cast}
    if not casts:
        return False
    variants = _variants_of(record)
    multichannel = set(record.multichannel or ())
    for position, (key, made_rate) in enumerate(zip(record.keys, record.rates, strict=True)):
        rate, channels = casts.get(variants.line_of(key), (0, 0))
        if rate not in (0, made_rate) or (channels == 1 and position in multichannel):
            return True
    return False


def _variants_of(record: PartRecord) -> Variants:
    """Only the record's options tell which line of the list each of its keys is from."""
    names = record.options.keys() & {"speed", "channel", "chunk"}
    options: dict[str, Any] = {name: record.options[name] for name in names}
    return Variants(InputOptions(**options))
