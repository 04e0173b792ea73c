"""Whatever libsndfile lacks or is slow at, decoded by FFmpeg into blocks of samples.

The frames come from `ffmpeg_frames.py`, or for plain Ogg Opus from a quicker source at the end of
this file. They are joined into large frames, converted to one format, and handed on as
`DecodedBlock`s, with silence in any gaps.

Among the frames travel notes. A note is a `StreamNote`: a warning about the audio from that point
on, or the length of a gap to fill with silence, or both.

A link is one of several files that were concatenated into this one, as by `cat a.ogg b.ogg`. Most
files are a single link.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import av
import numpy as np

from featkit._audio import ogg
from featkit._audio.base import BadAudio, Samples, too_few_samples_error
from featkit._audio.decoding import DecodedBlock
from featkit._audio.ffmpeg_frames import ContainerFrames, FrameOrNote, StreamNote, create_decoder
from featkit._io.spool import SPOOL_BLOCK_BYTES
from featkit._io.stores import ByteStore

# The sample formats that need no conversion. FFmpeg adds a `p` if each channel has its own plane.
_DTYPES = {"flt": np.float32, "fltp": np.float32, "s16": np.int16, "s16p": np.int16}
_FLOATS_PER_BLOCK = SPOOL_BLOCK_BYTES // 4
_ROOM_FOR_ONE_FRAME = 4096  # samples, so that the frame which completes a block still fits in it


def decode_blocks(
    links: Sequence[ByteStore], container: str | None, decoder: str, opus_length: int
) -> Iterator[DecodedBlock]:
    """Decode the first audio stream of each link, or concatenated file, in turn.

    `container` and `decoder` are FFmpeg's names, and where they are not given, FFmpeg chooses.
    `opus_length` is `OggLink.exact_opus_length` for a single link of Opus, and otherwise 0. If it
    is given, the link takes a faster path through libopus, where FFmpeg has that.
    """
    frames: ContainerFrames
    if opus_length and decoder in av.codecs_available:
        frames = _OggOpusFrames(links[0], opus_length)
    else:
        frames = ContainerFrames(links, container, decoder)

    block = None
    # Silence needs the first block's rate, channels and type, so any earlier notes wait for it.
    early_notes: list[StreamNote] = []
    for item in _convert_to_first_format(_join_frames(frames)):
        if not isinstance(item, StreamNote):
            block = DecodedBlock(_samples_of(item), item.rate, frames.encoding)
            for note in early_notes:
                yield from _blocks_of_silence(note, like=block)
            early_notes.clear()
            yield block
        elif block:
            yield from _blocks_of_silence(item, like=block)
        else:
            early_notes.append(item)
    if not block:
        raise BadAudio("it holds no samples")


def _join_frames(frames: ContainerFrames) -> Iterator[FrameOrNote]:
    """Join the frames into few large ones, since each costs several calls from here on."""
    queue = av.AudioFifo()
    block_samples = 0  # known from the first frame on

    def drain() -> list[av.AudioFrame]:
        frames.check_unchanged()
        joined = queue.read()
        return [joined] if joined else []

    try:
        for item in frames:
            if isinstance(item, StreamNote):
                if block_samples:
                    yield from drain()
                yield item
                continue
            item.pts = None  # The queue would insist on exact times.
            try:
                queue.write(item)
            except ValueError:  # The frame's format is unlike that of the frames before it.
                yield from drain()
                queue = av.AudioFifo()
                queue.write(item)
            if not block_samples:
                channels = item.layout.nb_channels
                block_samples = max(1, _FLOATS_PER_BLOCK // channels - _ROOM_FOR_ONE_FRAME)
            if queue.samples >= block_samples:
                yield from drain()
    except BadAudio:
        yield from drain()  # Segments that end before the damage can still be read.
        raise
    yield from drain()


def _convert_to_first_format(items: Iterable[FrameOrNote]) -> Iterator[FrameOrNote]:
    """Give all frames the rate and the channels of the first, and a type that is in `_DTYPES`."""
    target: tuple[str, av.AudioLayout, int] | None = None
    converter: av.AudioResampler | None = None
    converter_input = None  # A converter takes only frames that are like the first that it got.
    for item in items:
        if isinstance(item, StreamNote):
            yield item
            continue
        item_format = (item.format.name, item.layout.name, item.rate)
        if converter is None or item_format != converter_input:
            if converter is not None:
                yield from converter.resample(None)  # what it has held back
            if target is None:
                needs_no_conversion = item.format.name in _DTYPES
                target = (
                    item.format.name if needs_no_conversion else "flt",
                    item.layout,
                    item.rate,
                )
            sample_format, layout, rate = target
            converter = av.AudioResampler(sample_format, layout, rate)
            converter_input = item_format
            if item.rate != rate or item.layout.nb_channels != layout.nb_channels:
                remark = "its rate or channels change, and are converted to those at its start"
                yield StreamNote(remark)
        try:
            yield from converter.resample(item)
        except av.FFmpegError as error:
            raise BadAudio(f"its samples cannot be converted: {error.strerror}") from None
    if converter is not None:
        yield from converter.resample(None)


def _samples_of(frame: av.AudioFrame) -> Samples:
    """Return the frame's samples, with a column for each channel."""
    dtype = _DTYPES[frame.format.name]
    planes = frame.planes
    plane_length = frame.samples * frame.layout.nb_channels // len(planes)
    columns = [np.frombuffer(memoryview(plane), dtype, plane_length) for plane in planes]
    samples: Samples = np.stack(columns, axis=1) if len(columns) > 1 else columns[0]
    return samples.reshape(frame.samples, -1)


def _blocks_of_silence(note: StreamNote, like: DecodedBlock) -> Iterator[DecodedBlock]:
    """Yield the note's silence. Where it has none, one empty block carries its remark."""
    count = round(note.silence * like.rate)
    channels = like.samples.shape[1]
    step = max(1, _FLOATS_PER_BLOCK // channels)
    for start in range(0, max(1, count), step):
        zeros = np.zeros((min(step, count - start), channels), like.samples.dtype)
        yield like._replace(samples=zeros, remark=note.remark)


# Ogg Opus. A call through PyAV costs a third as much as decoding a frame. Opus lets one packet hold
# 120 ms of like frames, and they then give the same samples. So packets are joined before libopus
# gets them, as RFC 6716 describes in its section 3.2.

_OPUS_RATE = 48000
_MAX_OPUS_PACKET_SAMPLES = 5760
_MAX_OPUS_FRAME_BYTES = 1275
_FRAME_COUNT_FOLLOWS = 3  # in the low bits of a packet's first byte
_FRAME_SIZES_FOLLOW = 0x80  # beside that count
_NOT_JOINABLE = -1


def _code_frame_size(size: int) -> bytes:
    """Code a size in one byte if it is below 252, and otherwise as `first + 4 * second`."""
    if size < 252:
        return bytes([size])
    second, remainder = divmod(size - 252, 4)
    return bytes([252 + remainder, second])


_CODED_FRAME_SIZES = [_code_frame_size(size) for size in range(_MAX_OPUS_FRAME_BYTES + 1)]


class _OggOpusFrames(ContainerFrames):
    """The frames of one mono or stereo stream of Opus, whose packets `ogg.py` reads.

    `length` is in samples, and includes the padding that the decoder drops at the start.
    """

    def __init__(self, data: ByteStore, length: int) -> None:
        super().__init__([data], None, "")
        self.encoding = "OGG OPUS"
        self._length = length
        self._rate = _OPUS_RATE

    def __iter__(self) -> Iterator[av.AudioFrame]:
        packets = ogg.read_packets(self._links[0])
        header = next(packets)
        next(packets)  # the tags
        layout = "mono" if header[9] == 1 else "stereo"
        pre_skip = int.from_bytes(header[10:12], "little")
        length = self._length - pre_skip
        try:
            decoder = create_decoder("libopus", header, layout)
            for packet in _join_opus_packets(packets):
                for frame in decoder.decode(av.Packet(packet)):
                    count = min(frame.samples, length - self._decoded_samples)
                    if count > 0:
                        self._decoded_samples += count
                        yield frame if count == frame.samples else _first_samples(frame, count)
        except av.FFmpegError as error:
            raise self._translate(error) from None
        if self._decoded_samples < length:
            raise too_few_samples_error(self._decoded_samples, length, _OPUS_RATE)


def _join_opus_packets(packets: Iterable[bytes]) -> Iterator[bytes]:
    """Join each run of one-frame packets that have the same first byte. Empty ones are dropped."""
    for first_byte, run in itertools.groupby(filter(None, packets), _first_byte_if_joinable):
        if first_byte == _NOT_JOINABLE:
            yield from run
            continue
        max_frames = _MAX_OPUS_PACKET_SAMPLES // ogg.OPUS_FRAME_SAMPLES[first_byte >> 3]
        while frames := [packet[1:] for packet in itertools.islice(run, max_frames)]:
            header = bytes([first_byte | _FRAME_COUNT_FOLLOWS, _FRAME_SIZES_FOLLOW | len(frames)])
            sizes = [_CODED_FRAME_SIZES[len(frame)] for frame in frames[:-1]]
            yield b"".join([header, *sizes, *frames])


def _first_byte_if_joinable(packet: bytes) -> int:
    has_one_frame = packet[0] & 3 == 0
    if has_one_frame and 1 < len(packet) <= 1 + _MAX_OPUS_FRAME_BYTES:
        return packet[0]
    return _NOT_JOINABLE


def _first_samples(frame: av.AudioFrame, count: int) -> av.AudioFrame:
    frame.pts = None
    queue = av.AudioFifo()
    queue.write(frame)
    return queue.read(count) or frame
