"""What the readers of lhotse's audio and of its stored features both take from its records.

A *cut* is a stretch of a recording, of stored features, or of both. A `PaddingCut` is silence. A
`MixedCut` has *tracks*: cuts that each start at an offset, and may be scaled to an SNR.

A million cuts make ten million calls of the functions for fields, so each first takes what is
plainly right.
"""

import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np

from featkit._errors import DataError
from featkit._io.record_values import NUMBER_LIMIT, parse_count, parse_number, parse_text
from featkit._io.records import RecordFields

FIX_LINE_HINT = "Fix the line."
# A supervision may reach this far beyond its cut before the text deserves a warning.
MAX_OVERHANG_SECONDS = 0.1
_PARSED_TRACKS: Any = object()  # as the name of a field, which no JSON can spell
_PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


# Fields


def required(record: RecordFields, name: str) -> Any:
    value = record.get(name)
    if value is None or value == "":
        raise DataError(f"it has no {name}", FIX_LINE_HINT)
    return value


def number(record: RecordFields, name: str) -> float:
    value: Any = record.get(name)
    if type(value) in (float, int) and 0 <= value < NUMBER_LIMIT:
        return float(value) or 0.0  # never -0.0
    return parse_number(required(record, name), name) or 0.0


def count(record: RecordFields, name: str) -> int:
    value = record.get(name)
    if type(value) is int and 0 <= value < NUMBER_LIMIT:
        return value
    return parse_count(required(record, name), name) or 0


def objects(record: RecordFields, name: str) -> list[RecordFields]:
    """Return a list of objects, which may be missing."""
    found = record.get(name) or []
    if not isinstance(found, list) or (found and set(map(type, found)) != {dict}):
        raise DataError(f"its {name} are not a list of objects", FIX_LINE_HINT)
    return found


# Mixed cuts


class CutTrack(NamedTuple):
    cut: RecordFields  # It may be a mix itself.
    offset: float  # in seconds
    snr: float | None  # in decibels, of the reference track over this one
    is_padding: bool
    is_audible: bool  # A muted track serves only as the reference.
    is_marked_as_reference: bool


def tracks_of(mixed_cut: RecordFields) -> list[CutTrack]:
    """All the tracks of a `MixedCut`, of which at least one is audible.

    Its audio, its duration and its text all need them, so they are kept in the record.
    """
    tracks: list[CutTrack] | None = mixed_cut.get(_PARSED_TRACKS)
    if tracks is None:
        tracks = mixed_cut[_PARSED_TRACKS] = _parse_tracks(mixed_cut)
    return tracks


def _parse_tracks(mixed_cut: RecordFields) -> list[CutTrack]:
    records = objects(mixed_cut, "tracks")
    if isinstance(reference := mixed_cut.get("snr_reference"), dict):  # as some releases save it
        records = [*records, reference | {"mute": True, "is_snr_reference": True}]
    if not records:
        raise DataError("it has no tracks", FIX_LINE_HINT)
    are_all_muted = all(record.get("mute") for record in records)  # Then lhotse mutes none.
    tracks = []
    for record in records:
        cut = record.get("cut")
        if not isinstance(cut, dict):
            raise DataError("one of its tracks has no cut", FIX_LINE_HINT)
        offset = parse_number(record.get("offset"), "offset") or 0.0
        if offset < 0:
            raise DataError(f"one of its tracks starts at {offset:g} s", FIX_LINE_HINT)
        track = CutTrack(
            cut,
            offset,
            snr=parse_number(record.get("snr"), "snr"),
            is_padding=record.get("type", cut.get("type")) == "PaddingCut",
            is_audible=are_all_muted or not record.get("mute"),
            is_marked_as_reference=bool(record.get("is_snr_reference")),
        )
        tracks.append(track)
    return tracks


def reference_track(tracks: list[CutTrack]) -> CutTrack | None:
    """The track that the SNRs refer to: the marked one, or else the first sound with no SNR."""
    marked = [track for track in tracks if track.is_marked_as_reference]
    unscaled = [track for track in tracks if track.snr is None and not track.is_padding]
    return next(iter(marked + unscaled), None)


def duration_of(cut: RecordFields) -> float:
    """The seconds of any cut. A mix does not state them."""
    if "tracks" not in cut:
        return number(cut, "duration")
    ends = (track.offset + duration_of(track.cut) for track in tracks_of(cut) if track.is_audible)
    return round(max(ends), 8)


# Supervisions


def supervisions_of(cut: RecordFields) -> list[RecordFields]:
    """The supervisions of any cut, in the order of their starts, which count from the cut's."""
    if "tracks" in cut:
        supervisions = [
            supervision | {"start": round(number(supervision, "start") + track.offset, 8)}
            for track in tracks_of(cut)
            if track.is_audible
            for supervision in supervisions_of(track.cut)
        ]
    else:
        supervisions = objects(cut, "supervisions")
    if len(supervisions) < 2:
        return supervisions
    return sorted(supervisions, key=lambda supervision: number(supervision, "start"))


def reach_beyond(supervisions: list[RecordFields], cut: RecordFields) -> bool:
    """Whether any lies partly outside the cut, whose text then has words that it does not hold."""
    last_end = duration_of(cut) + MAX_OVERHANG_SECONDS
    for supervision in supervisions:
        start = number(supervision, "start")
        if start < -MAX_OVERHANG_SECONDS or start + number(supervision, "duration") > last_end:
            return True
    return False


def text_of(supervision: RecordFields, field: str = "") -> str | None:
    """The transcript, or that in another `field`. LibriHeavy has its own in `custom.texts`."""
    return _text_at(supervision, field or ("text" if "text" in supervision else "custom.texts"))


def speaker_of(supervision: RecordFields, field: str = "") -> str | None:
    """The speaker as the record spells it, or the one in another `field`."""
    return _text_at(supervision, field or "speaker")


def _text_at(record: RecordFields, field: str) -> str | None:
    """`a.b` is the field b within a, and `a.1` the second item. Of a list, the first counts."""
    value: Any = record
    for name in [field] if field in record else field.split("."):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(name) if isinstance(value, dict) else None
    if isinstance(value, list) and value:
        value = value[0]
    return None if value is None else parse_text(value, field)


# Live objects


def is_endless(cuts: object) -> bool:
    """Look through the layers of a lazy set, each of which holds those that it draws from."""
    name = type(cuts).__name__
    fields = getattr(cuts, "__dict__", {})
    if name == "LazyInfiniteApproximateMultiplexer":
        return True
    if name == "LazyRepeater" and fields.get("times") is None:
        return True
    inner = [fields[x] for x in ("cuts", "iterator", "source") if x in fields]
    inner += fields.get("iterators", ())
    return bool(inner) and (all if fields.get("stop_early") else any)(map(is_endless, inner))


def plain_record(value: Any) -> Any:
    """Return a copy in plain types. lhotse's own `to_dict` would copy every array in `custom`."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, list | tuple):
        return [plain_record(item) for item in value]
    if isinstance(value, dict):
        return {name: plain_record(item) for name, item in value.items()}
    if dataclasses.is_dataclass(value):
        fields = {
            name: plain_record(item) for name, item in vars(value).items() if item is not None
        }
        class_name = type(value).__name__
        if class_name.endswith("Cut"):
            return fields | {"type": class_name}
        is_transform = hasattr(type(value), "reverse_timestamps")
        return {"name": class_name, "kwargs": fields} if is_transform else fields
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
