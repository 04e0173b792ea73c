"""The lines of a lhotse cut manifest, whose `load_features` reads what featkit wrote."""

import json
from typing import Any

from featkit._corpus.variants import Variants
from featkit._extraction.provenance import FromAudio
from featkit._extraction.written_lists import DescribedUtterance
from featkit._frontend.kinds import FbankOptions
from featkit._frontend.pipeline import Pipeline, make_pipeline
from featkit._frontend.settings import ExtractionSettings
from featkit._job.ledger import JobWarnings

Record = dict[str, Any]

_SLACK_SECONDS = 0.01  # by which a supervision's rounded times may pass its audio


def can_be_mixed(pipeline: Pipeline) -> bool:
    """lhotse mixes stored features by adding their exponentials, so they must be the natural
    logarithms of mel power and nothing else."""
    options = pipeline.options
    if not isinstance(options, FbankOptions) or not options.use_power or options.use_energy:
        return False
    is_changed = pipeline.after or pipeline.links or options.with_pitch
    return not is_changed and bool(log := pipeline.plan.log) and getattr(log, "scale", 0) == 1


def _type_of(pipeline: Pipeline) -> str:
    """lhotse chooses how to mix by the type. For these others it has no way, and raises."""
    if can_be_mixed(pipeline):
        return "kaldi-fbank"
    return "kaldi-mfcc" if pipeline.options.name == "mfcc" else "featkit"


class LhotseCuts:
    def __init__(self, settings: ExtractionSettings, warnings: JobWarnings) -> None:
        self._options, self._variants = settings.features, Variants(settings.inputs)
        self._origin, self._warnings = FromAudio(settings), warnings

    def line(self, x: DescribedUtterance) -> str:
        pipeline, own = make_pipeline(self._options, x.rate), x.notes.cut or {}
        rate, hop = pipeline.rate, max(1, round(pipeline.frame_seconds * pipeline.rate))

        def duration_of(frames: int) -> float:
            """lhotse counts as --snip-edges=false does. Any other count needs its own duration."""
            fits = (round(x.seconds * rate) + hop // 2) // hop == frames
            return x.seconds if fits else frames * hop / rate

        # Of padded features, lhotse loads only the rows within the cut.
        unpadded = self._origin.facts(x.rate, x.seconds, x.frames).unpadded
        stored, duration = duration_of(x.frames), duration_of(unpadded or x.frames)
        channel = x.channel or 0
        cut: Record = {"id": x.key, "start": x.start, "duration": duration, "channel": channel}
        cut["supervisions"] = [
            supervision | {"recording_id": x.recording, "channel": channel}
            for supervision in self._supervisions(x, duration)
        ]
        cut["features"] = {
            "type": _type_of(pipeline),
            "num_frames": x.frames,
            "num_features": pipeline.columns,
            "frame_shift": pipeline.frame_seconds,
            "sampling_rate": rate,
            "start": x.start,
            "duration": stored,
            "storage_type": "kaldiio",
            "storage_path": x.place,
            "storage_key": x.key,
            "recording_id": x.recording,
            "channels": channel,
        }
        recording = own.get("recording", {})
        is_same_audio = x.variant.speed == 1 and rate == x.rate and duration <= x.seconds
        numbers = ids if isinstance(ids := recording.get("channel_ids"), list) else []
        if is_same_audio and channel in numbers and (x.channel is not None or len(numbers) == 1):
            cut["recording"] = recording
        if "custom" in own and x.variant.speed == 1 and x.variant.piece is None:
            cut["custom"] = own["custom"]
        return json.dumps(cut | {"type": "MonoCut"}, default=str)

    def _supervisions(self, x: DescribedUtterance, duration: float) -> list[Record]:
        """Those of the cut that it came from, or else one for its text and speaker."""
        listed, variant = (x.notes.cut or {}).get("supervisions"), x.variant
        notes = {k: v for k, v in (("text", x.notes.text), ("speaker", x.notes.speaker)) if v}
        if not listed:
            whole = {"id": x.key, "start": 0, "duration": min(duration, x.seconds), **notes}
            # A first piece that is shorter than the others is also the last.
            is_all = variant.piece is None or (
                variant.piece == 0 and x.seconds < self._variants.piece_samples(x.rate) / x.rate
            )
            return [whole if is_all else self._without_text(whole)] if notes else []
        kept = []
        for old in listed:
            start, length = (float(old[name]) / variant.speed for name in ("start", "duration"))
            new = old | {"id": variant.key(str(old.get("id")))}
            if len(listed) == 1:  # A list or a column that the user named has had its say.
                new |= notes
            elif old.get("speaker"):
                new["speaker"] = variant.renamed(str(old["speaker"]))
            if variant.speed != 1 or x.offset:
                new.pop("alignment", None)
            if variant.piece is not None:
                start, end = start - x.offset, start + length - x.offset
                if end <= _SLACK_SECONDS or start >= min(duration, x.seconds):
                    continue
                if start < -_SLACK_SECONDS or end > x.seconds + _SLACK_SECONDS:
                    new = self._without_text(new)
                start, length = max(0, start), min(end, duration) - max(0, start)
            elif start < duration < start + length <= x.seconds + _SLACK_SECONDS:
                length = duration - start  # The cut has become shorter.
            kept.append(new | {"start": start, "duration": length})
        return kept

    def _without_text(self, supervision: Record) -> Record:
        """For one that goes on in another piece, since nobody knows which words are in this one."""
        if supervision.get("text"):
            self._warnings.once(
                "chunk",
                f"--chunk cuts through the transcript of {supervision['id']}. The cuts have no "
                "text for it, or for any other that does not lie within one piece.",
            )
        return {k: v for k, v in supervision.items() if k not in ("text", "alignment", "custom")}
