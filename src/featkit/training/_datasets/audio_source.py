"""One corpus of an `AudioDataset`: the lengths of its records, and their way to items.

A batch is loaded in two rounds. First all its rows are opened and planned, which tells their
lengths and so the shape of the padded batch. Then each is read, augmented and computed straight
into its row of that batch, while its samples are still in the processor's cache.
"""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._corpus.clips import CorpusClip
from featkit._corpus.index import UNKNOWN_LENGTH
from featkit._corpus.indexed import IndexedCorpus, RowLengths
from featkit._corpus.lists import UnusableUtterance
from featkit._corpus.utterances import Annotations
from featkit._errors import DataError, raise_unless_skippable
from featkit._frontend.pipeline import Pipeline
from featkit._rows import Array
from featkit.training._datasets.audio_target import AudioTarget, RateRules, refuse_if_past_window
from featkit.training._datasets.base import LoadedRecord
from featkit.training._datasets.selection import Int64s
from featkit.training._datasets.sources import Item, RecordSource
from featkit.training._datasets.steps import map_monotonic
from featkit.training._datasets.waveforms import WaveformAugmenter, WaveformDraw

_ROWS_TRIED_FOR_RATE = 20


class PlannedItem(NamedTuple):
    """A row that has been opened, but not yet read."""

    source: "AudioRecords"
    clip: CorpusClip  # at its speed, and cropped
    crop_start: int  # in samples of the utterance at that speed
    draw: WaveformDraw
    rules: RateRules  # for the rate of the clip
    # If false, the features come straight from the stored samples, as those of a command do.
    is_conformed: bool
    # What the features are computed from: so many samples, by this pipeline.
    length: int
    pipeline: Pipeline | None


class AudioRecords(RecordSource):
    """Serves the rows of a corpus as the `payload`, which is "feats", "samples" or both."""

    def __init__(
        self,
        name: str,
        corpus: IndexedCorpus,
        *,
        limit: int | None,
        target: AudioTarget,
        augmenter: WaveformAugmenter,
        payload: Sequence[str],
    ) -> None:
        self.name = name
        self.index = corpus.index
        self.size = min(len(corpus), limit or len(corpus))
        self.has_label_sequences = corpus.index.has_label_sequences
        self._corpus = corpus
        self._target = target
        self._augmenter = augmenter
        self._serves_features = "feats" in payload
        self._serves_samples = "samples" in payload

    def __len__(self) -> int:
        return len(self.index)

    def key(self, row: int) -> str:
        return self.index.key(row)

    def peek(self, row: int) -> Item:
        return _text_and_label(self.index.annotations(row))

    def labels(self) -> Iterable[Hashable]:
        return self.index.labels

    def stored_label_ids(self) -> Mapping[Any, int]:
        return {}

    def fingerprint(self) -> int:
        return self.index.crc32

    def first_rate(self, rows: Int64s) -> int | None:
        """Return the sample rate of the first valid one of these rows, if that comes early."""
        for row in rows[:_ROWS_TRIED_FOR_RATE].tolist():
            try:
                return self._corpus.open(row).rate
            except DataError as error:
                raise_unless_skippable(error)
        return None

    # Lengths

    @functools.cached_property
    def _measured(self) -> RowLengths:
        """This may read the header of every file, so it waits until somebody needs it."""
        return self._corpus.lengths(self.size)

    def durations(self, rows: Int64s) -> Array:
        counts, rates = self._measured
        return np.where(counts == UNKNOWN_LENGTH, np.nan, counts / rates)[rows]

    def lengths(self, rows: Int64s, times_served: Int64s) -> Int64s:
        """Return frames, or with no front end samples. A bad row counts as having no audio."""
        if self._augmenter.crop_seconds:  # All crops are equally long, so no file is opened.
            all_counts, all_rates = self.index.sample_counts, self.index.sample_rates
        else:
            all_counts, all_rates = self._measured
        counts = all_counts[rows].clip(0)
        rates = all_rates[rows]
        key_hashes = self.index.key_hashes[rows]

        lengths = np.zeros(len(rows), np.int64)
        for rate in np.unique(rates).tolist():
            at_rate = rates == rate
            try:
                rules = self._target.rules(rate)
            except DataError:
                # Either the rate is only nominal, or the record will be refused when it is loaded.
                rules = self._target.default_rules()
            input_counts = counts[at_rate] * rules.input_rate // rate
            selected = self._augmenter.selected_lengths(
                input_counts, rules, key_hashes[at_rate], times_served[at_rate]
            )
            if rules.pipeline:
                lengths[at_rate] = map_monotonic(rules.pipeline.frame_count, selected)
            else:
                lengths[at_rate] = self._augmenter.conformed_length(selected, rules)
        return lengths

    # The first round

    def plan(self, rows: Int64s, times_served: Int64s) -> list[PlannedItem | DataError]:
        """Open these rows, and draw their augmentation. A bad row gives its error."""
        if self._augmenter.crop_seconds:  # No file is read whole.
            clips = [self._open_or_error(row) for row in rows.tolist()]
        else:
            clips = self._corpus.open_batch(rows.tolist())
        draws = self._augmenter.draw(self.index.key_hashes[rows], times_served)
        return [
            clip if isinstance(clip, DataError) else self._plan_item(clip, draw)
            for clip, draw in zip(clips, draws, strict=True)
        ]

    def _open_or_error(self, row: int) -> CorpusClip | DataError:
        try:
            return self._corpus.open(row)
        except DataError as error:
            return raise_unless_skippable(error)

    def _plan_item(self, whole: CorpusClip, draw: WaveformDraw) -> PlannedItem | DataError:
        try:
            rules = self._target.rules(whole.rate)
            clip, crop_start = self._augmenter.select(whole, rules, draw)
            self._target.check_clip(clip)
            is_conformed = self._serves_samples or self._augmenter.changes_samples(draw)
            if is_conformed:
                length = self._augmenter.conformed_length(clip.length, rules)
                pipeline = self._target.rules(rules.output_rate).pipeline
            else:
                length = clip.length
                pipeline = rules.pipeline
        except DataError as error:
            return raise_unless_skippable(self._corpus.blame(whole.utterance, error))
        return PlannedItem(self, clip, crop_start, draw, rules, is_conformed, length, pipeline)

    # The second round

    def load(self, planned: PlannedItem, out: Array | None) -> LoadedRecord | DataError:
        """Read a planned row. Its features are computed into `out`, if they fit that."""
        clip = planned.clip
        rate = planned.rules.input_rate
        item = _text_and_label(clip.utterance.notes) | {"key": clip.key}
        try:
            samples = self._target.read(clip)
            if planned.is_conformed:
                rate = planned.rules.output_rate
                samples = self._augmenter.conform(samples, planned.rules, planned.length)
                samples = self._augmenter.apply(samples, rate, planned.draw, clip.key)
            if self._serves_features:
                assert planned.pipeline
                item["feats"] = _compute_features(planned.pipeline, clip.key, samples, out)
        except DataError as error:
            return raise_unless_skippable(self._corpus.blame(clip.utterance, error))

        if self._serves_samples:
            item |= {"samples": samples, "sample_rate": rate}
        if crop_seconds := self._augmenter.crop_seconds:
            start = planned.crop_start / clip.rate
            item |= {"start": start, "end": start + crop_seconds}
        return LoadedRecord(item, seconds=len(samples) / rate)


def _text_and_label(notes: Annotations | None) -> Item:
    fields = {"text": notes.text, "label": notes.speaker} if notes else {}
    return {name: value for name, value in fields.items() if value is not None}


def _compute_features(pipeline: Pipeline, key: str, samples: Array, out: Array | None) -> Array:
    # The user's `transform` may have changed the length since the item was planned.
    refuse_if_past_window(pipeline, len(samples))
    frames = pipeline.frame_count(len(samples))
    if not frames:
        raise UnusableUtterance(f"has {len(samples)} samples after transform, too few for a frame")
    if out is None or len(out) != frames:
        out = np.empty((frames, pipeline.columns), np.float32)
    used = pipeline.compute_into(key, np.ascontiguousarray(samples), out)
    return out if used == frames else out[:used]  # `BatchBuffer` knows its arrays by identity.
