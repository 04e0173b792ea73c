"""The audio of one of lhotse's recordings, and the stretch of it that a cut takes.

A recording has `sources`, each a file, a command or some bytes that hold some of its channels. It
may have `transforms`, such as a change of speed.
"""

from collections.abc import Sequence

from featkit import _limits as limits
from featkit._audio.segments import ManifestConstraints, Segment, round_as_lhotse
from featkit._audio.sources import AudioSource
from featkit._corpus.reading import ManifestPaths, UnsupportedUtterance
from featkit._errors import DataError
from featkit._io.lhotse_records import FIX_LINE_HINT, count, number, objects, required
from featkit._io.record_values import parse_text
from featkit._io.records import RecordFields

SAVE_AUDIO_HINT = "Have lhotse write such audio to files first, with save_audios."
_SLOWEST_SPEED = 0.1
_FASTEST_SPEED = 10
# The transforms that featkit applies: the argument of each, and its least and greatest value.
_TRANSFORMS = {
    "Speed": ("factor", _SLOWEST_SPEED, _FASTEST_SPEED),
    "Volume": ("factor", -1e6, 1e6),
    "Resample": ("source_sampling_rate", limits.LOWEST_RATE, limits.HIGHEST_RATE),
}


def stretch_of_cut(
    key: str, line: int, cut: RecordFields, paths: ManifestPaths
) -> tuple[list[AudioSource], Segment]:
    """Return the sources that hold the channels of a `MonoCut` or a `MultiCut`, and its segment."""
    recording = cut.get("recording")
    if not isinstance(recording, dict):
        raise no_recording_error("features" in cut)
    name = parse_text(required(recording, "id"), "id")
    start, duration = times_of(cut)
    channels = channel_numbers_of(cut.get("channel", 0))
    sources, constraints = audio_of_recording(recording, paths, channels)
    channel = channels[0] if len(channels) == 1 else None
    if channel is None:
        constraints = constraints._replace(chosen=channels)
    start, end, constraints = round_as_lhotse(
        start, duration, constraints, recording.get("num_samples")
    )
    return sources, Segment(key, name, start, end, channel, line, constraints)


def no_recording_error(has_features: bool) -> UnsupportedUtterance:
    hint = "Give cuts that have their audio."
    if has_features:
        hint = "It has stored features: give it to convert, pack or FeatureDataset."
    return UnsupportedUtterance("is a cut with no recording", hint)


def times_of(record: RecordFields) -> tuple[float, float]:
    """Return the start and the duration of a cut or a supervision."""
    start = number(record, "start")
    duration = number(record, "duration")
    if start < 0 or duration <= 0:
        raise DataError(f"it starts at {start:g} s and lasts {duration:g} s", FIX_LINE_HINT)
    return start, duration


def rate_of(record: RecordFields) -> int:
    rate = count(record, "sampling_rate")
    if not limits.LOWEST_RATE <= rate <= limits.HIGHEST_RATE:
        raise DataError(f"its sampling_rate is {rate}", FIX_LINE_HINT)
    return rate


def channel_numbers_of(value: object) -> tuple[int, ...]:
    """Parse the number of one channel, or a list of them."""
    numbers = value if isinstance(value, list) and value else [value]
    if numbers == [0] and numbers[0] is not False:
        return (0,)
    return tuple([count({"channel": each}, "channel") for each in numbers])


def audio_of_recording(
    recording: RecordFields, paths: ManifestPaths, wanted_channels: Sequence[int] | None
) -> tuple[list[AudioSource], ManifestConstraints]:
    """Return the sources of the wanted channels, and what the recording says of them.

    Every file's path is resolved in the record itself, so that new cuts name it where it was found.
    """
    sources = []
    numbers: list[int] = []  # of the channels of those sources
    for source in objects(recording, "sources"):
        channels = channel_numbers_of(required(source, "channels"))
        path = source.get("source")
        if source.get("type") == "file" and isinstance(path, str):
            source["source"] = paths.source(parse_text(path, "source").strip()).name
        if wanted_channels is None or not set(channels).isdisjoint(wanted_channels):
            sources.append(_parse_source(source))
            numbers += channels
    if not sources:
        raise DataError("none of its recording's sources has its channel", FIX_LINE_HINT)
    return sources, constraints_of(recording, tuple(numbers))


def constraints_of(recording: RecordFields, numbers: tuple[int, ...]) -> ManifestConstraints:
    """Return what a recording says of its audio. `numbers` are the channels that are opened."""
    return ManifestConstraints(
        rate_of(recording),
        parse_transforms(recording),
        () if numbers == tuple(range(len(numbers))) else numbers,
        has_video=any(source.get("video") for source in recording["sources"]),
    )


def _parse_source(source: RecordFields) -> AudioSource:
    # The readers of Shar and of a live CutSet put the audio that they have into the record.
    if isinstance(at_hand := source.get("source"), AudioSource):
        return at_hand
    kind = source.get("type")
    if kind not in ("file", "command", "url"):
        hint = "Give the Shar folder as AUDIO." if "shar" in str(kind) else SAVE_AUDIO_HINT
        raise UnsupportedUtterance(f"has a source of the type {kind!r}", hint)
    name = parse_text(required(source, "source"), "source").strip()
    if kind == "command":
        return AudioSource(f"{name.removesuffix('|').rstrip()} |")
    if not name or name.endswith("|"):
        raise DataError(f"its source is the {kind} {name!r}", "A command has the type command.")
    return AudioSource(name)


def parse_transforms(record: RecordFields) -> tuple[tuple[str, float], ...]:
    """Return the transforms of a recording or a mix, as `ManifestConstraints.changes` has them."""
    transforms = objects(record, "transforms")
    if not transforms:
        return ()
    if len(transforms) > limits.TRANSFORMS:
        cause = f"has {len(transforms)} transforms, and the most is {limits.TRANSFORMS}"
        raise UnsupportedUtterance(cause, SAVE_AUDIO_HINT)
    changes = tuple(map(_parse_transform, transforms))
    # From the last step back, this is how many samples a step must give for one of the result's.
    speed = 1.0
    for name, factor in reversed(changes):
        if name == "Speed":
            speed *= factor
        if not _SLOWEST_SPEED <= speed <= _FASTEST_SPEED:
            cause = f"has Speeds that come to a factor of {speed:g}"
            raise UnsupportedUtterance(cause, f"It can be {_SLOWEST_SPEED} to {_FASTEST_SPEED}.")
    return changes


def _parse_transform(transform: RecordFields) -> tuple[str, float]:
    name = transform.get("name")
    arguments = transform.get("kwargs")
    if not (isinstance(name, str) and name in _TRANSFORMS and isinstance(arguments, dict)):
        cause = f"has the transform {name}, which featkit does not apply"
        hint = f"It applies Speed, Volume and Resample. {SAVE_AUDIO_HINT}"
        raise UnsupportedUtterance(cause, hint)
    argument, least, greatest = _TRANSFORMS[name]
    value = number(arguments, argument)
    if not least <= value <= greatest:
        cause = f"has a {name} with the {argument} {value:g}"
        raise UnsupportedUtterance(cause, f"It can be {least} to {greatest}.")
    return name, value
