"""What `--speed`, `--channel each` and `--chunk` make of one line, and the names that it gets."""

from typing import Any, NamedTuple

from featkit._audio.segments import TO_THE_END, Segment
from featkit._corpus.utterances import Annotations, Utterance
from featkit._frontend.settings import InputOptions
from featkit._options.declare import format_option_value


class Variant(NamedTuple):
    speed: float = 1
    channel: int | None = None
    piece: int | None = None

    def renamed(self, name: str) -> str:
        """A speaker or a recording. As in Kaldi, the usual speed changes no name."""
        return name if self.speed == 1 else f"sp{format_option_value(self.speed)}-{name}"

    def key(self, line: str) -> str:
        channel = "" if self.channel is None else f"-{self.channel}"
        return self.renamed(line) + channel + ("" if self.piece is None else f"-{self.piece:04d}")

    def moved(self, segment: Segment) -> Segment:
        """In the recording at this speed. Kaldi's script rounds a segments file to hundredths."""
        if self.speed == 1:
            return segment
        start, end = (
            x / self.speed if x != TO_THE_END else x for x in (segment.start, segment.end)
        )
        if not segment.constraints:
            start, end = round(start, 2), round(end, 2)
        return segment._replace(recording=self.renamed(segment.recording), start=start, end=end)


class Variants:
    """It is false if each line gives just one utterance, under its own key."""

    def __init__(self, options: InputOptions) -> None:
        self.speeds, self.chunk = options.speed, options.chunk
        self.each_channel, self._is_mixed = options.channel == "each", options.channel == "mix"
        self._channel = x if isinstance(x := options.channel, int) and x >= 0 else None
        self.prefixes = {Variant(x).renamed(""): x for x in self.speeds if x != 1}

    def __bool__(self) -> bool:
        return bool(self.prefixes or self.each_channel or self.chunk)

    def is_ambiguous(self, line: str) -> bool:
        """Whether another line's copy could have this key."""
        return 1 in self.speeds and line.startswith(tuple(self.prefixes))

    def parse(self, key: str) -> tuple[str, Variant]:
        """The key of its line, and what was made of that."""
        numbers: list[int | None] = []
        for is_there in (self.chunk, self.each_channel):
            start, _, number = key.rpartition("-")
            is_there = is_there and number.isascii() and number.isdigit()
            key = start if is_there else key
            numbers.insert(0, int(number) if is_there else None)
        prefix, dash, rest = key.partition("-")
        speed = self.prefixes.get(prefix + dash, 1)
        return key if speed == 1 else rest, Variant(speed, *numbers)

    def line_of(self, key: str) -> str:
        return self.parse(key)[0]

    def channel_of(self, line: Utterance[Any], variant: Variant) -> int | None:
        """Its number, if that has been chosen."""
        of_line = line.segment.channel if line.segment else None
        return next((x for x in (variant.channel, of_line, self._channel) if x is not None), None)

    def notes_of(self, line: Utterance[Any], variant: Variant) -> Annotations:
        notes = line.notes or Annotations()
        if notes.by_channel and not self._is_mixed:
            channel = self.channel_of(line, variant)
            notes = notes.by_channel[next(iter(notes.by_channel)) if channel is None else channel]
        if variant.piece is None and variant.speed == 1:
            return notes
        text = notes.text if variant.piece is None else None
        return notes._replace(text=text, speaker=notes.speaker and variant.renamed(notes.speaker))

    def piece_samples(self, rate: int) -> int:
        return int(self.chunk * rate + 1e-6)
