"""Whatever libsndfile lacks or is slow at, through FFmpeg's libraries as PyAV brings them.

`frames.py` opens a container and decodes its `packets.py`, `clock.py` keeps their time, and here
the frames are joined into blocks.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import av
import numpy as np

from featkit._audio.base import BadAudio, Samples
from featkit._audio.decoding import DecodedBlock
from featkit._audio.ffmpeg.clock import Note
from featkit._audio.ffmpeg.frames import ContainerFrames, format_of, stated_seconds
from featkit._audio.ffmpeg.opus import OggOpus
from featkit._io.spool import SPOOL_BLOCK_BYTES
from featkit._io.stores import ByteStore

__all__ = ["blocks", "format_of", "stated_seconds"]

_TYPES = {"flt": np.float32, "fltp": np.float32, "s16": np.int16, "s16p": np.int16}


def blocks(
    links: Sequence[ByteStore], form: str | None = None, codec: str = "", length: int = 0
) -> Iterator[DecodedBlock]:
    """The first audio stream of each, in turn. `form` and `codec` are FFmpeg's names, and `length`
    is that of even Ogg Opus."""
    is_quick = length and codec in av.codecs_available
    frames, last = (
        OggOpus(links[0], length) if is_quick else ContainerFrames(links, form, codec),
        None,
    )
    notes: list[Note] = []  # They wait for a block, which tells what their silence is like.
    for item in _uniform(_joined(frames)):
        if isinstance(item, Note):
            notes.append(item)
        else:
            last = DecodedBlock(_samples(item), item.rate, frames.encoding)
        if last:
            for note in notes:
                yield from _silence(note, last)
            notes.clear()
            if not isinstance(item, Note):
                yield last
    if not last:
        raise BadAudio("it holds no samples")


def _silence(note: Note, like: DecodedBlock) -> Iterator[DecodedBlock]:
    """At least one block, to carry the remark."""
    count, channels = round(note.silence * like.rate), like.samples.shape[1]
    step = max(1, SPOOL_BLOCK_BYTES // 4 // channels)
    for start in range(0, max(1, count), step):
        zeros = np.zeros((min(step, count - start), channels), like.samples.dtype)
        yield like._replace(samples=zeros, remark=note.remark)


def _joined(frames: ContainerFrames) -> Iterator[av.AudioFrame | Note]:
    """Into few large ones, since each costs several calls."""
    queue, step = av.AudioFifo(), 0

    def drained() -> list[av.AudioFrame | Note]:
        frames.check_same()
        return [frame] if (frame := queue.read()) else []

    try:
        for item in frames:
            if isinstance(item, Note):
                yield from [*drained(), item] if step else [item]
                continue
            item.pts = None  # The queue would insist on exact times.
            try:
                queue.write(item)
            except ValueError:  # It is unlike those before.
                yield from drained()
                (queue := av.AudioFifo()).write(item)
            step = step or max(1, SPOOL_BLOCK_BYTES // 4 // item.layout.nb_channels - 4096)
            if queue.samples >= step:
                yield from drained()
    except BadAudio:
        yield from drained()  # Segments before the fault are sound.
        raise
    yield from drained()


def _uniform(items: Iterable[av.AudioFrame | Note]) -> Iterator[av.AudioFrame | Note]:
    """With the rate and channels of the first, and a type that `Pcm` reads."""
    wanted = None
    shape: tuple[str, str, int] | None = None
    converter: av.AudioResampler | None = None
    for item in itertools.chain(items, [None]):
        if isinstance(item, Note):
            yield item
            continue
        before = shape
        shape = (item.format.name, item.layout.name, item.rate) if item else None
        if shape != before:
            yield from converter.resample(None) if converter else []
            if not (item and shape):
                break
            wanted = wanted or (shape[0] if shape[0] in _TYPES else "flt", item.layout, item.rate)
            converter = av.AudioResampler(*wanted)
            if (item.layout.nb_channels, item.rate) != (wanted[1].nb_channels, wanted[2]):
                yield Note("its rate or channels change, and are converted to those at its start")
        try:
            yield from converter.resample(item) if converter else []
        except av.FFmpegError as error:
            raise BadAudio(f"its samples cannot be converted: {error.strerror}") from None


def _samples(frame: av.AudioFrame) -> Samples:
    kind, planes = _TYPES[frame.format.name], frame.planes
    count = frame.samples * frame.layout.nb_channels // len(planes)
    columns = [np.frombuffer(memoryview(plane), kind, count) for plane in planes]
    samples: Samples = np.stack(columns, axis=1) if len(columns) > 1 else columns[0]
    return samples.reshape(frame.samples, -1)
