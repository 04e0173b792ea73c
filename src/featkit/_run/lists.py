"""The lists that describe what was written: text, utt2spk, segments and lhotse's cuts."""

import functools
import re
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from featkit._audio.base import ALL
from featkit._audio.sources import Source
from featkit._errors import UsageError
from featkit._inputs.extras import Wanted
from featkit._inputs.utterances import Notes, Utterance
from featkit._run.settings import Settings
from featkit._run.variants import Variant, Variants
from featkit._streams import replacing
from featkit._streams.names import parse_write, to_bytes
from featkit._streams.outputs import Outputs

# The line that it is from, its key, frames, seconds and rate, and its place in an archive.
Made = tuple[Utterance[Source], str, int, float, int, str]

_BREAKS = re.compile(r"[\0- \x7f]*[\0-\x1f\x7f][\0- \x7f]*")


class Described(NamedTuple):
    key: str
    variant: Variant
    notes: Notes
    recording: str
    start: float
    seconds: float
    channel: int | None
    frames: int
    rate: int  # of the audio
    place: str


def wanted_by(settings: Settings) -> Wanted:
    inputs, output = settings.inputs, settings.output
    notes = bool(output.write_text or output.write_utt2spk or output.write_cuts)
    uses = notes, bool(output.write_text), bool(output.write_cuts)
    return Wanted(inputs.vtln_map, inputs.utt2spk, inputs.text, *uses)


def one_line(text: str) -> str:
    return (text if text.isprintable() else _BREAKS.sub(" ", text)).strip(" ")


class Lists:
    """It is false if none is asked for."""

    def __init__(self, outputs: Outputs, settings: Settings, *, has_places: bool) -> None:
        self._settings, self._variants, output = (
            settings,
            Variants(settings.inputs),
            settings.output,
        )
        self._files: list[tuple[Callable[[bytes], None], Callable[[Described], str]]] = []
        for name, kind, line in (
            (output.write_text, replacing.TEXT, _transcript),
            (output.write_utt2spk, replacing.SPEAKERS, _speaker),
            (output.write_segments, replacing.SEGMENTS, _segment),
        ):
            if name:
                self._files.append((_open(outputs, name, kind), line))
        if name := output.write_cuts:
            from featkit._run.cuts import cut_of

            if not has_places:
                raise UsageError("lhotse's cuts point into an archive in a file", "Write x.ark.")
            if name.lower().removesuffix(".gz").endswith((".json", ".yaml", ".yml")):
                raise UsageError(f"lhotse would not read {name} by lines", "Name it x.jsonl.gz.")
            write = _open(outputs, name, replacing.CUTS)
            self._files.append((write, functools.partial(cut_of, settings.features)))

    def __bool__(self) -> bool:
        return bool(self._files)

    def write(self, made: Iterable[Made]) -> None:
        for written in (self._described(*each) for each in made):
            for write, line in self._files:
                write(to_bytes(f"{line(written)}\n"))

    def _described(
        self, line: Utterance[Source], key: str, frames: int, seconds: float, rate: int, place: str
    ) -> Described:
        variants, rounding = self._variants, self._settings.inputs.segment_rounding
        variant = variants.parse(key)[1]
        first = (variant.piece or 0) * variants.piece_samples(rate)
        if line.segment:
            first += variant.moved(line.segment.at(rate)).samples(rate, ALL, rounding)[0]
        where = (
            variant.renamed(line.recording),
            first / rate,
            seconds,
            variants.channel_of(line, variant),
        )
        return Described(
            key, variant, variants.notes_of(line, variant), *where, frames, rate, place
        )


def _transcript(x: Described) -> str:
    return f"{x.key} {one_line(x.notes.text or '')}".rstrip(" ")


def _speaker(x: Described) -> str:
    return f"{x.key} {x.notes.speaker or x.key}"


def _segment(x: Described) -> str:
    """With digits enough for a sample. Kaldi's scripts take no fifth column, so 0 goes unsaid."""
    times = (f"{time:.7f}".rstrip("0").rstrip(".") for time in (x.start, x.start + x.seconds))
    return " ".join([x.key, x.recording, *times, *([str(x.channel)] if x.channel else [])])


def _open(outputs: Outputs, name: str, kind: replacing.FileKind) -> Callable[[bytes], None]:
    if (specifier := parse_write(name)).scp is not None:
        raise UsageError(f"{name}: a list has no index", "Give a plain file name.")
    listing = outputs.listing(specifier.name, kind)
    if not specifier.name.lower().endswith(".gz") or specifier.name.startswith("|"):
        return lambda data: listing.write([data])
    packer = zlib.compressobj(1, wbits=31)  # gzip, with no time in it
    outputs.on_success(lambda: listing.write([packer.flush()]))
    return lambda data: listing.write([packer.compress(data)])
