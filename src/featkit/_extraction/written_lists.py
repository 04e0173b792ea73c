"""The lists that describe what was written: text, utt2spk, segments and lhotse's cuts."""

import functools
import re
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from featkit._audio.base import ALL_SAMPLES
from featkit._audio.segments import Segment
from featkit._audio.sources import AudioSource
from featkit._corpus.lists import AnnotationRequest
from featkit._corpus.utterances import Annotations, Utterance
from featkit._corpus.variants import Variant, Variants
from featkit._errors import DataError, JobError, UsageError
from featkit._frontend.settings import ExtractionSettings
from featkit._io import replacing
from featkit._io.outputs import Outputs
from featkit._io.specifiers import parse_wspecifier, to_bytes
from featkit._run.run import Result, Run

_BREAKS = re.compile(r"[\0- \x7f]*[\0-\x1f\x7f][\0- \x7f]*")


class WrittenUtterance(NamedTuple):
    """An utterance that has been written."""

    line: Utterance[AudioSource]  # of the list, which it is from
    key: str
    frames: int
    seconds: float
    rate: int  # of the audio
    is_multichannel: bool
    place: str  # in an archive


def is_multichannel(result: Result) -> bool:
    """Whether its recording has several channels."""
    return getattr(result.origin, "channels", 1) > 1


class DescribedUtterance(NamedTuple):
    key: str
    variant: Variant
    notes: Annotations  # of the whole utterance, also for a piece of it
    recording: str
    start: float
    seconds: float
    channel: int | None
    frames: int
    rate: int  # of the audio
    place: str
    is_multichannel: bool
    offset: float  # of a piece of --chunk, within its utterance


def annotations_for(settings: ExtractionSettings) -> AnnotationRequest:
    inputs, output = settings.inputs, settings.output
    notes = bool(output.write_text or output.write_utt2spk or output.write_cuts)
    uses = notes, bool(output.write_text), bool(output.write_cuts)
    return AnnotationRequest(inputs.vtln_map, inputs.utt2spk, inputs.text, *uses)


def one_line(text: str) -> str:
    return (text if text.isprintable() else _BREAKS.sub(" ", text)).strip(" ")


class WrittenLists:
    """It is false if none is asked for."""

    def __init__(self, run: Run, settings: ExtractionSettings, *, has_places: bool) -> None:
        self._settings, self._variants = settings, Variants(settings.inputs)
        self._unchecked_speakers = settings.output.write_utt2spk
        outputs, output = run.outputs, settings.output
        segment = functools.partial(_segment, settings.inputs.segment_rounding)
        self._files: list[tuple[Callable[[bytes], None], Callable[[DescribedUtterance], str]]] = []
        for name, kind, line in (
            (output.write_text, replacing.TRANSCRIPTS_FILE, _transcript),
            (output.write_utt2spk, replacing.SPEAKERS_FILE, _speaker),
            (output.write_segments, replacing.SEGMENTS_FILE, segment),
        ):
            if name:
                self._files.append((_open(outputs, name, kind), line))
        if name := output.write_cuts:
            from featkit._extraction.lhotse_cuts import LhotseCuts

            if not has_places:
                raise UsageError("lhotse's cuts point into an archive in a file", "Write x.ark.")
            if name.lower().removesuffix(".gz").endswith((".json", ".yaml", ".yml")):
                raise UsageError(f"lhotse would not read {name} by lines", "Name it x.jsonl.gz.")
            write = _open(outputs, name, replacing.CUTS_FILE)
            self._files.append((write, LhotseCuts(settings, run.warnings).line))

    def __bool__(self) -> bool:
        return bool(self._files)

    def write(self, made: Iterable[WrittenUtterance]) -> None:
        for written in map(self._described, made):
            if self._unchecked_speakers and not written.notes.speaker:
                _keep_real_speakers(self._unchecked_speakers)
            self._unchecked_speakers = ""  # The first utterance stands for all.
            for write, line in self._files:
                write(to_bytes(f"{line(written)}\n"))

    def _described(self, made: WrittenUtterance) -> DescribedUtterance:
        variants, rounding = self._variants, self._settings.inputs.segment_rounding
        line, rate, variant = made.line, made.rate, variants.parse(made.key)[1]
        first = offset = (variant.piece or 0) * variants.piece_samples(rate)
        if line.segment:
            first += variant.moved(line.segment.at(rate)).samples(rate, ALL_SAMPLES, rounding)[0]
        return DescribedUtterance(
            key=made.key,
            variant=variant,
            notes=variants.notes_of(line, variant._replace(piece=None)),
            recording=variant.renamed(line.recording),
            start=first / rate,
            seconds=made.seconds,
            channel=variants.channel_of(line, variant),
            frames=made.frames,
            rate=rate,
            place=made.place,
            is_multichannel=made.is_multichannel,
            offset=offset / rate,
        )


def _keep_real_speakers(name: str) -> None:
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


def _transcript(x: DescribedUtterance) -> str:
    return f"{x.key} {one_line(x.notes.text or '')}".rstrip(" ")


def _speaker(x: DescribedUtterance) -> str:
    return f"{x.key} {x.notes.speaker or x.key}"


def _segment(rounding: str, x: DescribedUtterance) -> str:
    """A line that gives the same samples when it is read back with this rounding."""
    first, count = round(x.start * x.rate), round(x.seconds * x.rate)
    times = [_digits(x.start), _digits(x.start + x.seconds)]
    as_read = Segment(x.key, x.recording, float(times[0]), float(times[1]), None, 0)
    if as_read.samples(x.rate, ALL_SAMPLES, rounding) != (first, first + count):
        # Truncation takes a time just short of a sample for the one before it.
        times = [_digits((first + 0.1) / x.rate), _digits((first + count + 0.3) / x.rate)]
    # Kaldi's scripts take no fifth column, so the one channel of a mono recording goes unsaid.
    channel = [str(x.channel)] if x.channel or (x.channel == 0 and x.is_multichannel) else []
    return " ".join([x.key, x.recording, *times, *channel])


def _digits(seconds: float) -> str:
    return f"{seconds:.7f}".rstrip("0").rstrip(".")


def _open(outputs: Outputs, name: str, kind: replacing.FileKind) -> Callable[[bytes], None]:
    if (specifier := parse_wspecifier(name)).scp is not None:
        raise UsageError(f"{name}: a list has no index", "Give a plain file name.")
    listing = outputs.listing(specifier.name, kind)
    if not specifier.name.lower().endswith(".gz") or specifier.name.startswith("|"):
        return lambda data: listing.write([data])
    packer = zlib.compressobj(1, wbits=31)  # gzip, with no time in it
    outputs.on_success(lambda: listing.write([packer.flush()]))
    return lambda data: listing.write([packer.compress(data)])
