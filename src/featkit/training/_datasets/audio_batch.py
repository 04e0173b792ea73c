"""From the rows of one batch to their features and samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featkit._corpus.index import fields_of
from featkit._corpus.indexed import OpenedRow, RowReader
from featkit._corpus.lists import UnusableUtterance
from featkit._errors import DataError, UsageError, raise_unless_skippable
from featkit._frontend.functions import DEFAULT_SAMPLE_RATE
from featkit._frontend.pipeline import Pipeline
from featkit._rows import Array
from featkit.training._batch_memory import BatchBuffer
from featkit.training._datasets.base import LoadedRecord
from featkit.training._datasets.waveforms import WaveformAugmenter, WaveformDraw

_TOO_LONG = "Leave such utterances out with max_duration, or cut them with segments or crop."


class _PlannedItem(NamedTuple):
    reader: RowReader
    cut: OpenedRow
    origin: int  # the utterance's first sample, before any crop
    turn: WaveformDraw
    number: int  # of the turn
    given: Pipeline  # for the audio as it is
    own: Pipeline  # for the samples that the features are computed from
    length: int  # of those
    is_changed: bool


class AudioBatchLoader:
    """All are opened first, which tells their lengths. Each then goes from its samples to its place
    in the padded batch while it is in the cache."""

    def __init__(self, waves: WaveformAugmenter, payload: Sequence[str]) -> None:
        self._waves, self._payload = waves, payload
        self._jobs: dict[int, _PlannedItem | DataError] = {}

    def open(
        self, reader: RowReader, places: Array, rows: Array, hashes: Array, turns: Array
    ) -> None:
        cuts = reader.cuts(rows.tolist(), is_ranged=bool(self._waves.options.crop))
        drawn = self._waves.turns(hashes, turns)
        for place, cut, turn, n in zip(places.tolist(), cuts, drawn, turns.tolist(), strict=True):
            try:
                self._jobs[place] = (
                    cut if isinstance(cut, DataError) else self._job(reader, cut, turn, n)
                )
            except DataError as error:
                assert isinstance(cut, OpenedRow)
                self._jobs[place] = raise_unless_skippable(reader.blame(cut.utterance, error))

    def _job(
        self, reader: RowReader, whole: OpenedRow, turn: WaveformDraw, number: int
    ) -> _PlannedItem:
        waves, given = self._waves, reader.pipeline(rate := whole.audio.rate)
        reader.refuse_silence(whole)
        cut = waves.cut(whole, given, turn)
        if excess := given.excess(cut.length):
            raise UnusableUtterance(excess, _TOO_LONG)
        if not (own_rate := given.options.sample_frequency):
            if "feats" not in self._payload and rate != DEFAULT_SAMPLE_RATE:
                raise _unknown_to_the_module(whole.utterance.key, rate)
            reader.note_rate(rate, whole.utterance.key)
        origin = whole.extent[0] if cut.audio is whole.audio else 0
        if waves.changes(turn) or "samples" in self._payload:
            own, length = reader.pipeline(own_rate or rate), waves.length(cut, given)
            return _PlannedItem(reader, cut, origin, turn, number, given, own, length, True)
        return _PlannedItem(reader, cut, origin, turn, number, given, given, cut.length, False)

    def load(self, room: BatchBuffer | None) -> list[LoadedRecord]:
        jobs = {n: job for n, job in sorted(self._jobs.items()) if isinstance(job, _PlannedItem)}
        places: dict[int, Array] = {}
        if room and jobs and "feats" in self._payload:
            frames = [job.own.frame_count(job.length) for job in jobs.values()]
            columns = next(iter(jobs.values())).own.columns
            places = dict(zip(jobs, room.places("feats", frames, columns), strict=True))
        loaded: list[LoadedRecord] = []
        for place, job in sorted(self._jobs.items()):
            try:
                loaded.append(
                    self._loaded(job, places.get(place)) if isinstance(job, _PlannedItem) else job
                )
            except DataError as error:
                assert isinstance(job, _PlannedItem)
                loaded.append(raise_unless_skippable(job.reader.blame(job.cut.utterance, error)))
        return loaded

    def _loaded(self, job: _PlannedItem, place: Array | None) -> LoadedRecord:
        (key, _, _, _, notes), rate = job.cut.utterance, job.own.input_rate
        samples, item = job.reader.samples(job.cut), fields_of(notes) | {"key": key}
        if job.is_changed:
            samples = self._waves.fitted(samples, job.given, job.length)
            samples = self._waves.changed(samples, rate, job.turn, job.number, key)
        if "feats" in self._payload:
            item["feats"] = _features(job.own, key, samples, place)
        if "samples" in self._payload:
            item |= {"samples": samples, "sample_rate": rate}
        if crop := self._waves.options.crop:
            start = (job.cut.extent[0] - job.origin) / job.given.input_rate
            item |= {"start": start, "end": start + crop}
        return item, len(samples) / rate


def _unknown_to_the_module(key: str, rate: int) -> UsageError:
    """Samples without features go to a module, and a tensor that is moved forgets its rate."""
    return UsageError(
        f"{key} is at {rate} Hz, but the front end has no rate of its own, so its module() would "
        f"take these samples for {DEFAULT_SAMPLE_RATE} Hz",
        f"Make the front end with sample_frequency={rate}. For audio at several rates, add "
        "allow_downsample=True and allow_upsample=True.",
    )


def _features(pipeline: Pipeline, key: str, samples: Array, place: Array | None) -> Array:
    """A transform may have changed the length."""
    if excess := pipeline.excess(len(samples)):
        raise UnusableUtterance(excess, _TOO_LONG)
    if not (frames := pipeline.frame_count(len(samples))):
        raise UnusableUtterance(f"has {len(samples)} samples after transform, too few for a frame")
    if place is None or len(place) != frames:
        place = np.empty((frames, pipeline.columns), np.float32)
    filled = pipeline.on_cpu(key, np.ascontiguousarray(samples), place)
    return place if filled == frames else place[:filled]
