"""A line of a lhotse cut manifest, whose `load_features` reads what featkit wrote."""

import json
from typing import Any

from featkit._features.kinds import FeatureOptions
from featkit._features.pipeline import make_pipeline
from featkit._run.lists import Described

Record = dict[str, Any]


def cut_of(options: FeatureOptions, x: Described) -> str:
    pipeline, own = make_pipeline(options, x.rate), x.notes.cut or {}
    rate, hop = pipeline.rate, max(1, round(pipeline.frame_seconds * pipeline.rate))
    # lhotse counts frames as --snip-edges=false does. Any other count needs a duration that fits.
    fits = (round(x.seconds * rate) + hop // 2) // hop == x.frames
    duration, channel = x.seconds if fits else x.frames * hop / rate, x.channel or 0
    cut: Record = {"id": x.key, "start": x.start, "duration": duration, "channel": channel}
    cut["supervisions"] = [
        supervision | {"recording_id": x.recording, "channel": channel}
        for supervision in _supervisions(x, min(duration, x.seconds), duration)
    ]
    cut["features"] = {
        "type": f"kaldi-{options.name}",
        "num_frames": x.frames,
        "num_features": pipeline.columns,
        "frame_shift": pipeline.frame_seconds,
        "sampling_rate": rate,
        "start": x.start,
        "duration": duration,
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


def _supervisions(x: Described, speech: float, duration: float) -> list[Record]:
    """Those of the cut that it came from, or else one for its text and speaker."""
    listed, variant = (x.notes.cut or {}).get("supervisions"), x.variant
    if not listed or variant.piece is not None:
        notes = {k: v for k, v in (("text", x.notes.text), ("speaker", x.notes.speaker)) if v}
        return [{"id": x.key, "start": 0, "duration": speech, **notes}] if notes else []
    kept = []
    for old in listed:
        start, length = (float(old[name]) / variant.speed for name in ("start", "duration"))
        if start < duration < start + length <= x.seconds + 0.01:  # The cut has become shorter.
            length = duration - start
        new = old | {"id": variant.key(str(old.get("id"))), "start": start, "duration": length}
        if len(listed) == 1:  # A list or a column that the user named has had its say.
            new |= {k: v for k, v in (("text", x.notes.text), ("speaker", x.notes.speaker)) if v}
        elif old.get("speaker"):
            new["speaker"] = variant.renamed(str(old["speaker"]))
        if variant.speed != 1:
            new.pop("alignment", None)
        kept.append(new)
    return kept
