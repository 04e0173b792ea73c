"""From bytes to an open recording, by what they are and never by their name."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from featkit import _limits as limits
from featkit._audio import containers, headerless, mp3, mp4, ogg, piped_lengths, sphere, wav
from featkit._audio.base import Audio, BadAudio, DecoderDeclined
from featkit._audio.decoding import OpenDecoders, spliced
from featkit._audio.flac.header import read_header
from featkit._audio.flac.reader import FlacAudio, header_from_frame
from featkit._audio.pcm import PcmAudio, PcmLayout
from featkit._audio.piped_lengths import PipedLength
from featkit._audio.sources import AudioSource
from featkit._errors import JobError
from featkit._io.processes import ChildProcesses, shell_arguments
from featkit._io.specifiers import to_bytes
from featkit._io.spool import SPOOL_BLOCK_BYTES, Spool
from featkit._io.stores import ByteStore, MemoryStore, read_bytes

_FFMPEG_MAGIC = (
    containers.MATROSKA,
    containers.ASF,
    containers.FLV,
    b"#!AMR",
    b"wvpk",
    b"TTA1",
    b"MAC ",
)
# How the usual formats start. 0xFF opens a frame of MP3, AAC or FLAC.
STREAM_MAGIC = (
    *(*wav.MAGIC, *_FFMPEG_MAGIC, sphere.MAGIC, ogg.MAGIC, b"fLaC", b"ID3"),
    *(bytes([0xFF, second]) for second in b"\xe2\xe3\xf1\xf2\xf3\xf8\xf9\xfa\xfb"),
    *(b"RIFX", b"riff\x2e", b"FORM", b".snd", b"caff\0"),
    *(bytes([0, 0, 0, size]) + b"ftyp" for size in range(16, 68, 4)),
)
_SEND_WAV = "It should write WAV to standard output."


class FormatOpener:
    """What all the recordings of a job share. For any thread."""

    def __init__(self, commands: ChildProcesses, spool: Spool) -> None:
        self._commands, self._spool, self._decoders = commands, spool, OpenDecoders(spool)

    def record(self, source: AudioSource) -> ByteStore:
        """All that a command or a device sends."""
        if source.kind == "command":
            output = self._commands.output_of(shell_arguments(source.name[:-1]), "the command")
        else:  # A thread that waits on a FIFO cannot be stopped, but a child can.
            cat = [b"cat", b"--", to_bytes(source.name)]
            output = self._commands.output_of(cat, "cat", keep_stdin=True)
        with output as pipe:
            return self._spool.record(_audio_blocks(pipe))

    def open(self, data: ByteStore, source: AudioSource) -> Audio:
        """`data` are the bytes of `source`."""
        audio = self._reader(data, source)
        if audio.channels > limits.CHANNELS:
            raise BadAudio(f"it has {audio.channels} channels; the most is {limits.CHANNELS}")
        return audio

    def _reader(self, data: ByteStore, source: AudioSource) -> Audio:
        # What came through a pipe may be longer than it says. What a command sent may also be
        # shorter, as far as `piped_lengths` allows.
        streamed, estimated = source.kind in ("command", "device"), source.kind == "command"
        start, head = 0, read_bytes(data, 0, 12)
        while size := mp3.id3_size(head):
            head = read_bytes(data, start := start + size, 12)
        data = spliced(data, [range(start, data.size)])
        if head.startswith(sphere.MAGIC):
            if found := sphere.samples(data, streamed=streamed, estimated=estimated):
                return _pcm(*found, source)
            return self._shorten(data, source)
        if head.startswith(wav.MAGIC) and b"WAVE".startswith(head[8:]):
            layout = wav.layout(data, streamed=streamed, estimated=estimated)
            if layout and layout.coding != wav.MPEG:
                return _pcm(data, layout, source)
            if layout:
                data = spliced(data, [range(layout.offset, layout.offset + layout.size)])
                return self._mp3(data, source)
        if head.startswith(b"fLaC") or header_from_frame(data):
            return _flac(data, source)
        if head.startswith(ogg.MAGIC):
            return self._ogg(data)
        if mp3.starts_here(data):
            return self._mp3(data, source)
        return self._other(data, head, source)

    def _other(self, data: ByteStore, head: bytes, source: AudioSource) -> Audio:
        if head.startswith(b"\xff") and headerless.is_pcm(data):  # It would pass for a frame.
            raise headerless.unknown(data, source)
        if mp4.MAGIC.match(head):
            return self._ffmpeg(mp4.links(data), "", "mov")
        containers.check_whole(data)
        if not head.startswith(_FFMPEG_MAGIC):
            # libsndfile takes much that starts with 0xFF for MP3, and says so on standard error.
            is_safe = mp3.has_free_bit_rate(head) or not head.startswith(b"\xff")
            command = source.name if source.kind == "command" else ""
            if is_safe and (audio := self._sndfile([data], command=command)):
                return audio
            form = _ffmpegs_name_for(data)
            if not form or (form == "mp3" and headerless.is_pcm(data)):
                raise headerless.unknown(data, source)
            if form == "mp3":
                return self._mp3(data, source)
        return self._ffmpeg([data])

    def _mp3(self, data: ByteStore, source: AudioSource) -> Audio:
        links, remark = mp3.links(data)
        if not links:
            raise headerless.unknown(data, source)
        stores, first = [link.store(data) for link in links], links[0]
        if len(links) == 1 and first.is_tidy:
            counted = 0 if first.stated else first.frames * first.kind.samples
            if audio := self._sndfile(stores, remark, counted=counted, is_mp3=True):
                return audio
        return self._ffmpeg(stores, remark, "mp3")

    def _ogg(self, data: ByteStore) -> Audio:
        links, remark = ogg.links(data)
        stores, codings = [link.store(data) for link in links], {link.coding for link in links}
        coding = codings.pop() if len(codings) == 1 else None
        if coding and (coding.name == "vorbis" or len(links) == 1):
            # libsndfile decodes Opus at the rate that it was made from, and FFmpeg at 48 kHz. There
            # its libopus takes half the time, and unlike its own decoder gives the same samples.
            if coding.name == "opus" and coding.rate > 24000 and coding.is_one_opus_stream:
                return self._ffmpeg(stores, remark, "ogg", "libopus", links[0].even_length)
            if audio := self._sndfile(stores, remark, vorbis_order=coding.has_vorbis_order):
                return audio
        return self._ffmpeg(stores, remark, "ogg")

    def _shorten(self, data: ByteStore, source: AudioSource) -> Audio:
        try:
            return self._ffmpeg([data], "", "nistsphere")
        except BadAudio:
            raise BadAudio(
                "this SPHERE file is compressed with Shorten in a way that FFmpeg cannot read, "
                "such as from µ-law",
                f"Give it in wav.scp as: KEY sph2pipe -f wav -p {source.name or 'FILE'} |",
            ) from None

    def _sndfile(
        self, links: Sequence[ByteStore], remark: str = "", **settings: Any
    ) -> Audio | None:
        with _loading("libsndfile"):
            from featkit._audio import libsndfile
        try:
            return self._decoders.start(libsndfile.blocks(links, **settings), remark)
        except DecoderDeclined:
            return None

    def _ffmpeg(self, links: Sequence[ByteStore], remark: str = "", *how: Any) -> Audio:
        with _loading("PyAV"):
            from featkit._audio import ffmpeg
        return self._decoders.start(ffmpeg.blocks(links, *how), remark)


def _pcm(data: ByteStore, layout: PcmLayout, source: AudioSource) -> PcmAudio:
    audio = PcmAudio(data, layout)
    if layout.stated_size > layout.size:
        stride = layout.width * layout.channels
        length = PipedLength(layout.stated_size // stride, audio.length, audio.rate, stride)
        audio.remark = piped_lengths.check(source.name, length)
    return audio


def _flac(data: ByteStore, source: AudioSource) -> FlacAudio:
    audio = FlacAudio(data, streamed=source.kind == "command")
    if source.kind == "command" and not audio.is_excerpt:
        length = PipedLength(audio.stated_length, audio.reach(), audio.rate, audio.stride)
        audio.remark = piped_lengths.check(source.name, length) or audio.remark
    return audio


def stated_length(data: ByteStore, any_rate: int) -> tuple[int, int] | None:
    """The samples and the rate that a header tells, where `open` would decode to learn them."""
    if read_bytes(data, 0, 8).startswith((*wav.MAGIC, sphere.MAGIC)):
        return None
    if header := read_header(data):
        return (header.length, header.rate) if header.length and header.rate else None
    with _loading("PyAV"):
        from featkit._audio import ffmpeg
    files = mp4.links(data) if mp4.MAGIC.match(read_bytes(data, 0, 8)) else [data]
    seconds = sum(map(ffmpeg.stated_seconds, files))
    return (round(seconds * any_rate), any_rate) if seconds else None


def _ffmpegs_name_for(data: ByteStore) -> str:
    with _loading("PyAV"):
        from featkit._audio import ffmpeg
    return ffmpeg.format_of(data)


@contextlib.contextmanager
def _loading(library: str) -> Iterator[None]:
    """A corpus waits only for the imports that it needs."""
    try:
        yield
    except (ImportError, OSError) as error:  # No fault of the recording's, so never skipped.
        hint = "If it is installed, there may be too few open files or too little memory."
        raise JobError(f"cannot load {library}: {error}", hint) from None


def _audio_blocks(pipe: IO[bytes]) -> Iterator[bytes]:
    """What is not audio is refused by its start, since it may never end."""
    block, total = pipe.read(SPOOL_BLOCK_BYTES), 0
    if not (block.startswith(STREAM_MAGIC) or mp4.MAGIC.match(block)):
        if not block:
            raise BadAudio("its output is empty", _SEND_WAV)
        if not _ffmpegs_name_for(MemoryStore(block)):
            if headerless.is_pcm(MemoryStore(block)):
                raise BadAudio("its output looks like headerless PCM", _SEND_WAV)
            raise BadAudio(f"its output starts with {block[:12]!r}, which is not audio", _SEND_WAV)
    while block:
        if (total := total + len(block)) > limits.COMMAND_BYTES:
            raise BadAudio(f"its output is longer than {limits.COMMAND_BYTES >> 30} GiB")
        yield block
        block = pipe.read(SPOOL_BLOCK_BYTES)
