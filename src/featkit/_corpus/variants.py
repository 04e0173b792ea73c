"""The names of the utterances that --speed, --channel each and --chunk make from one line."""

from typing import NamedTuple

from featkit._audio.base import MIX_CHANNELS
from featkit._audio.segments import TO_THE_END, Segment
from featkit._corpus.utterances import Annotations, Utterance
from featkit._options.declare import format_option_value
from featkit._options.job import InputOptions


class Variant(NamedTuple):
    """One of those utterances. For the line `utt`, `Variant(0.9, 1, 2)` is `sp0.9-utt-1-0002`."""

    speed: float = 1
    channel: int | None = None  # only with --channel each
    chunk: int | None = None  # only with --chunk; from 0

    def renamed(self, name: str) -> str:
        """The name of a speaker or a recording at this speed. As in Kaldi, 1 changes no name."""
        return name if self.speed == 1 else f"sp{format_option_value(self.speed)}-{name}"

    def key(self, line_key: str) -> str:
        channel = "" if self.channel is None else f"-{self.channel}"
        chunk = "" if self.chunk is None else f"-{self.chunk:04d}"
        return self.renamed(line_key) + channel + chunk

    def moved(self, segment: Segment) -> Segment:
        """The segment within the recording at this speed."""
        if self.speed == 1:
            return segment
        start = segment.start / self.speed
        end = segment.end if segment.end == TO_THE_END else segment.end / self.speed
        if not segment.constraints:  # Kaldi's script rounds a segments file to hundredths.
            start, end = round(start, 2), round(end, 2)
        return segment._replace(recording=self.renamed(segment.recording), start=start, end=end)


class Variants:
    """The variants that a job's options ask for. It is false if each line stays as it is."""

    def __init__(self, options: InputOptions) -> None:
        self.speeds = options.speed
        self.chunk = options.chunk  # in seconds, or 0
        self.each_channel = options.channel == "each"
        # The speed for each start of a key, such as 0.9 for "sp0.9-".
        self.prefixes = {Variant(speed).renamed(""): speed for speed in self.speeds if speed != 1}
        self._is_mixed = options.channel == "mix"
        self._chosen_channel = None
        if isinstance(options.channel, int) and options.channel >= 0:
            self._chosen_channel = options.channel

    def __bool__(self) -> bool:
        return bool(self.prefixes or self.each_channel or self.chunk)

    def is_ambiguous(self, line_key: str) -> bool:
        """Whether the copy of another line could get this key too."""
        return 1 in self.speeds and line_key.startswith(tuple(self.prefixes))

    def chunk_samples(self, rate: int) -> int:
        return int(self.chunk * rate + 1e-6)  # The product may fall just short of a whole number.

    def parse(self, key: str) -> tuple[str, Variant]:
        """The inverse of `Variant.key`: the key of the line, and the variant.

        This is for the records of finished parts, which store only keys. A clip knows both.
        """
        key, chunk = _split_number(key) if self.chunk else (key, None)
        key, channel = _split_number(key) if self.each_channel else (key, None)
        prefix, dash, rest = key.partition("-")
        speed = self.prefixes.get(prefix + dash, 1)
        return key if speed == 1 else rest, Variant(speed, channel, chunk)

    def line_of(self, key: str) -> str:
        return self.parse(key)[0]

    def channel_of(self, line: Utterance, variant: Variant) -> int | None:
        """The number of the utterance's channel, if an option or its list has chosen one."""
        if variant.channel is not None:
            return variant.channel
        if line.segment and line.segment.channel is not None:
            return None if line.segment.channel == MIX_CHANNELS else line.segment.channel
        return self._chosen_channel

    def notes_of(self, line: Utterance, variant: Variant) -> Annotations:
        """The transcript and speaker of a variant. A chunk has no transcript."""
        notes = line.notes or Annotations()
        if notes.by_channel and not self._is_mixed:
            channel = self.channel_of(line, variant)
            notes = notes.by_channel[next(iter(notes.by_channel)) if channel is None else channel]
        if variant.chunk is None and variant.speed == 1:
            return notes
        text = notes.text if variant.chunk is None else None
        return notes._replace(text=text, speaker=notes.speaker and variant.renamed(notes.speaker))


def _split_number(key: str) -> tuple[str, int | None]:
    start, _, number = key.rpartition("-")
    return (start, int(number)) if number.isascii() and number.isdigit() else (key, None)
