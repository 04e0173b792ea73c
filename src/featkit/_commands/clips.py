"""From a batch of utterances to clips of samples, or to the reasons why not."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featkit import _limits as limits
from featkit._audio.base import Audio, BadAudio
from featkit._audio.library import Library
from featkit._audio.opening import blaming_audio
from featkit._audio.small_files import read_plain
from featkit._audio.sources import Source
from featkit._commands.ledger import Warnings
from featkit._commands.settings import Settings
from featkit._commands.utterances import Places, Utterance
from featkit._errors import DataError, JobError
from featkit._features.options import INT16_SCALE
from featkit._features.plan import Clip, Plan, make_plan
from featkit._inputs.segments import TO_THE_END
from featkit._native.arena import Arena
from featkit._options.declare import OptionError


class Filtered(NamedTuple):
    reason: str


Outcome = Clip | Filtered | DataError


class _Unfit(DataError):
    """The recording is sound, but this utterance cannot be made from it."""


class Cutter:
    def __init__(
        self, places: Places, library: Library, settings: Settings, warnings: Warnings
    ) -> None:
        self._places, self._library, self._warnings = places, library, warnings
        self._features, self._options = settings.features, settings.inputs
        # Kaldi compares with a float32, so that at 0.1 it drops every segment of just 0.10 s.
        self._shortest_segment = float(np.float32(min(self._options.min_segment_length, 1e30)))
        self._plans: dict[tuple[int, float | None], Plan] = {}

    def clips(self, batch: Sequence[Utterance], arena: Arena) -> list[Outcome]:
        """One outcome for each utterance, in order. Each source is opened once."""
        outcomes: dict[int, Outcome] = {}
        whole = [i for i, utterance in enumerate(batch) if utterance.segment is None]
        for i, plain in zip(
            whole, read_plain([batch[i].source for i in whole], arena), strict=True
        ):
            if plain:
                outcomes[i] = self._outcome(batch[i], plain, arena)
        by_source: dict[Source, list[int]] = defaultdict(list)
        for i, utterance in enumerate(batch):
            if i not in outcomes:
                by_source[utterance.source].append(i)
        for source, rows in by_source.items():
            try:
                with self._library.open(source, len(rows)) as audio, blaming_audio():
                    for i in rows:
                        outcomes[i] = self._outcome(batch[i], audio, arena)
            except BadAudio as error:
                for i in rows:
                    outcomes.setdefault(i, self._places.fault(batch[i], error))
            except JobError as error:
                raise JobError(*self._places.fault(batch[rows[0]], error).args) from None
        return [outcomes[i] for i in range(len(batch))]

    def _outcome(self, utterance: Utterance, audio: Audio, arena: Arena) -> Outcome:
        try:
            return self._cut(utterance, audio, arena)
        except _Unfit as error:
            if utterance.segment:
                return self._places.segment_fault(utterance.segment, error.message, error.hint)
            return self._places.fault(utterance, DataError(f"it {error.message}", error.hint))
        except (BadAudio, OptionError) as error:
            return self._places.fault(utterance, DataError(error.message, error.hint))

    def _cut(self, utterance: Utterance, audio: Audio, arena: Arena) -> Clip | Filtered:
        key, _, segment, warp = utterance
        options, rate = self._options, audio.rate
        plan = self._plans.get((rate, warp)) or self._plan(rate, warp)
        first, stop, channel = 0, audio.length, options.channel
        if segment:
            duration = audio.length / rate
            if misfit := segment.misfit(duration):
                raise _Unfit(misfit)
            end = duration if segment.end == TO_THE_END else min(segment.end, duration)
            if end - segment.start < self._shortest_segment:
                return Filtered(f"{end - segment.start:.3f} s is less than --min-segment-length")
            first, stop = segment.samples(rate, audio.length, options.segment_rounding)
            channel = channel if segment.channel is None else segment.channel
        count = stop - first
        if count / rate < options.min_duration:
            return Filtered(f"{count / rate:.3f} s is less than --min-duration")
        frames = plan.frame_count(count)
        if not count or not frames:
            raise _Unfit(
                f"has {count} samples, too few for one frame of {plan.options.frame_length:g} ms",
                "To leave out short utterances without counting them as bad, use --min-duration.",
            )
        longest = max(count, plan.resampled_count(count))
        if longest > limits.UTTERANCE_SAMPLES or 4 * frames * plan.columns > limits.MATRIX_BYTES:
            raise _Unfit(f"is too long for one matrix: {count / rate:.0f} s", "Use --segments.")
        if channel >= audio.channels:
            raise _Unfit(f"has no channel {channel}, of {audio.channels}", "They count from 0.")
        if channel < 0 and audio.channels > 1:
            self._warnings.once(
                "channels",
                f"{key} has {audio.channels} channels. The first is used, for it and for any "
                "others like it; choose with --channel.",
            )
        samples = audio.read(first, stop, max(channel, 0), arena)
        if samples.itemsize > 2:
            peak = max(-float(samples.min()), float(samples.max()))
            if not peak * INT16_SCALE <= limits.SAMPLE_PEAK:
                raise BadAudio("its samples include NaN, infinity or absurdly large numbers")
        return Clip(key, samples, plan, frames)

    def _plan(self, rate: int, warp: float | None) -> Plan:
        features = self._features
        if warp is not None:
            features = dataclasses.replace(features, vtln_warp=warp)
        plan = make_plan(features, rate)
        if warning := plan.warning():
            self._warnings.once("filters", warning)
        if len(self._plans) < 256:
            self._plans[rate, warp] = plan
        return plan
