"""From the bytes of a file to an open recording, by what the bytes are and never by their name.

| format                         | checked by      | read by                             |
|--------------------------------|-----------------|-------------------------------------|
| WAV, SPHERE                    | their modules   | `pcm.py`                            |
| FLAC                           | `flac/`         | `flac/`                             |
| MP3                            | `mp3.py`        | libsndfile if it is tidy, or FFmpeg |
| Ogg                            | `ogg.py`        | libsndfile, or FFmpeg               |
| MP4, M4A                       | `mp4.py`        | FFmpeg                              |
| AIFF, Matroska and all others  | `containers.py` | libsndfile if it can, or FFmpeg     |

The two libraries are slow to import, so each is imported only when a file needs it.
"""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from featkit import _limits as limits
from featkit._audio import containers, mp3, mp4, ogg, sphere, wav
from featkit._audio.base import Audio, BadAudio
from featkit._audio.decoding import DecoderDeclined, OpenDecoders, splice
from featkit._audio.flac import header as flac_header
from featkit._audio.flac.reader import FlacAudio, header_from_first_frame
from featkit._audio.pcm import PcmAudio, PcmLayout
from featkit._audio.piped_lengths import PipedLength, check_piped_length
from featkit._audio.sources import AudioSource
from featkit._errors import JobError
from featkit._io.file_types import foreign_file_error
from featkit._io.processes import ChildProcesses, shell_arguments
from featkit._io.specifiers import to_bytes
from featkit._io.spool import SPOOL_BLOCK_BYTES, Spool
from featkit._io.stores import ByteStore, MemoryStore, read_bytes

# Files that start so go straight to FFmpeg, since libsndfile reads none of them.
_FFMPEG_ONLY_MAGIC = (
    containers.MATROSKA_MAGIC,
    containers.ASF_MAGIC,
    containers.FLV_MAGIC,
    b"#!AMR",
    b"wvpk",  # WavPack
    b"TTA1",
    b"MAC ",  # Monkey's Audio
)
# How the usual formats start.
AUDIO_MAGIC = (
    *wav.MAGIC,
    sphere.MAGIC,
    flac_header.MAGIC,
    ogg.MAGIC,
    *_FFMPEG_ONLY_MAGIC,
    b"ID3",
    b"RIFX",  # big-endian WAV
    b"riff\x2e",  # W64
    b"FORM",  # AIFF
    b".snd",  # AU
    b"caff\0",
    # A bare frame of MP3, AAC or FLAC.
    *(bytes([0xFF, second]) for second in b"\xe2\xe3\xf1\xf2\xf3\xf8\xf9\xfa\xfb"),
    # The first box of an MP4 file, in its usual sizes.
    *(bytes([0, 0, 0, size]) + b"ftyp" for size in range(16, 68, 4)),
)

_HEAD_BYTES = 12  # enough to tell the formats apart
_HEADERLESS_EXTENSIONS = frozenset(
    {".pcm", ".raw", ".sw", ".s16", ".sln", ".ul", ".al", ".ulaw", ".alaw", ".mulaw"}
)
_SEND_WAV_HINT = "It should write WAV to standard output."


class FormatOpener:
    """Opens audio in any format, for all the threads of one job."""

    def __init__(self, commands: ChildProcesses, spool: Spool) -> None:
        self._commands = commands
        self._spool = spool
        self._decoders = OpenDecoders(spool)

    def spool_output(self, source: AudioSource) -> ByteStore:
        """Run a command, or read a device, and keep all that it sends in the spool."""
        if source.kind == "command":
            command = shell_arguments(source.name.removesuffix("|"))
            output = self._commands.output_of(command, "the command")
        else:  # A thread that waits on a FIFO cannot be stopped, but a child can.
            command = [b"cat", b"--", to_bytes(source.name)]
            output = self._commands.output_of(command, "cat", keep_stdin=True)
        with output as pipe:
            return self._spool.record(_read_audio_pipe(pipe))

    def open(self, data: ByteStore, source: AudioSource) -> Audio:
        """Open `data`, which are the bytes of `source`."""
        audio = self._open_by_content(data, source)
        if audio.channels > limits.CHANNELS:
            raise BadAudio(f"it has {audio.channels} channels; the most is {limits.CHANNELS}")
        return audio

    def _open_by_content(self, data: ByteStore, source: AudioSource) -> Audio:
        # What came through a pipe may be longer than its header says. What a command sent may also
        # be shorter, as far as `piped_lengths.py` allows.
        may_be_longer = source.kind in ("command", "device")
        may_be_shorter = source.kind == "command"
        data, head = _without_leading_tags(data)

        if head.startswith(sphere.MAGIC):
            found = sphere.find_samples(
                data, may_be_longer=may_be_longer, may_be_shorter=may_be_shorter
            )
            return _open_pcm(*found, source) if found else self._open_shorten(data, source)
        # `head` ends in WAVE, or in a part of that word if the file is cut very short.
        if head.startswith(wav.MAGIC) and b"WAVE".startswith(head[8:]):
            layout = wav.read_layout(
                data, may_be_longer=may_be_longer, may_be_shorter=may_be_shorter
            )
            if layout and layout.coding == wav.MPEG_CODING:
                frames = splice(data, [range(layout.offset, layout.offset + layout.size)])
                return self._open_mp3(frames, source)
            if layout:
                return _open_pcm(data, layout, source)
        if head.startswith(flac_header.MAGIC) or header_from_first_frame(data):
            return _open_flac(data, source)
        if head.startswith(ogg.MAGIC):
            return self._open_ogg(data)
        if mp3.frames_start_at(data, 0):
            return self._open_mp3(data, source)
        return self._open_other(data, head, source)

    def _open_other(self, data: ByteStore, head: bytes, source: AudioSource) -> Audio:
        """Open a format that featkit has no reader of its own for, or say that none is known."""
        starts_like_frame = head.startswith(b"\xff")
        if starts_like_frame and _looks_like_headerless_pcm(data):
            raise _unknown_format_error(data, source)
        if mp4.MAGIC.match(head):
            return self._decode_with_ffmpeg(mp4.find_links(data), container="mov")
        containers.check_complete_and_single(data)
        if head.startswith(_FFMPEG_ONLY_MAGIC):
            return self._decode_with_ffmpeg([data])

        # libsndfile takes much that starts with 0xFF for MP3, and says so on standard error.
        if not starts_like_frame or mp3.has_free_bit_rate(head):
            command = source.name if source.kind == "command" else ""
            if audio := self._decode_with_libsndfile([data], command=command):
                return audio
        container = _container_by_ffmpeg(data)
        if not container or (container == "mp3" and _looks_like_headerless_pcm(data)):
            raise _unknown_format_error(data, source)
        if container == "mp3":  # Other bytes stand before its frames.
            return self._open_mp3(data, source)
        return self._decode_with_ffmpeg([data])

    def _open_mp3(self, data: ByteStore, source: AudioSource) -> Audio:
        links, remark = mp3.find_links(data)
        if not links:
            raise _unknown_format_error(data, source)
        stores = [link.store(data) for link in links]
        if len(links) == 1 and links[0].suits_libsndfile:
            audio = self._decode_with_libsndfile(
                stores, remark, counted_samples=links[0].unstated_samples, is_mp3=True
            )
            if audio:
                return audio
        return self._decode_with_ffmpeg(stores, remark, container="mp3")

    def _open_ogg(self, data: ByteStore) -> Audio:
        links, remark = ogg.find_links(data)
        stores = [link.store(data) for link in links]
        codecs = {link.codec for link in links}
        codec = codecs.pop() if len(codecs) == 1 else None
        if codec and (codec.name == "vorbis" or len(links) == 1):
            # libsndfile decodes Opus at the rate that it was made from, and FFmpeg at 48 kHz. Where
            # both give 48 kHz, FFmpeg's libopus takes half the time, and unlike FFmpeg's own
            # decoder it gives the same samples as libsndfile.
            if codec.name == "opus" and codec.rate > 24000 and codec.is_one_opus_stream:
                length = links[0].exact_opus_length
                return self._decode_with_ffmpeg(
                    stores, remark, container="ogg", decoder="libopus", opus_length=length
                )
            audio = self._decode_with_libsndfile(
                stores, remark, has_vorbis_order=codec.has_vorbis_order
            )
            if audio:
                return audio
        return self._decode_with_ffmpeg(stores, remark, container="ogg")

    def _open_shorten(self, data: ByteStore, source: AudioSource) -> Audio:
        try:
            return self._decode_with_ffmpeg([data], container="nistsphere")
        except BadAudio:
            raise BadAudio(
                "this SPHERE file is compressed with Shorten in a way that FFmpeg cannot read, "
                "such as from µ-law",
                f"Give it in wav.scp as: KEY sph2pipe -f wav -p {source.name or 'FILE'} |",
            ) from None

    def _decode_with_libsndfile(
        self,
        links: Sequence[ByteStore],
        remark: str = "",
        *,
        command: str = "",
        counted_samples: int = 0,
        has_vorbis_order: bool = False,
        is_mp3: bool = False,
    ) -> Audio | None:
        """Returns None if libsndfile cannot read all of the audio. See `libsndfile.LinkFacts`."""
        with _importing("libsndfile"):
            from featkit._audio import libsndfile
        facts = libsndfile.LinkFacts(command, counted_samples, has_vorbis_order, is_mp3)
        try:
            return self._decoders.start(libsndfile.decode_blocks(links, facts), remark)
        except DecoderDeclined:
            return None

    def _decode_with_ffmpeg(
        self,
        links: Sequence[ByteStore],
        remark: str = "",
        *,
        container: str | None = None,
        decoder: str = "",
        opus_length: int = 0,
    ) -> Audio:
        """The keywords are those of `ffmpeg.decode_blocks`."""
        with _importing("PyAV"):
            from featkit._audio import ffmpeg
        blocks = ffmpeg.decode_blocks(links, container, decoder, opus_length)
        return self._decoders.start(blocks, remark)


def stated_length(data: ByteStore, any_rate: int) -> tuple[int, int] | None:
    """Return a compressed file's length in samples, and the rate of those, without decoding it.

    A container that states only a duration gives samples at `any_rate`. The result is None if no
    length is stated, and for WAV and SPHERE, which are as cheap to open as to ask.
    """
    head = read_bytes(data, 0, 8)
    if head.startswith((*wav.MAGIC, sphere.MAGIC)):
        return None
    if header := flac_header.read_header(data):
        return (header.length, header.rate) if header.length and header.rate else None
    with _importing("PyAV"):
        from featkit._audio import ffmpeg_frames
    links = mp4.find_links(data) if mp4.MAGIC.match(head) else [data]
    seconds = sum(map(ffmpeg_frames.stated_seconds, links))
    return (round(seconds * any_rate), any_rate) if seconds else None


def _without_leading_tags(data: ByteStore) -> tuple[ByteStore, bytes]:
    """Skip the ID3v2 tags that may stand before any format. Returns the rest, and its start."""
    start = 0
    head = read_bytes(data, start, _HEAD_BYTES)
    while tag_size := mp3.id3_size(head):
        start += tag_size
        head = read_bytes(data, start, _HEAD_BYTES)
    return splice(data, [range(start, data.size)]), head


def _open_pcm(data: ByteStore, layout: PcmLayout, source: AudioSource) -> PcmAudio:
    audio = PcmAudio(data, layout)
    if layout.stated_size > layout.size:
        stride = layout.width * layout.channels
        length = PipedLength(layout.stated_size // stride, audio.length, audio.rate, stride)
        audio.remark = check_piped_length(source.name, length)
    return audio


def _open_flac(data: ByteStore, source: AudioSource) -> FlacAudio:
    is_from_command = source.kind == "command"
    audio = FlacAudio(data, is_from_command=is_from_command)
    if is_from_command and not audio.is_excerpt:
        length = PipedLength(audio.stated_length, audio.reach(), audio.rate, audio.stride)
        audio.remark = check_piped_length(source.name, length) or audio.remark
    return audio


def _container_by_ffmpeg(data: ByteStore) -> str:
    with _importing("PyAV"):
        from featkit._audio import ffmpeg_frames
    return ffmpeg_frames.container_name(data)


@contextlib.contextmanager
def _importing(library: str) -> Iterator[None]:
    """Make a failure to load a library end the job, since it is no fault of the recording's."""
    try:
        yield
    except (ImportError, OSError) as error:
        hint = "If it is installed, there may be too few open files or too little memory."
        raise JobError(f"cannot load {library}: {error}", hint) from None


def _read_audio_pipe(pipe: IO[bytes]) -> Iterator[bytes]:
    """Yield all that comes through the pipe. What is not audio may never end, so it is refused."""
    block = pipe.read(SPOOL_BLOCK_BYTES)
    _check_starts_as_audio(block)
    total = 0
    while block:
        total += len(block)
        if total > limits.COMMAND_BYTES:
            raise BadAudio(f"its output is longer than {limits.COMMAND_BYTES >> 30} GiB")
        yield block
        block = pipe.read(SPOOL_BLOCK_BYTES)


def _check_starts_as_audio(block: bytes) -> None:
    if block.startswith(AUDIO_MAGIC) or mp4.MAGIC.match(block):
        return
    if not block:
        raise BadAudio("its output is empty", _SEND_WAV_HINT)
    if _container_by_ffmpeg(MemoryStore(block)):
        return
    if foreign := foreign_file_error(block, "its output", may_be_features=False):
        raise BadAudio(foreign.message, foreign.hint)
    if _looks_like_headerless_pcm(MemoryStore(block)):
        raise BadAudio("its output looks like headerless PCM", _SEND_WAV_HINT)
    raise BadAudio(f"its output starts with {block[:12]!r}, which is not audio", _SEND_WAV_HINT)


def _looks_like_headerless_pcm(data: ByteStore) -> bool:
    """Whether the middle of the data looks like 16-bit samples, in either byte order.

    Unlike text or compressed data, samples are mostly small, and about half of them are negative.
    """
    middle = data.size // 4 * 2  # an even offset
    contents = read_bytes(data, middle, 2**16)
    little_endian = np.frombuffer(contents, "<i2", len(contents) // 2)
    if len(little_endian) < 100:
        return False
    for samples in (little_endian, little_endian.byteswap()):
        share_small = np.mean(abs(samples >> 8) < 16)
        share_negative = np.mean(samples < 0)
        if share_small > 0.7 and 0.2 < share_negative < 0.8:
            return True
    return False


def _unknown_format_error(data: ByteStore, source: AudioSource) -> BadAudio:
    if foreign := foreign_file_error(read_bytes(data, 0, 4096), "it", may_be_features=False):
        return BadAudio(foreign.message, foreign.hint)
    extension = os.path.splitext(source.name)[1].lower()
    if extension in _HEADERLESS_EXTENSIONS or _looks_like_headerless_pcm(data):
        name = shlex.quote(source.name) if source.kind == "file" else "FILE"
        return BadAudio(
            "it looks like headerless PCM, which does not state its rate or coding",
            "State them in wav.scp, as in: "
            f"KEY sox -t raw -r 16000 -e signed -b 16 -c 1 {name} -t wav - |",
        )
    cause = "it is not in an audio format that libsndfile or FFmpeg knows"
    return BadAudio(cause, "Check that it is audio, and whole. A playlist is not followed.")
