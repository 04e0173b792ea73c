"""The matrix of a cut, as lhotse's `load_features` gives it.

`parse_features` turns a record into one of four plans. A plan knows its shape from the manifest
alone, and `open` compares that with what is stored.

    StoredStretch   some or all rows of a stored matrix
    ConstantRows    a `PaddingCut`
    PaddedFeatures  a `MixedCut` that only adds padding at the end
    MixedFeatures   any other `MixedCut`

The arithmetic has lhotse's order and types, since the values are to be the same to the bit.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from featkit import _limits as limits
from featkit._errors import DataError, with_location
from featkit._io import lhotse_records as fields
from featkit._io.lhotse_records import FIX_LINE_HINT, CutTrack
from featkit._io.record_values import parse_text
from featkit._io.records import RecordFields
from featkit._rows import Array
from featkit._tables.lhotse.storage import FeatureStorage, MatrixAddress, UnreadableCut
from featkit._tables.stored import ArrayRange, LoadedArray, StoredArray

NO_FEATURES_HINT = (
    "Have lhotse store the features of all cuts, or drop those that have none. Or have featkit "
    "compute all from the audio: give cmvn or pack a front end, such as --preset lhotse."
)
_OTHER_MANIFEST_HINT = "If the features were written again, use the manifest that came with them."

_EARLY_START_SECONDS = 1e-3  # A cut may start so much before its features.
_SHORTEST_SHIFT, _LONGEST_SHIFT = 1e-6, 1e6
_LARGEST_SNR = 1000  # in decibels, either way
# The types that lhotse can mix, and whether it takes each for the logarithm of energy.
_IS_LOGARITHMIC = {
    **dict.fromkeys(("fbank", "kaldi-fbank", "kaldifeat-fbank", "librosa-fbank"), True),
    **dict.fromkeys(("whisper-fbank", "spectrogram"), True),
    **dict.fromkeys(("kaldi-spectrogram", "kaldi-log-spectrogram"), False),
}
_LEAST_ENERGY = 1e-10
_OUTSIDE_OF_TRACK = -1000.0  # what a track adds to a mix before it starts and after it ends


class FeatureLayout(NamedTuple):
    """What a manifest says of the rows of a matrix."""

    type: str  # lhotse's name for the extractor, such as kaldi-fbank. Padding has none.
    columns: int
    frame_seconds: float
    sample_rate: int

    def frames_in(self, seconds: float) -> int:
        """lhotse's count: the nearest whole number of hops."""
        hop = round(self.frame_seconds * self.sample_rate)
        return (round(seconds * self.sample_rate) + hop // 2) // hop


_shared_layout = functools.lru_cache(maxsize=256)(FeatureLayout)  # A million cuts share one.


@dataclass(slots=True, repr=False, eq=False)
class CutFeatures:
    """The plan for a matrix."""

    layout: FeatureLayout
    frames: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frames, self.layout.columns

    def audio_rows(self) -> range:
        """From the first row that is not padding to the last."""
        return range(self.frames)

    def addresses(self) -> Iterator[MatrixAddress]:
        """The stored matrices that it is made of."""
        return iter(())

    def open(self, storage: FeatureStorage) -> StoredArray:
        raise NotImplementedError


class _DerivedArray(StoredArray):
    """The rows that a function gives."""

    def __init__(
        self,
        like: CutFeatures | StoredArray,
        dtype: DTypeLike,
        encoding: str,
        read: Callable[[int, int], Array],
    ) -> None:
        self.shape = like.shape
        self.dtype = np.dtype(dtype)
        self.encoding = encoding
        self._read = read

    def read(self, first: int, stop: int) -> Array:
        return self._read(first, stop).astype(self.dtype, copy=False)


def as_float32_array(stored: StoredArray) -> StoredArray:
    narrowed = _DerivedArray(stored, np.float32, stored.encoding, stored.read)
    narrowed.facts = stored.facts
    return narrowed


def parse_features(record: RecordFields, storage: FeatureStorage, where: str) -> CutFeatures:
    """The plan for any cut, or for a record of a manifest of features."""
    if "tracks" in record:
        return _parse_mix(record, storage, where)
    if "feat_value" in record and record.get("num_frames") is not None:
        padding = ConstantRows(
            _layout_of(record, ""),
            fields.count(record, "num_frames"),
            fields.number(record, "feat_value"),
        )
        return _unless_too_large(padding)
    if "storage_type" in record:
        frames = fields.count(record, "num_frames")
        address = storage.address_of(record, where)
        return StoredStretch(_layout_of(record), frames, address, frames, 0, None)
    features = record.get("features")
    if not isinstance(features, dict):
        raise UnreadableCut("it has no stored features", NO_FEATURES_HINT)
    return _parse_stretch(record, features, storage.address_of(features, where))


def _layout_of(record: RecordFields, feature_type: str | None = None) -> FeatureLayout:
    if feature_type is None:
        feature_type = parse_text(fields.required(record, "type"), "type")
    if "frame_shift" in record:
        shift = fields.number(record, "frame_shift")
    else:  # as in lhotse's earliest manifests
        frames = max(1, fields.count(record, "num_frames"))
        shift = round(fields.number(record, "duration") / frames, 3)
    rate = fields.count(record, "sampling_rate")
    if not _SHORTEST_SHIFT <= shift <= _LONGEST_SHIFT or round(shift * rate) < 1:
        raise DataError(f"its frame_shift is {shift:g} s, at {rate} Hz", FIX_LINE_HINT)
    return _shared_layout(feature_type, fields.count(record, "num_features"), shift, rate)


def _unless_too_large(plan: CutFeatures) -> CutFeatures:
    """Padding takes no room in a file, and a mix is made in memory."""
    if plan.frames * max(1, plan.layout.columns) > limits.MIXED_FEATURE_VALUES:
        size = f"{plan.frames} frames of {plan.layout.columns}"
        cause = f"it is padded or mixed to {size}, and the most is {limits.MIXED_FEATURE_VALUES}"
        raise UnreadableCut(f"{cause} values", "Have lhotse cut it into windows.")
    return plan


# A stretch of a stored matrix


@dataclass(slots=True, repr=False, eq=False)
class StoredStretch(CutFeatures):
    address: MatrixAddress
    listed_frames: int  # of the whole matrix, as the manifest has it
    first: int
    wanted: int | None  # the frames in the cut's duration. None takes all that there are.

    def addresses(self) -> Iterator[MatrixAddress]:
        yield self.address

    def open(self, storage: FeatureStorage) -> StoredArray:
        stored = storage.open(self.address)
        stored.is_pcm = False
        self._check_shape(stored.shape)
        rows = range(stored.shape[0])[self.first : self.first + self.frames]
        stretch = stored if len(rows) == stored.shape[0] else ArrayRange(stored, rows)
        # lhotse reads any of Kaldi's matrices as float32.
        dtype = np.dtype(np.float32) if self.address.format == "kaldi" else stored.dtype
        if len(rows) == self.frames and dtype == stored.dtype:
            return stretch
        read = functools.partial(_repeating_last_row, stretch)
        return _DerivedArray(self, dtype, stored.encoding, read)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        """A matrix may be shorter than is listed: Shar stores only the cut's own rows."""
        if len(shape) != 2:
            cause = f"its shape is {shape}, and featkit reads only the matrix of one channel"
            raise DataError(cause, "Have lhotse store the features of cuts.multi_to_mono().")
        rows, columns = shape
        is_too_long = rows > self.listed_frames + 1
        frames = _frames_given(rows, self.first, self.wanted)
        if columns != self.layout.columns or is_too_long or frames != self.frames:
            listed = (self.listed_frames, self.layout.columns)
            cause = f"its shape is {shape}, and the manifest says {listed}"
            raise DataError(cause, _OTHER_MANIFEST_HINT)


def _parse_stretch(
    cut: RecordFields, features: RecordFields, address: MatrixAddress
) -> CutFeatures:
    layout = _layout_of(features)
    listed_frames = fields.count(features, "num_frames")
    start, duration = fields.number(cut, "start"), fields.number(cut, "duration")
    stored_start = fields.number(features, "start")
    first = 0 if math.isclose(start, stored_start) else layout.frames_in(start - stored_start)
    if start < stored_start - _EARLY_START_SECONDS or first < 0:
        raise UnreadableCut(f"it starts at {start:g} s, and its features at {stored_start:g} s")
    wanted = layout.frames_in(duration)
    frames = _frames_given(listed_frames, first, wanted)
    if frames <= 0:
        cause = f"its {duration:g} s from {start:g} s on hold none of the {listed_frames} frames"
        raise UnreadableCut(f"{cause} that are stored from {stored_start:g} s on")
    return StoredStretch(layout, frames, address, listed_frames, first, wanted)


def _frames_given(stored_frames: int, first: int, wanted: int | None) -> int:
    """If just one frame is lacking at the end, lhotse repeats the last. Else it gives fewer."""
    present = max(0, stored_frames - first)
    if wanted is None or not present:
        return present
    return wanted if present >= wanted - 1 else present


def _repeating_last_row(stored: StoredArray, first: int, stop: int) -> Array:
    count = stored.shape[0]
    if stop <= count:
        return stored.read(first, stop)
    low = min(first, count - 1)
    values = stored.read(low, count)
    return np.concatenate([values, values[-1:]])[first - low :]


def _open_part(part: CutFeatures, storage: FeatureStorage) -> StoredArray:
    """Open one of a cut's tracks, whose errors must say which of the cut's files is meant."""
    if not isinstance(part, StoredStretch):
        return part.open(storage)
    name = part.address.path or "a track"
    try:
        stored = part.open(storage)
    except DataError as error:
        raise with_location(error, name) from None

    def read(first: int, stop: int) -> Array:
        try:
            return stored.read(first, stop)
        except DataError as error:
            raise with_location(error, name) from None

    return _DerivedArray(part, stored.dtype, stored.encoding, read)


# Padding


@dataclass(slots=True, repr=False, eq=False)
class ConstantRows(CutFeatures):
    value: float

    def audio_rows(self) -> range:
        return range(0)

    def open(self, storage: FeatureStorage) -> StoredArray:
        def read(first: int, stop: int) -> Array:
            return np.full((stop - first, self.layout.columns), self.value, np.float32)

        return _DerivedArray(self, np.float32, "padding", read)


@dataclass(slots=True, repr=False, eq=False)
class PaddedFeatures(CutFeatures):
    """lhotse gives these as float64."""

    content: CutFeatures
    value: float

    def audio_rows(self) -> range:
        content = self.content.audio_rows()
        return range(self.frames)[content.start : content.stop]

    def addresses(self) -> Iterator[MatrixAddress]:
        return self.content.addresses()

    def open(self, storage: FeatureStorage) -> StoredArray:
        content = _open_part(self.content, storage)

        def read(first: int, stop: int) -> Array:
            values = np.full((stop - first, self.layout.columns), self.value, np.float64)
            content_stop = min(stop, self.content.frames)
            if first < content_stop:
                values[: content_stop - first] = content.read(first, content_stop)
            return values

        return _DerivedArray(self, np.float64, content.encoding, read)


# Mixes


class _PlacedTrack(NamedTuple):
    features: CutFeatures
    first: int  # its first row in the mix
    is_delayed: bool  # whether it has an offset, even of less than a frame
    snr: float | None

    @property
    def stop(self) -> int:
        return self.first + self.features.frames


@dataclass(slots=True, repr=False, eq=False)
class MixedFeatures(CutFeatures):
    """The sum of the tracks' energies, each scaled so that the reference has its SNR over it."""

    tracks: list[_PlacedTrack]
    reference: CutFeatures  # one of the tracks, unless it is muted

    def audio_rows(self) -> range:
        edges = [
            track.first + edge
            for track in self.tracks
            if (rows := track.features.audio_rows())
            for edge in (rows.start, rows.stop)
        ]
        return range(self.frames)[min(edges, default=0) : max(edges, default=0)]

    def addresses(self) -> Iterator[MatrixAddress]:
        for part in dict.fromkeys([*(track.features for track in self.tracks), self.reference]):
            yield from part.addresses()

    def open(self, storage: FeatureStorage) -> StoredArray:
        with np.errstate(all="ignore"):
            mix = self._mix(storage)
        if len(mix) < self.frames:
            mix = np.concatenate([mix, mix[-1:]])
        return LoadedArray(mix[: self.frames], "mix")

    def _mix(self, storage: FeatureStorage) -> Array:
        is_logarithmic = _IS_LOGARITHMIC[self.reference.layout.type]
        reference = _open_part(self.reference, storage).whole()

        def values_of(part: CutFeatures) -> Array:
            return reference if part is self.reference else _open_part(part, storage).whole()

        def energy_of(values: Array) -> float:
            return float(np.sum(np.exp(values) if is_logarithmic else values))

        reference_energy = energy_of(reference)

        def gain_of(values: Array, snr: float | None) -> float | None:
            if snr is None or not reference_energy > 0 or not (energy := energy_of(values)) > 0:
                return None
            return float(reference_energy * 10.0 ** (-snr / 10) / energy)

        base, *others = self.tracks
        mix = values_of(base.features)
        if base.features is not self.reference and (gain := gain_of(mix, base.snr)) is not None:
            mix = mix + np.log(gain) if is_logarithmic else gain * mix
        dtype = mix.dtype
        length = max(track.stop for track in self.tracks)
        mix = _placed(mix, base, length, dtype)
        for track in others:
            values = values_of(track.features)
            gain = gain_of(values, track.snr)
            gain = 1.0 if gain is None else gain
            added = _placed(values, track, length, dtype)
            if is_logarithmic:
                mix = np.log(np.maximum(_LEAST_ENERGY, np.exp(mix) + gain * np.exp(added)))
            else:
                mix = mix + gain * added
        return mix


def _placed(values: Array, track: _PlacedTrack, length: int, dtype: DTypeLike) -> Array:
    """A track's values at their place among the `length` rows of a mix of this type."""
    if len(values) == length and not track.is_delayed:
        return values
    shape = (length, values.shape[1])
    placed = np.full(shape, _OUTSIDE_OF_TRACK, np.result_type(dtype, values.dtype))
    placed[track.first : track.stop] = values
    return placed


def _parse_mix(cut: RecordFields, storage: FeatureStorage, where: str) -> CutFeatures:
    tracks = fields.tracks_of(cut)
    audible = [track for track in tracks if track.is_audible]
    parts = [parse_features(track.cut, storage, where) for track in audible]
    if len({part.layout.columns for part in parts}) > 1:
        raise UnreadableCut("its tracks have features of different widths")
    sounds = [part for part in parts if not isinstance(part, ConstantRows)]
    layout = (sounds or parts)[0].layout
    frames = layout.frames_in(fields.duration_of(cut))

    paddings = [part for part in parts[1:] if isinstance(part, ConstantRows)]
    if audible[0].snr is None and 0 < len(paddings) == len(parts) - 1:
        return _unless_too_large(PaddedFeatures(layout, frames, parts[0], paddings[0].value))

    reference_track = fields.reference_track(tracks)
    if reference_track is None:
        raise UnreadableCut("all its tracks have an SNR, so none is the reference")
    pairs = zip(audible, parts, strict=True)
    reference = next((part for track, part in pairs if track is reference_track), None)
    reference = reference or parse_features(reference_track.cut, storage, where)
    if reference.layout.type not in _IS_LOGARITHMIC:
        raise UnreadableCut(
            f"it mixes features of the type {reference.layout.type!r}, which lhotse cannot add",
            "Compute its features from the audio.",
        )
    placed = _place_tracks(audible, parts)
    if abs((length := max(track.stop for track in placed)) - frames) > 1 or not length:
        raise UnreadableCut(f"its tracks fill {length} frames, and its duration has {frames}")
    _unless_too_large(reference)
    return _unless_too_large(MixedFeatures(layout, frames, placed, reference))


def _place_tracks(tracks: list[CutTrack], parts: list[CutFeatures]) -> list[_PlacedTrack]:
    """lhotse starts the first track at 0, and passes over a later one that has no frames."""
    if any(abs(track.snr or 0) > _LARGEST_SNR for track in tracks):
        raise DataError(f"it has an SNR beyond {_LARGEST_SNR} dB", FIX_LINE_HINT)
    placed = [_PlacedTrack(parts[0], 0, False, tracks[0].snr)]
    for track, part in zip(tracks[1:], parts[1:], strict=True):
        if part.layout.frame_seconds != parts[0].layout.frame_seconds:
            raise UnreadableCut("its tracks have features of different frame shifts")
        if part.frames:
            first = part.layout.frames_in(track.offset)
            placed.append(_PlacedTrack(part, first, track.offset > 0, track.snr))
    return placed
