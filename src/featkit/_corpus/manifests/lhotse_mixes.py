"""lhotse's `MixedCut` and `PaddingCut`, as sources that hold a `Mix`.

Padding, appending and adding noise all make a `MixedCut`: a list of tracks, each with a cut, an
offset in seconds and perhaps an SNR. Each offset and each duration is rounded to samples by itself,
and so is the duration of the whole, as in lhotse's `load_audio`.
"""

import math
from typing import NamedTuple

from featkit import _limits as limits
from featkit._audio.mixes import Mix, MixTrack
from featkit._audio.segments import ManifestConstraints, Segment, lhotse_samples
from featkit._audio.sources import AudioSource
from featkit._corpus.manifests.lhotse_recordings import (
    SAVE_AUDIO_HINT,
    channel_numbers_of,
    no_recording_error,
    parse_transforms,
    rate_of,
    stretch_of_cut,
)
from featkit._corpus.reading import ManifestPaths, UnsupportedUtterance
from featkit._errors import DataError
from featkit._io.lhotse_records import (
    FIX_LINE_HINT,
    CutTrack,
    duration_of,
    number,
    objects,
    reference_track,
    tracks_of,
)
from featkit._io.records import RecordFields

ANY_CHANNEL = -1  # lhotse's channel for a supervision that is on no channel in particular
_MAX_SNR = 1000  # decibels, either way. Far more would overflow the gain.
_MAX_NAMED_PARTS = 3


def is_padded_or_mixed(cut: RecordFields) -> bool:
    return "tracks" in cut or cut.get("type") == "PaddingCut"


def source_of_mix(
    key: str, line: int, cut: RecordFields, paths: ManifestPaths
) -> tuple[AudioSource, Segment]:
    """Return the source of a `MixedCut` or a `PaddingCut`, and the segment that is all of it."""
    parser = _MixParser(paths)
    mix = parser.parse(cut) if "tracks" in cut else _silence(cut)
    if (padding := mix.length - parser.recorded_samples) > limits.PADDING_SAMPLES:
        cause = f"has {padding} samples of padding, and the most is {limits.PADDING_SAMPLES}"
        raise UnsupportedUtterance(cause, "Durations and offsets are in seconds.")

    parts = tuple(parser.part_numbers)
    name = " + ".join(map(str, parts[:_MAX_NAMED_PARTS])) or "padding"
    if len(parts) > _MAX_NAMED_PARTS:
        name += f" + {len(parts) - _MAX_NAMED_PARTS} more"
    seconds = mix.length / mix.rate
    channels = tuple(range(mix.channels)) if mix.channels > 1 else ()
    constraints = ManifestConstraints(
        mix.rate, chosen=channels, times="whole", recording_seconds=seconds
    )
    segment = Segment(key, key, 0.0, seconds, None if channels else 0, line, constraints)
    return AudioSource(name, kind="mixed", parts=parts, mix=mix), segment


def _silence(padding: RecordFields) -> Mix:
    if padding.get("num_samples") is None:
        raise no_recording_error(has_features="num_frames" in padding)
    rate = rate_of(padding)
    length = _padding_samples(padding, rate)
    return Mix(rate, 1, length, length)


def _padding_samples(padding: RecordFields, rate: int) -> int:
    duration = number(padding, "duration")
    if duration < 0:
        raise DataError(f"its padding lasts {duration:g} s", FIX_LINE_HINT)
    return lhotse_samples(duration, rate)


class _MixParser:
    """Parses one mix, with any mixes within it, and collects the recordings that they need."""

    def __init__(self, paths: ManifestPaths) -> None:
        self._paths = paths
        self.part_numbers: dict[AudioSource, int] = {}
        self.recorded_samples = 0  # of the audible tracks that are no padding

    def parse(self, cut: RecordFields) -> Mix:
        listed = tracks_of(cut)
        reference = reference_track(listed)
        used = [track for track in listed if track.is_audible or track is reference]
        sounds = [self._sound_of(track) for track in used if not track.is_padding]
        rates = {sound.rate for sound in sounds}
        rates.update([rate_of(track.cut) for track in used if track.is_padding and not sounds])
        if len(rates) > 1:
            cause = f"has tracks at {min(rates)} and at {max(rates)} Hz"
            raise UnsupportedUtterance(cause, "Have lhotse resample them before it mixes them.")
        [rate] = rates

        audible = [track for track in used if track.is_audible]
        tracks: list[MixTrack] = []
        reference_number = None
        for sound in sounds:
            if sound.track is reference:
                reference_number = len(tracks)
            # lhotse never scales a first track that is its own reference.
            is_scaled = not (sound.track is reference is audible[0])
            snr = _snr_of(sound.track, reference) if is_scaled else None
            offset = lhotse_samples(sound.track.offset, rate)
            tracks.append(MixTrack(sound.sound, sound.parts, offset, snr, sound.track.is_audible))

        heard = [sound for sound in sounds if sound.track.is_audible]
        spans = [(sound.track, sound.length) for sound in heard]
        spans += [(x, _padding_samples(x.cut, rate)) for x in audible if x.is_padding]
        ends = [
            lhotse_samples(x.offset, rate) + size for x, size in spans if size or x is audible[0]
        ]
        length = lhotse_samples(duration_of(cut), rate)
        channels = _channels_of_mix(heard)
        return Mix(rate, channels, length, max(ends), tuple(tracks), reference_number, _volume(cut))

    def _sound_of(self, track: CutTrack) -> "_Sound":
        if "tracks" in track.cut:
            mix = self.parse(track.cut)
            return _Sound(track, mix, (), mix.rate, mix.channels, mix.length)
        try:
            sources, segment = stretch_of_cut("", 0, track.cut, self._paths)
        except UnsupportedUtterance as error:
            raise UnsupportedUtterance(f"has a track that {error.message}", error.hint) from None
        constraints = segment.constraints
        assert constraints

        channels = constraints.chosen if segment.channel is None else (segment.channel,)
        if len(channels) > 1:  # lhotse gives them in the order of the files, and not of the cut.
            order = {channel: place for place, channel in enumerate(constraints.numbers)}
            channels = tuple(sorted(set(channels), key=lambda x: order.get(x, x)))
        _renumber_supervisions(track.cut, channels)
        segment = segment._replace(channel=None, constraints=constraints._replace(chosen=channels))

        numbers = self.part_numbers
        parts = tuple([numbers.setdefault(source, len(numbers)) for source in sources])
        length = round((segment.end - segment.start) * constraints.rate)
        self.recorded_samples += length if track.is_audible else 0
        return _Sound(track, segment, parts, constraints.rate, len(channels), length)


class _Sound(NamedTuple):
    """A track that is no padding, once its cut has been parsed."""

    track: CutTrack
    sound: Segment | Mix
    parts: tuple[int, ...]
    rate: int
    channels: int
    length: int


def _snr_of(track: CutTrack, reference: CutTrack | None) -> float | None:
    if track.snr is None:
        return None
    if abs(track.snr) > _MAX_SNR:
        raise DataError(f"one of its tracks has an snr of {track.snr:g} dB", FIX_LINE_HINT)
    if reference is None:
        cause = "has an SNR for every track, so that none is their reference"
        raise UnsupportedUtterance(cause, "lhotse refuses it too. Remove the snr of one track.")
    return track.snr


def _channels_of_mix(sounds: list[_Sound]) -> int:
    several = {sound.channels for sound in sounds} - {1}
    if len(several) > 1:
        cause = f"has tracks of {min(several)} and of {max(several)} channels"
        raise UnsupportedUtterance(cause, "lhotse refuses it too. Give them the same channels.")
    return max(several, default=1)


def _volume(mixed_cut: RecordFields) -> float:
    """Return the factor of the transforms on the sum. Any other would contradict its duration."""
    changes = parse_transforms(mixed_cut)
    for name, _ in changes:
        if name != "Volume":
            cause = f"has the transform {name} on its mix, which featkit applies only to tracks"
            raise UnsupportedUtterance(cause, SAVE_AUDIO_HINT)
    return math.prod([factor for _, factor in changes], start=1.0)


def _renumber_supervisions(cut: RecordFields, channels: tuple[int, ...]) -> None:
    """Put a track's supervisions on the channels of the mix, which count from 0."""
    for supervision in objects(cut, "supervisions"):
        stated = supervision.get("channel", ANY_CHANNEL)
        if len(channels) == 1 or stated == ANY_CHANNEL:  # One channel is heard on all.
            supervision["channel"] = ANY_CHANNEL
        else:
            places = [channels.index(x) for x in channel_numbers_of(stated) if x in channels]
            supervision["channel"] = places or ANY_CHANNEL
