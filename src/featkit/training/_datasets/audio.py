"""`AudioDataset`."""

import logging
import os
import re
import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from featkit._corpus.index import CorpusIndex, IndexRequest, index_corpus
from featkit._corpus.indexed import OpenedRow, RowReaders, lengths_of
from featkit._errors import DataError, UsageError
from featkit._frontend.front_end import FrontEnd
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.snapshots import file_changed_error
from featkit._job.ledger import Ledger
from featkit._options.declare import pop_fields
from featkit._options.job import ManifestOptions
from featkit._options.keywords import also_takes
from featkit._rows import Array
from featkit.training._batch_memory import BatchBuffer
from featkit.training._datasets.audio_batch import AudioBatchLoader
from featkit.training._datasets.base import BaseDataset, LoadedRecord
from featkit.training._datasets.noise import ImpulseResponses, Noises
from featkit.training._datasets.options import (
    DatasetOptions,
    Lists,
    Names,
    for_each,
    names_of,
    naming_unknown_keywords,
)
from featkit.training._datasets.selection import Draws, Numbers
from featkit.training._datasets.skips import Losses
from featkit.training._datasets.steps import each_count
from featkit.training._datasets.waveforms import WaveformAugmenter, WaveformOptions
from featkit.training._epochs import EpochCounter

_log = logging.getLogger(__name__)

_PICKLE_VERSION = 1
_NEEDS = {"snr": "noise", "noise_prob": "noise", "reverb_prob": "reverb"}
_PAYLOADS = {"feats": ("feats",), "samples": ("samples",), "both": ("feats", "samples")}


class AudioDataset(BaseDataset):
    """Items as of `FeatureDataset`, computed from any AUDIO by `front` whenever they are loaded.

    docs/training.md lists the arguments and fields.

    >>> import featkit
    >>> from featkit.training import AudioDataset
    >>> item = AudioDataset("clips", featkit.FrontEnd(), speed=(0.9, 1.1), crop=1.0)[0]
    >>> item["key"], item["feats"].shape
    ('spk1-utt1', (98, 80))
    """

    _sources: list[CorpusIndex]

    @naming_unknown_keywords
    @also_takes(WaveformOptions, DatasetOptions, ManifestOptions)
    def __init__(
        self,
        audio: Names,
        front: FrontEnd,
        *,
        segments: Lists = None,
        text: Lists = None,
        labels: Lists = None,
        payload: str = "feats",
        skip_bad: int | str | None = None,
        **options: Any,
    ) -> None:
        lists = {"segments": segments, "text": text, "labels": labels}
        named = {"audio": audio, "front": front, "payload": payload, "skip_bad": skip_bad}
        self._arguments, self._front, names = named | lists | options, front, names_of(audio)
        if not isinstance(front, FrontEnd):
            raise UsageError(f"front must be a featkit.FrontEnd, not {front!r:.60}")
        if payload not in _PAYLOADS:
            raise UsageError(f"payload is one of {', '.join(_PAYLOADS)}, not {payload!r}")
        self._payload, self._is_stale = _PAYLOADS[payload], False
        self._options = shared = DatasetOptions(**pop_fields(options, DatasetOptions))
        self._gives_features = "feats" in self._payload
        shared.check(len(names), gives_features=self._gives_features)
        self._waves = WaveformAugmenter(
            WaveformOptions(**pop_fields(options, WaveformOptions)), shared.seed
        )
        for name, needed in _NEEDS.items():
            if name in self._arguments and self._arguments.get(needed) is None:
                raise UsageError(f"{name} does nothing without {needed}", f"Give {needed} too.")
        self._check_crop(text)
        self._ledger = Ledger(skip_bad, None, verbose=True) if skip_bad else None
        self.skipped: dict[str, str] = {}
        self._lengths: dict[int, tuple[Array, Array]] = {}
        settings = replace(front._settings, manifests=ManifestOptions(**options))
        wish = IndexRequest("", settings, shared.allow_commands, bool(skip_bad))
        wish = wish._replace(wants_text=not (shared.keeps_order or self._waves.options.crop))
        with ChildProcesses() as commands:
            inputs = Inputs(commands)
            self._sources = [
                index_corpus(wish._replace(audio=name, **own), inputs)  # type: ignore[arg-type]
                for name, own in zip(names, for_each(len(names), **lists), strict=True)
            ]
            self._readers = [RowReaders(listing, settings) for listing in self._sources]
            self._open_effects(inputs)
            self._begin(names, [], inputs)
        self._steps.check(front.columns)
        if self._ledger:
            self._ledger.total = self._selection.size
        self._check_fields(names)
        self._check_alignment()
        self._check_rates(names)
        if len(names) > 1:
            self._check_keys(names, text=text, labels=labels)

    def _maybe_shared(self, source: int) -> Iterable[int]:
        each = [x.hashes[:size] for x, size in zip(self._sources, self._sizes, strict=True)]
        rows: list[int] = np.flatnonzero(np.isin(each.pop(source), np.concatenate(each))).tolist()
        return rows

    def _check_crop(self, text: Lists) -> None:
        if not (crop := self._waves.options.crop):
            return
        if text is not None or self._options.sets_tokens:
            raise UsageError("a transcript would not fit a crop", "Drop text, vocab and tokenizer.")
        pipeline, self._left_out = self._front._pipeline(None), ("text",)
        if excess := pipeline.excess(count := round(crop * pipeline.input_rate)):
            raise UsageError(f"the crop {excess}")
        if not pipeline.frame_count(count):
            raise UsageError(f"a crop of {crop:g} s is too short for a frame")

    def _check_alignment(self) -> None:
        if self._has_label_sequences and self._waves.options.crop:
            hint = "Drop crop, or cut the audio with segments and label those."
            raise UsageError("a sequence of labels would not fit a crop", hint)
        if self._has_label_sequences and self._waves.changes_speed:
            _log.warning("speed does not stretch the labels. If they are one a frame, drop it.")

    def _open_effects(self, inputs: Inputs) -> None:
        waves, allow_commands = self._waves, self._options.allow_commands
        if (name := waves.options.noise) is not None:
            waves.noises = Noises(os.fspath(name), allow_commands, inputs)
        if (name := waves.options.reverb) is not None:
            waves.responses = ImpulseResponses(os.fspath(name), allow_commands, inputs)

    def _check_fields(self, names: list[str]) -> None:
        for field in sorted({"text", "label"} - set(self._left_out)):
            counts = [listing.having[field] for listing in self._sources]
            self._leave_out_unless_everywhere(field, counts, names)
        if self._needs_text and not self._options.keeps_order:
            for name, listing, rows in zip(names, self._sources, self._selection.rows, strict=True):
                count = listing.having["text"]
                is_sound = count == len(listing) or (count and self._ledger)
                for row in () if is_sound else rows.tolist():
                    if "text" not in listing.glance(row):
                        hint = "Give text= or text_column=, or mode='test'."
                        raise DataError(f"{name} has no text for {listing.key(row)}", hint)

    def _check_rates(self, names: list[str]) -> None:
        """A front end with no rate of its own is another one at each rate."""
        if len(names) == 1 or self._front.sample_rate:
            return
        rates = {}
        for name, readers, rows in zip(names, self._readers, self._selection.rows, strict=True):
            cuts = (readers.own().cuts([row], is_ranged=True)[0] for row in rows[:20].tolist())
            rates[name] = next((x.audio.rate for x in cuts if isinstance(x, OpenedRow)), None)
        if len({*filter(None, rates.values())}) > 1:
            found = ", ".join(f"{name} at {rate} Hz" for name, rate in rates.items() if rate)
            hint = "Give the front end a sample_frequency, with allow_downsample or allow_upsample."
            raise DataError(f"these would get different front ends: {found}", hint)

    @property
    def _varies(self) -> bool:
        return super()._varies or (self._waves.changes_speed and not self._waves.options.crop)

    def _measured(self, source: int) -> tuple[Array, Array]:
        if source not in self._lengths:
            listing, reader = self._sources[source], self._readers[source].own()
            skips = bool(self._ledger)
            self._lengths[source] = lengths_of(listing, self._sizes[source], reader, skips=skips)
        return self._lengths[source]

    def _seconds(self, source: int, rows: Numbers) -> Array:
        counts, rates = self._measured(source)
        return np.where(counts < 0, np.nan, counts / rates)[rows]

    def _own_frames(self, source: int, rows: Numbers, turns: Numbers) -> Numbers:
        listing, front, frames = self._sources[source], self._front, np.zeros(len(rows), np.int64)
        is_fixed = self._waves.options.crop
        counts, rates = (listing.counts, listing.rates) if is_fixed else self._measured(source)
        counts, rates, hashes = counts[rows].clip(0), rates[rows], listing.hashes[rows]
        for rate in np.unique(rates).tolist():
            at, own = rates == rate, counts
            try:
                pipeline = self._readers[source].own().pipeline(rate)
            except DataError:  # The lists have no rate, or whoever loads the record is told.
                pipeline = front._pipeline(None)
                own = counts * pipeline.input_rate // rate
            samples = self._waves.counts(own[at], pipeline, hashes[at], turns[at])
            frames[at] = each_count(pipeline.frame_count, samples)
        return frames

    def _load(self, draws: Draws, room: BatchBuffer | None) -> list[LoadedRecord]:
        if self._is_stale:
            raise file_changed_error(" or ".join(listing.places.audio for listing in self._sources))
        batch = AudioBatchLoader(self._waves, self._payload)
        for source, places, rows in self._selection.by_source(draws.picks):
            hashes = self._sources[source].hashes[rows]
            batch.open(self._readers[source].own(), places, rows, hashes, draws.turns[places])
        return batch.load(None if self._steps else room)  # Steps give new matrices.

    def _account(self, losses: Losses) -> None:
        """A record counts once, however often it comes."""
        if losses and self._ledger:
            new = {key: error for key, error in losses if key not in self.skipped}
            self.skipped |= {key: error.message for key, error in new.items()}
            self._ledger.leave_out(list(new.items()))

    def _fingerprint(self) -> int:
        facts = self._front.columns, round(self._front.frame_rate, 3), *self._waves.facts()
        return zlib.crc32(ascii(facts).encode(), super()._fingerprint())

    def _settings(self) -> dict[str, Any]:
        front = dict[str, str]()
        for name, value in re.findall(r"--([\w-]+)=(.*)", self._front.config()):
            label = f"the front end's {name.replace('-', '_')}"
            front[label] = front.get(label, "") + value  # `then` comes once for each step.
        # Under its old name, stored states say `nearest` whatever the rounding was.
        front["the rounding of segments"] = front.pop("the front end's segment_rounding")
        front["the front end's features"] = self._front._settings.features.name
        return super()._settings() | self._waves.settings() | front

    def _stamp(self) -> int:
        return zlib.crc32(ascii(self._steps.record()).encode(), self._fingerprint())

    def __getstate__(self) -> dict[str, Any]:
        known = {"version": _PICKLE_VERSION, "stamp": self._stamp()}
        return known | {"arguments": self._arguments, "epoch": self._counter.saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version", 1)) != _PICKLE_VERSION:
            cause = f"this dataset was pickled in version {version}"
            raise DataError(cause, "Load it with a newer featkit.")
        self._is_restored = True
        AudioDataset.__init__(self, **state["arguments"])
        self._counter = EpochCounter.restored(state["epoch"])
        # An error while a task is unpickled would end the worker, and leave its pool waiting.
        self._is_stale = state["stamp"] != self._stamp()
