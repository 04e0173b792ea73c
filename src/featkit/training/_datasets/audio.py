"""`AudioDataset`: items from audio, with new augmentation whenever they are loaded.

This module checks the arguments and puts the parts together:

    IndexedCorpus       opens a row as a clip, by the same rules as the commands
    AudioTarget         the front end, or with none just a sample rate
    WaveformAugmenter   speed, crop, reverberation, noise and gain
    AudioRecords        takes one corpus's rows through those three
"""

import logging
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from featkit._corpus.clips import CorpusOptions
from featkit._corpus.index import IndexRequest
from featkit._corpus.indexed import IndexedCorpus
from featkit._corpus.live import AudioInput, audio_name
from featkit._errors import DataError, UsageError
from featkit._frontend.front_end import FrontEnd, spec_of
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.snapshots import file_changed_error
from featkit._job.ledger import JobWarnings, Ledger
from featkit._options.declare import pop_fields
from featkit._options.job import ManifestOptions
from featkit._options.keywords import also_takes
from featkit._rows import Array
from featkit.training._batch_memory import BatchBuffer
from featkit.training._datasets.audio_source import AudioRecords, PlannedItem
from featkit.training._datasets.audio_target import AudioTarget, FrontEndTarget, SampleTarget
from featkit.training._datasets.base import BaseDataset, LoadedRecord
from featkit.training._datasets.options import (
    DatasetOptions,
    ListPerSource,
    explains_unknown_keywords,
    list_for_each_source,
)
from featkit.training._datasets.selection import RecordDraws
from featkit.training._datasets.skips import SkippedRecord
from featkit.training._datasets.sources import check_shared_keys
from featkit.training._datasets.waveforms import WaveformAugmenter, WaveformOptions
from featkit.training._epochs import EpochCounter

_log = logging.getLogger(__name__)

_PICKLE_VERSION = 1
_FIELDS_BY_PAYLOAD = {"feats": ("feats",), "samples": ("samples",), "both": ("feats", "samples")}
_NEEDED_WITH = {"snr": "noise", "noise_prob": "noise", "reverb_prob": "reverb"}
# The keywords that stand in for a front end, and how to say the same to one.
_ONLY_WITHOUT_FRONT_END = {
    "sample_rate": "Give the front end a sample_frequency.",
    "channel": "Give it to the front end.",
    "resampler": "Give it to the front end.",
}


class AudioDataset(BaseDataset):
    """A dataset of any AUDIO. Its items are those of a `FeatureDataset`, computed by `front`.

    `audio` may also be a Hugging Face `Dataset` or lhotse's `CutSet`. With a `sample_rate` in place
    of a front end, items have `samples` in place of `feats`, for models such as wav2vec2.
    docs/training.md lists the arguments and the fields.

    >>> import featkit
    >>> from featkit.training import AudioDataset
    >>> item = AudioDataset("clips", featkit.FrontEnd(), speed=(0.9, 1.1), crop=1.0)[0]
    >>> item["key"], item["feats"].shape
    ('spk1-utt1', (98, 80))
    >>> AudioDataset("clips", sample_rate=8000, crop=1.0)[0]["samples"].shape
    (8000,)
    """

    _sources: list[AudioRecords]
    _is_stale = False  # True if the lists have changed since the dataset was pickled.

    @explains_unknown_keywords
    @also_takes(WaveformOptions, DatasetOptions, ManifestOptions)
    def __init__(
        self,
        audio: AudioInput | Sequence[AudioInput],
        front: FrontEnd | None = None,
        *,
        sample_rate: int | None = None,
        channel: int | str | None = None,
        resampler: str | None = None,
        segments: ListPerSource = None,
        text: ListPerSource = None,
        labels: ListPerSource = None,
        payload: str | None = None,
        skip_bad: int | str | None = None,
        **options: Any,
    ) -> None:
        # This comes first, while the arguments are the only local names. A pickle holds them.
        self._arguments = {k: x for k, x in locals().items() if k != "self" and x is not None}
        self._arguments |= self._arguments.pop("options")
        names = _names_of_sources(audio)
        self._options = DatasetOptions(**pop_fields(options, DatasetOptions))
        waveform_options = WaveformOptions(**pop_fields(options, WaveformOptions))
        manifest_options = ManifestOptions(**options)

        warnings = JobWarnings()
        self._target: AudioTarget
        if front is None:
            self._payload = _FIELDS_BY_PAYLOAD["samples"]
            self._target = _sample_target(sample_rate, channel, resampler, payload, self._options)
        else:
            self._payload = _payload_fields(payload)
            self._target = _front_end_target(front, self._arguments, self._payload, warnings)
        self._serves_features = "feats" in self._payload
        self._options.check(len(names), serves_features=self._serves_features)
        self._augmenter = WaveformAugmenter(waveform_options, self._options.seed)
        _refuse_idle_keywords(self._arguments)
        if self._augmenter.crop_seconds:
            self._check_crop(has_text=text is not None)
            self._omitted_fields = ("text",)
        self._skips_bad = bool(skip_bad)
        self._ledger = Ledger(skip_bad, None, verbose=True) if skip_bad else None
        self.skipped: dict[str, str] = {}

        corpus_options = self._target.corpus_options._replace(manifests=manifest_options)
        requests = self._index_requests(names, corpus_options, segments, text, labels)
        with ChildProcesses() as children:
            inputs = Inputs(children)
            self._sources = [self._open_source(x, inputs, warnings) for x in requests]
            self._augmenter.open_recordings(self._options.allow_commands, inputs)
            self._set_up([], inputs)
        if self._ledger:
            self._ledger.total = self._selection.size

        if front is not None:
            self._steps.check_columns(front.columns)
        self._check_text_and_labels()
        if len(names) > 1:
            self._check_rates()
            check_shared_keys(
                self._sources, self._rows_with_shared_hash(), text=text, labels=labels
            )

    # Setting up

    def _index_requests(
        self,
        names: list[str],
        options: CorpusOptions,
        segments: ListPerSource,
        text: ListPerSource,
        labels: ListPerSource,
    ) -> list[IndexRequest]:
        segment_lists = list_for_each_source("segments", segments, len(names))
        text_lists = list_for_each_source("text", text, len(names))
        label_lists = list_for_each_source("labels", labels, len(names))
        return [
            IndexRequest(
                name,
                options,
                self._options.allow_commands,
                segments=segment_lists[number],
                text=text_lists[number],
                labels=label_lists[number],
                wants_data_dir_text=not (self._options.keeps_order or self._augmenter.crop_seconds),
                keeps_bad=self._skips_bad,
                uses_text=self._options.needs_text,
            )
            for number, name in enumerate(names)
        ]

    def _open_source(
        self, request: IndexRequest, inputs: Inputs, warnings: JobWarnings
    ) -> AudioRecords:
        return AudioRecords(
            request.audio,
            IndexedCorpus(request, inputs, warnings),
            limit=self._options.limit,
            target=self._target,
            augmenter=self._augmenter,
            payload=self._payload,
        )

    def _check_crop(self, *, has_text: bool) -> None:
        if has_text or self._options.has_vocab_or_tokenizer:
            raise UsageError("a transcript would not fit a crop", "Drop text, vocab and tokenizer.")
        rules = self._target.default_rules()
        length = self._augmenter.crop_length(rules)
        if rules.pipeline and (cause := rules.pipeline.why_too_long(length)):
            raise UsageError(f"the crop {cause}")
        if length < rules.min_samples:
            unit = "frame" if rules.pipeline else "sample"
            seconds = self._augmenter.crop_seconds
            raise UsageError(f"a crop of {seconds:g} s is too short for a {unit}")

    def _check_text_and_labels(self) -> None:
        indexes = [source.index for source in self._sources]
        for field, keyword, counts in (
            ("label", "speaker_column", [index.rows_with_label for index in indexes]),
            ("text", "text_column", [index.rows_with_text for index in indexes]),
        ):
            if any(counts) and field not in self._omitted_fields:
                # A bad row never becomes an item, so it lacks nothing.
                counts = [n + index.bad_rows for n, index in zip(counts, indexes, strict=True)]
                hint = f" To leave out those records instead, give {keyword}= and skip_bad=."
                self._omit_if_partial(field, counts, hint)
        if self._options.needs_text:
            for source, rows in zip(self._sources, self._selection.kept_rows, strict=True):
                self._refuse_missing_text(source, rows)

        if self._has_label_sequences and self._augmenter.crop_seconds:
            hint = "Drop crop, or cut the audio with segments and label those."
            raise UsageError("a sequence of labels would not fit a crop", hint)
        if self._has_label_sequences and self._augmenter.changes_speed:
            _log.warning("speed does not stretch the labels. If they are one a frame, drop it.")

    def _refuse_missing_text(self, source: AudioRecords, rows: Array) -> None:
        """With `skip_bad`, some records may lack their text. A source with no text is an error."""
        with_text = source.index.rows_with_text
        if with_text == len(source) or (with_text and self._skips_bad):
            return
        for row in rows.tolist():
            if "text" not in source.peek(row):
                hint = "Give text= or text_column=, or mode='test'."
                raise DataError(f"{source.name} has no text for {source.key(row)}", hint)

    def _check_rates(self) -> None:
        """Refuse sources at different rates, unless they are resampled to one."""
        if self._target.sample_rate:
            return
        pairs = zip(self._sources, self._selection.kept_rows, strict=True)
        first_rates = {source.name: source.first_rate(rows) for source, rows in pairs}
        rates = {name: rate for name, rate in first_rates.items() if rate}
        if len(set(rates.values())) > 1:
            found = ", ".join(f"{name} at {rate} Hz" for name, rate in rates.items())
            hint = "Give the front end a sample_frequency, with allow_downsample or allow_upsample."
            raise DataError(f"these would get different front ends: {found}", hint)

    def _rows_with_shared_hash(self) -> list[list[int]]:
        """For each source, the few rows whose key may be in another. That spares decoding all."""
        hashes = [source.index.key_hashes[: source.size] for source in self._sources]
        suspects = []
        for number, of_source in enumerate(hashes):
            of_others = np.concatenate(hashes[:number] + hashes[number + 1 :])
            suspects.append(np.flatnonzero(np.isin(of_source, of_others)).tolist())
        return suspects

    # Loading

    @property
    def _lengths_vary(self) -> bool:
        varies_by_speed = self._augmenter.changes_speed and not self._augmenter.crop_seconds
        return super()._lengths_vary or varies_by_speed

    def _load(
        self, draws: RecordDraws, buffer: BatchBuffer | None
    ) -> list[LoadedRecord | DataError]:
        if self._is_stale:
            raise file_changed_error(" or ".join(x.index.locator.audio for x in self._sources))
        by_place: dict[int, PlannedItem | DataError] = {}
        for source, places, rows in self._selection.by_source(draws.records):
            of_source = self._sources[source].plan(rows, draws.times_served[places])
            by_place.update(zip(places.tolist(), of_source, strict=True))
        plans = [by_place[place] for place in range(len(by_place))]

        outputs: list[Array] = []
        if buffer and self._serves_features and not self._steps:  # Steps make new matrices.
            outputs = _reserve_features(buffer, [x for x in plans if isinstance(x, PlannedItem)])
        next_outputs = iter(outputs)
        return [
            plan
            if isinstance(plan, DataError)
            else plan.source.load(plan, next(next_outputs, None))
            for plan in plans
        ]

    def _count_skips(self, skipped: list[SkippedRecord]) -> None:
        """A record counts once, however often it comes."""
        if skipped and self._ledger:
            new = {key: error for key, error in skipped if key not in self.skipped}
            self.skipped |= {key: error.message for key, error in new.items()}
            self._ledger.leave_out(list(new.items()))

    # States and pickles

    def _fingerprint(self) -> int:
        facts = *self._target.identity(), *self._augmenter.identity()
        return zlib.crc32(ascii(facts).encode(), super()._fingerprint())

    def _named_settings(self) -> dict[str, object]:
        of_audio = self._augmenter.named_settings() | self._target.named_settings()
        return super()._named_settings() | of_audio

    def _stamp(self) -> int:
        """A checksum by which an unpickled dataset knows that its lists are as they were."""
        return zlib.crc32(ascii(self._steps.description()).encode(), self._fingerprint())

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _PICKLE_VERSION,
            "stamp": self._stamp(),
            "arguments": self._arguments,
            "epoch": self._epoch_counter.saved(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.get("version", 1)
        if version != _PICKLE_VERSION:
            cause = f"this dataset was pickled in version {version}"
            raise DataError(cause, "Load it with a newer featkit.")
        self._is_unpickled = True
        AudioDataset.__init__(self, **state["arguments"])
        self._epoch_counter = EpochCounter.restored(state["epoch"])
        # The error waits for the first item. Raised while a task is unpickled, it would end the
        # worker and leave its pool waiting.
        self._is_stale = state["stamp"] != self._stamp()


def _names_of_sources(audio: Any) -> list[str]:
    sources = audio if isinstance(audio, list | tuple) else [audio]
    if not sources:
        raise UsageError("the list of sources is empty")
    return list(map(audio_name, sources))


def _reserve_features(buffer: BatchBuffer, plans: list[PlannedItem]) -> list[Array]:
    """Return the row of the padded batch for each item's features."""
    frames = []
    columns = 0
    for plan in plans:
        assert plan.pipeline
        frames.append(plan.pipeline.frame_count(plan.length))
        columns = plan.pipeline.columns
    return buffer.reserve("feats", frames, columns) if plans else []


def _payload_fields(payload: str | None) -> tuple[str, ...]:
    if payload is not None and payload not in _FIELDS_BY_PAYLOAD:
        raise UsageError(f"payload is one of {', '.join(_FIELDS_BY_PAYLOAD)}, not {payload!r}")
    return _FIELDS_BY_PAYLOAD[payload or "feats"]


def _front_end_target(
    front: object, arguments: Mapping[str, object], payload: tuple[str, ...], warnings: JobWarnings
) -> FrontEndTarget:
    if not isinstance(front, FrontEnd):
        hint = "For samples with no front end, give sample_rate= in its place."
        raise UsageError(f"front must be a featkit.FrontEnd, not {front!r:.60}", hint)
    for keyword, hint in _ONLY_WITHOUT_FRONT_END.items():
        if keyword in arguments:
            raise UsageError(f"{keyword} is for a dataset with no front end", hint)
    return FrontEndTarget(spec_of(front), warnings, serves_features="feats" in payload)


def _sample_target(
    sample_rate: int | None,
    channel: int | str | None,
    resampler: str | None,
    payload: str | None,
    options: DatasetOptions,
) -> SampleTarget:
    if sample_rate is None:
        raise UsageError(
            "AudioDataset needs a front end or a sample_rate",
            "For features, give a featkit.FrontEnd. For samples, give the model's rate, such as "
            "sample_rate=16000.",
        )
    hint = "Give a featkit.FrontEnd in place of sample_rate"
    if payload is not None and "feats" in _payload_fields(payload):
        raise UsageError(f"payload={payload!r} needs a front end", f"{hint}, or drop payload.")
    if keywords := options.feature_keywords():
        raise UsageError(
            f"{keywords[0]} works on features, and this dataset has no front end",
            f"{hint}, or change the samples with transform=.",
        )
    return SampleTarget(sample_rate, channel, resampler)


def _refuse_idle_keywords(arguments: Mapping[str, object]) -> None:
    for keyword, needed in _NEEDED_WITH.items():
        if keyword in arguments and arguments.get(needed) is None:
            raise UsageError(f"{keyword} does nothing without {needed}", f"Give {needed} too.")
