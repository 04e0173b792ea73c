"""The audio of a `Mix`: a view of a clip for each of its tracks, added up as lhotse does it.

A track with an SNR is scaled so that its energy is that many decibels below the reference track's.
An energy is the mean square of a whole track, over all its channels. So it does not depend on where
the track lies, or on how much of it overlaps the reference. The sum is not clipped.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from featkit._audio.base import ALL_CHANNELS, ALL_SAMPLES, MIX_CHANNELS, Audio, Samples
from featkit._audio.clips import Clip
from featkit._audio.mixes import Mix
from featkit._audio.mixing_kernels import sum_of_squares, write_scaled
from featkit._audio.recordings import RecordingOpener
from featkit._audio.segments import Segment
from featkit._audio.small_files import read_small_files
from featkit._audio.sources import AudioSource
from featkit._audio.views import AudioView, GatheredChannels, combine_channels
from featkit._corpus.lists import UnusableUtterance
from featkit._corpus.views import as_described, padded_at_end
from featkit._engines.constants import INT16_SCALE
from featkit._errors import DataError, with_location
from featkit._jit.arena import Arena
from featkit._rows import LONG_BYTES, split_into_spans

_BLOCK_SAMPLES = 2**20  # of a track, whose energy is measured at a time
_INT16_ENCODINGS = ("PCM_16", "FLAC PCM_16")


SmallTracks = Mapping[AudioSource, Audio | None]


def read_small_tracks(sources: Iterable[AudioSource], recordings: RecordingOpener) -> SmallTracks:
    """Read, in one native call, the small files of which a track of these mixes takes all."""
    whole = {
        source.parts[number]: None
        for source in sources
        for sound, parts, *_ in (source.mix.tracks if source.mix else ())
        if isinstance(sound, Segment) and sound.constraints and sound.constraints.times == "whole"
        for number in parts
    }
    files = [file for file in whole if not recordings.is_shared(file)]
    if not files or sum(file.size for file in files) > LONG_BYTES:
        return {}
    # They get memory of their own, since a long mix is read after its batch has ended.
    return dict(zip(files, read_small_files(files, Arena()), strict=True))


def open_mix(source: AudioSource, recordings: RecordingOpener, small: SmallTracks | None) -> Audio:
    """Open a "mixed" source that has been located. Give its `small` tracks if they are read."""
    assert source.mix
    if small is None:
        small = read_small_tracks([source], recordings)
    opened = []
    for part in source.parts:
        try:
            opened.append(small.get(part) or recordings.open(part))
        except DataError as error:
            raise (with_location(error, str(part)) if len(source.parts) > 1 else error) from None
    return _audio_of_mix(source.mix, opened)


def _audio_of_mix(mix: Mix, parts: Sequence[Audio]) -> Audio:
    clips = []
    for track in mix.tracks:
        if isinstance(track.sound, Mix):
            inner = _audio_of_mix(track.sound, parts)
            clips.append(Clip(inner, 0, track.sound.length, ALL_CHANNELS))
        else:
            clips.append(_clip_of_segment(track.sound, [parts[number] for number in track.parts]))
    return padded_at_end(MixedAudio(mix, clips), 0, mix.length)


def _clip_of_segment(segment: Segment, files: Sequence[Audio]) -> Clip:
    assert segment.constraints
    try:
        recording = files[0] if len(files) == 1 else GatheredChannels.of_all(files)
        audio, segment = as_described(recording, segment, segment.constraints)
        first, stop = segment.samples(audio.rate, ALL_SAMPLES, "nearest")
        if (available := audio.reach(stop)) < stop:
            raise UnusableUtterance(segment.why_outside(available / audio.rate, overshoot=0))
    except UnusableUtterance as error:
        cause = f"has a track of {segment.recording} that {error.message}"
        raise UnusableUtterance(cause, error.hint) from None
    return Clip(audio, first, stop, ALL_CHANNELS)


class MixedAudio(Audio):
    """The sum of `clips`, which are the tracks of `mix` with all their channels."""

    encoding = "mix"
    decodes_on_each_read = True

    def __init__(self, mix: Mix, clips: Sequence[Clip]) -> None:
        self.rate = mix.rate
        self.channels = mix.channels
        self.remark = next((clip.audio.remark for clip in clips if clip.audio.remark), "")
        self._mix = mix
        self._clips = clips
        # These need the samples, so the first read sets them.
        self._gains: list[float] | None = None
        self._is_int16 = _only_places_int16(mix, clips)

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self._mix.length, self._mix.end_of_tracks)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        already_read: dict[int, Samples] = {}  # whole tracks, by their numbers
        if self._gains is None:
            self._gains = self._measure_gains(already_read)
        columns = self.channels if channel < 0 else 1
        is_int16 = self._is_int16 and channel != MIX_CHANNELS
        dtype = np.dtype(np.int16 if is_int16 else np.float32)
        memory = arena.take((stop - first) * columns * dtype.itemsize)
        total: Samples = memory.view(dtype).reshape(-1, columns)
        filled = 0  # Up to here, `total` holds the sum so far. The rest has not been written.

        for number, (track, clip) in enumerate(zip(self._mix.tracks, self._clips, strict=True)):
            low = max(first, track.offset)
            high = min(stop, track.offset + clip.length)
            if low >= high or not track.is_audible:
                continue
            span = low - track.offset, high - track.offset
            if number in already_read:
                frames = already_read[number][slice(*span)]
            else:
                frames = _read_frames(clip, *span)
            if frames.shape[1] > columns:
                frames = frames[:, channel : channel + 1]

            start, end = low - first, high - first
            overlaps = start < filled
            total[filled : end if overlaps else start] = 0
            if is_int16:
                total[start:end] = frames
            else:
                scale = self._gains[number] / _full_scale(frames)
                write_scaled(total[start:end], frames, scale, adds=overlaps)
            filled = max(filled, end)
        total[filled:] = 0

        if channel == MIX_CHANNELS and columns > 1:
            return combine_channels(list(total.T), MIX_CHANNELS)
        return total if channel == ALL_CHANNELS else total.reshape(-1)

    def _measure_gains(self, already_read: dict[int, Samples]) -> list[float]:
        """Return each track's factor. Short tracks that are read for it go into `already_read`."""
        mix = self._mix
        gains = [mix.volume] * len(mix.tracks)
        snrs = {number: x.snr for number, x in enumerate(mix.tracks) if x.snr is not None}
        if not snrs or mix.reference is None:
            return gains

        energies = {}
        kept_bytes = 0
        for number in {mix.reference, *snrs}:
            clip = self._clips[number]
            total = 0.0
            for span in split_into_spans(clip.length, _BLOCK_SAMPLES // clip.audio.channels):
                frames = _read_frames(clip, *span)
                total += sum_of_squares(frames) / _full_scale(frames) ** 2
                if len(frames) == clip.length and kept_bytes < LONG_BYTES:
                    already_read[number] = frames
                    kept_bytes += frames.nbytes
            energies[number] = total / max(1, clip.length * clip.audio.channels)

        reference_energy = energies[mix.reference]
        for number, snr in snrs.items():
            if (
                reference_energy > 0 and energies[number] > 0
            ):  # Beside silence, an SNR means nothing.
                gains[number] *= math.sqrt(reference_energy * 10 ** (-snr / 10) / energies[number])
        return gains


def _only_places_int16(mix: Mix, clips: Sequence[Clip]) -> bool:
    """Whether the tracks are files of 16 bits, one after another and unscaled, as with padding."""
    end = 0
    for track, clip in zip(mix.tracks, clips, strict=True):
        is_int16 = clip.audio.encoding in _INT16_ENCODINGS and not isinstance(clip.audio, AudioView)
        if not is_int16 or track.snr is not None or track.offset < end:
            return False
        end = track.offset + clip.length
    return mix.volume == 1


def _read_frames(clip: Clip, first: int, stop: int) -> Samples:
    """Return some samples of a track, with a column for each channel."""
    samples = clip.audio.read(clip.first + first, clip.first + stop, clip.channel_to_read, Arena())
    return samples.reshape(stop - first, -1)


def _full_scale(samples: Samples) -> float:
    return INT16_SCALE if samples.itemsize == 2 else 1.0
