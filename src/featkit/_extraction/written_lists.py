"""The lists that describe what a job has written: text, utt2spk, segments and lhotse's cuts."""

import functools
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from featkit._audio.base import ALL_SAMPLES
from featkit._audio.segments import Segment
from featkit._corpus.lists import AnnotationRequest
from featkit._corpus.utterances import Annotations, Utterance, one_line
from featkit._corpus.variants import Variant, Variants
from featkit._errors import DataError, JobError, UsageError
from featkit._extraction.extractor import ComputedMatrix
from featkit._extraction.provenance import FeatureFacts
from featkit._frontend.kinds import FbankOptions
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.settings import ExtractionSettings, make_pipeline
from featkit._io import replacing
from featkit._io.outputs import Outputs
from featkit._io.specifiers import parse_wspecifier, to_bytes
from featkit._job.job import Job
from featkit._job.ledger import JobWarnings
from featkit._job.output import Encoded
from featkit._tables.notes import EntryNotes
from featkit._tables.writer_base import TableWriter

_SLACK_SECONDS = 0.01  # by which a supervision's rounded times may pass the end of its audio

JsonObject = dict[str, Any]


class WrittenUtterance(NamedTuple):
    """What is known of a matrix that has been written, in this job or in a finished part."""

    line: Utterance  # the line of the list that it comes from
    key: str
    frames: int
    seconds: float
    rate: int  # of the audio
    is_multichannel: bool  # whether its recording has several channels
    place: str  # as an scp has it, or empty if the output is no archive in a file
    variant: Variant


class DescribedUtterance(NamedTuple):
    """A `WrittenUtterance` with all that the lists say about it."""

    written: WrittenUtterance
    notes: Annotations  # of the whole utterance, also for a chunk of it
    recording: str
    start: float  # in seconds of the recording
    chunk_start: float  # in seconds of the utterance
    channel: int | None  # if an option or the list has chosen one


def annotations_for(settings: ExtractionSettings, *, for_table: bool = False) -> AnnotationRequest:
    """What the corpus must be read with, for the lists that these settings ask for.

    `for_table` says that the table itself stores any text and speakers.
    """
    inputs, output = settings.inputs, settings.output
    return AnnotationRequest(
        vtln_map=inputs.vtln_map,
        utt2spk=inputs.utt2spk,
        text=inputs.text,
        notes=for_table or bool(output.write_text or output.write_utt2spk or output.write_cuts),
        needs_text=bool(output.write_text),
        cuts=bool(output.write_cuts),
        uses_text=for_table or bool(output.write_text or output.write_cuts),
    )


def notes_for_table(
    variants: Variants, warnings: JobWarnings, matrix: ComputedMatrix
) -> EntryNotes:
    """The text and the speaker that a table stores. Only a whole utterance has its text."""
    clip = matrix.clip
    notes = variants.notes_of(clip.utterance, clip.variant._replace(chunk=None))
    if notes.text and not clip.is_whole:
        warnings.once(
            "chunk in table",
            f"--chunk cuts {clip.utterance.key} in pieces, so the table has no text for it, or for "
            "any other utterance that is longer than one piece.",
        )
    return EntryNotes(notes.text if clip.is_whole else None, notes.speaker)


class _ListFile(NamedTuple):
    write: Callable[[bytes], None]
    line_for: Callable[[DescribedUtterance], str]


class WrittenLists:
    """Writes the lists that a job's --write-... options ask for. It is false if there are none."""

    def __init__(self, job: Job, settings: ExtractionSettings, *, has_places: bool) -> None:
        output = settings.output
        self._variants = Variants(settings.inputs)
        self._rounding = settings.inputs.segment_rounding
        self._utt2spk_to_check = output.write_utt2spk
        self._files: list[_ListFile] = []
        segment_line = functools.partial(_segment_line, self._rounding)
        for name, kind, line_for in (
            (output.write_text, replacing.TRANSCRIPTS_FILE, _text_line),
            (output.write_utt2spk, replacing.SPEAKERS_FILE, _utt2spk_line),
            (output.write_segments, replacing.SEGMENTS_FILE, segment_line),
        ):
            if name:
                self._files.append(_ListFile(_open_list(job.outputs, name, kind), line_for))
        if name := output.write_cuts:
            if not has_places:
                raise UsageError("lhotse's cuts point into an archive in a file", "Write x.ark.")
            if name.lower().removesuffix(".gz").endswith((".json", ".yaml", ".yml")):
                raise UsageError(f"lhotse would not read {name} by lines", "Name it x.jsonl.gz.")
            write = _open_list(job.outputs, name, replacing.CUTS_FILE)
            self._files.append(_ListFile(write, LhotseCuts(settings, job.warnings).line_for))

    def __bool__(self) -> bool:
        return bool(self._files)

    def add(self, writer: TableWriter, items: Sequence[Encoded[ComputedMatrix]]) -> None:
        """Describe the matrices that `writer` has just written."""
        places = writer.places() if writer.has_places else [""] * len(items)
        self.write(map(_as_written, items, places))

    def write(self, utterances: Iterable[WrittenUtterance]) -> None:
        for utterance in map(self._describe, utterances):
            if self._utt2spk_to_check and not utterance.notes.speaker:
                _refuse_to_replace_real_speakers(self._utt2spk_to_check)
            self._utt2spk_to_check = ""  # The first utterance stands for all.
            for file in self._files:
                file.write(to_bytes(f"{file.line_for(utterance)}\n"))

    def _describe(self, written: WrittenUtterance) -> DescribedUtterance:
        line, rate, variant = written.line, written.rate, written.variant
        chunk_first = (variant.chunk or 0) * self._variants.chunk_samples(rate)
        segment_first = 0
        if line.segment:
            segment = variant.moved(line.segment.at(rate))
            segment_first, _ = segment.samples(rate, ALL_SAMPLES, self._rounding)
        return DescribedUtterance(
            written,
            notes=self._variants.notes_of(line, variant._replace(chunk=None)),
            recording=variant.renamed(line.recording),
            start=(segment_first + chunk_first) / rate,
            chunk_start=chunk_first / rate,
            channel=self._variants.channel_of(line, variant),
        )


def _as_written(item: Encoded[ComputedMatrix], place: str) -> WrittenUtterance:
    clip = item.matrix.clip
    return WrittenUtterance(
        line=clip.utterance,
        key=clip.key,
        frames=item.matrix.frames,
        seconds=clip.seconds,
        rate=clip.rate,
        is_multichannel=clip.audio.channels > 1,
        place=place,
        variant=clip.variant,
    )


def _refuse_to_replace_real_speakers(name: str) -> None:
    """--write-utt2spk is easily typed for --utt2spk, and would then put keys in their place."""
    try:
        replacing.refuse_to_replace(
            parse_wspecifier(name).name, replacing.PLACEHOLDER_SPEAKERS_FILE
        )
    except DataError:
        raise JobError(
            f"the output {name} has speakers and this job knows none, so it is not replaced",
            "To read the speakers from it, give it as --utt2spk. If it is not needed, remove it.",
        ) from None


def _text_line(utterance: DescribedUtterance) -> str:
    return f"{utterance.written.key} {one_line(utterance.notes.text or '')}".rstrip(" ")


def _utt2spk_line(utterance: DescribedUtterance) -> str:
    key = utterance.written.key
    return f"{key} {utterance.notes.speaker or key}"


def _segment_line(rounding: str, utterance: DescribedUtterance) -> str:
    """A line that gives the same samples when it is read back with this rounding."""
    written, start = utterance.written, utterance.start
    rate = written.rate
    first = round(start * rate)
    stop = first + round(written.seconds * rate)
    times = [_format_seconds(start), _format_seconds(start + written.seconds)]
    as_read = Segment(written.key, utterance.recording, float(times[0]), float(times[1]), None, 0)
    if as_read.samples(rate, ALL_SAMPLES, rounding) != (first, stop):
        # Truncation takes a time just short of a sample for the one before it.
        times = [_format_seconds((first + 0.1) / rate), _format_seconds((stop + 0.3) / rate)]
    fields = [written.key, utterance.recording, *times]
    # Kaldi's scripts take no fifth column, so the one channel of a mono recording is not named.
    if utterance.channel or (utterance.channel == 0 and written.is_multichannel):
        fields.append(str(utterance.channel))
    return " ".join(fields)


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.7f}".rstrip("0").rstrip(".")


def _open_list(outputs: Outputs, name: str, kind: replacing.FileKind) -> Callable[[bytes], None]:
    """Open a list for writing. One whose name ends in .gz is compressed."""
    specifier = parse_wspecifier(name)
    if specifier.scp is not None:
        raise UsageError(f"{name}: a list has no index", "Give a plain file name.")
    output = outputs.listing(specifier.name, kind)
    if not specifier.name.lower().endswith(".gz") or specifier.name.startswith("|"):
        return lambda data: output.write([data])
    compressor = zlib.compressobj(1, wbits=31)  # gzip, with no time in its header
    outputs.on_success(lambda: output.write([compressor.flush()]))
    return lambda data: output.write([compressor.compress(data)])


class LhotseCuts:
    """Makes the lines of --write-cuts: lhotse cuts whose `load_features` reads what featkit wrote.

    An utterance that was itself read from a cut keeps that cut's supervisions and other fields.
    """

    def __init__(self, settings: ExtractionSettings, warnings: JobWarnings) -> None:
        self._pipeline_at = functools.cache(functools.partial(make_pipeline, settings.features))
        self._variants = Variants(settings.inputs)
        self._facts = FeatureFacts(settings.features)
        self._warnings = warnings

    def line_for(self, utterance: DescribedUtterance) -> str:
        written = utterance.written
        variant = written.variant
        pipeline = self._pipeline_at(written.rate)
        # Of padded features, lhotse loads only the rows within the cut.
        unpadded = self._facts.of(written.rate, written.seconds, written.frames).unpadded
        duration = _duration_for(unpadded or written.frames, written.seconds, pipeline)
        channel = utterance.channel or 0
        cut: JsonObject = {
            "id": written.key,
            "start": utterance.start,
            "duration": duration,
            "channel": channel,
            "supervisions": [
                supervision | {"recording_id": utterance.recording, "channel": channel}
                for supervision in self._supervisions(utterance, duration)
            ],
            "features": {
                "type": _lhotse_type(pipeline),
                "num_frames": written.frames,
                "num_features": pipeline.columns,
                "frame_shift": pipeline.frame_seconds,
                "sampling_rate": pipeline.rate,
                "start": utterance.start,
                "duration": _duration_for(written.frames, written.seconds, pipeline),
                "storage_type": "kaldiio",
                "storage_path": written.place,
                "storage_key": written.key,
                "recording_id": utterance.recording,
                "channels": channel,
            },
        }
        original = utterance.notes.cut or {}
        is_same_audio = variant.speed == 1 and pipeline.rate == written.rate
        if is_same_audio and duration <= written.seconds and _is_one_channel_of_cut(utterance):
            cut["recording"] = original["recording"]
        if "custom" in original and variant.speed == 1 and variant.chunk is None:
            cut["custom"] = original["custom"]
        return json.dumps(cut | {"type": "MonoCut"}, default=str)

    def _supervisions(self, utterance: DescribedUtterance, duration: float) -> list[JsonObject]:
        """Keep the supervisions of the utterance's cut, or make one from its text and speaker."""
        notes, written = utterance.notes, utterance.written
        seconds, variant = written.seconds, written.variant
        labels = {"text": notes.text, "speaker": notes.speaker}
        labels = {name: value for name, value in labels.items() if value}
        listed = (notes.cut or {}).get("supervisions")
        if not listed:
            if not labels:
                return []
            whole = {"id": written.key, "start": 0, "duration": min(duration, seconds), **labels}
            # A part's record does not say whether a chunk is the last, but a short one must be.
            full_seconds = self._variants.chunk_samples(written.rate) / written.rate
            is_whole = variant.chunk is None or (variant.chunk == 0 and seconds < full_seconds)
            return [whole if is_whole else self._without_text(whole)]
        kept = []
        for old in listed:
            new = old | {"id": variant.key(str(old.get("id")))}
            if len(listed) == 1:  # Its labels may have come from a list that the user named.
                new |= labels
            elif old.get("speaker"):
                new["speaker"] = variant.renamed(str(old["speaker"]))
            if variant.speed != 1 or utterance.chunk_start:
                new.pop("alignment", None)
            start = float(old["start"]) / variant.speed
            length = float(old["duration"]) / variant.speed
            if variant.chunk is not None:
                end = start + length - utterance.chunk_start
                start -= utterance.chunk_start
                if end <= _SLACK_SECONDS or start >= min(duration, seconds):
                    continue
                if start < -_SLACK_SECONDS or end > seconds + _SLACK_SECONDS:
                    new = self._without_text(new)
                start = max(0, start)
                length = min(end, duration) - start
            elif start < duration < start + length <= seconds + _SLACK_SECONDS:
                length = duration - start  # The cut is a little shorter than its audio.
            kept.append(new | {"start": start, "duration": length})
        return kept

    def _without_text(self, supervision: JsonObject) -> JsonObject:
        """For a supervision that goes on in another chunk: nobody knows which words are in this."""
        if supervision.get("text"):
            self._warnings.once(
                "chunk",
                f"--chunk cuts through the transcript of {supervision['id']}. The cuts have no "
                "text for it, or for any other that does not lie within one piece.",
            )
        about_words = "text", "alignment", "custom"
        return {name: value for name, value in supervision.items() if name not in about_words}


def can_be_mixed(pipeline: Pipeline) -> bool:
    """Whether lhotse can mix these features with others.

    It adds their exponentials, so they must be the natural logarithms of mel power and no more.
    """
    options = pipeline.options
    if not isinstance(options, FbankOptions) or not options.use_power or options.use_energy:
        return False
    if pipeline.frame_steps or pipeline.then_steps or options.with_pitch:
        return False
    return getattr(pipeline.plan.log, "scale", 0) == 1


def _lhotse_type(pipeline: Pipeline) -> str:
    """lhotse chooses how to mix by the type. For the last two it has no way, and says so."""
    if can_be_mixed(pipeline):
        return "kaldi-fbank"
    return "kaldi-mfcc" if pipeline.options.name == "mfcc" else "featkit"


def _duration_for(frames: int, seconds: float, pipeline: Pipeline) -> float:
    """A duration from which lhotse gets this number of frames: the audio's own, if that fits.

    lhotse counts frames as --snip-edges=false does.
    """
    rate = pipeline.rate
    hop = max(1, round(pipeline.frame_seconds * rate))
    fits = (round(seconds * rate) + hop // 2) // hop == frames
    return seconds if fits else frames * hop / rate


def _is_one_channel_of_cut(utterance: DescribedUtterance) -> bool:
    """Whether it came from a cut with a recording, and is one known channel of that recording."""
    numbers = (utterance.notes.cut or {}).get("recording", {}).get("channel_ids")
    if not isinstance(numbers, list):
        return False
    return numbers == [0] if utterance.channel is None else utterance.channel in numbers
