"""From a source to an open recording, by what the bytes are and never by their name."""

import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO

from featkit import _limits as limits
from featkit._audio import archive, sphere, wav
from featkit._audio.base import Audio, BadAudio, FileData, NeedsFfmpeg
from featkit._audio.pcm import Pcm
from featkit._audio.sources import Source
from featkit._errors import DataError, JobError
from featkit._streams.commands import CommandFailed, Commands, shell
from featkit._streams.names import split_offset, to_bytes
from featkit._streams.spool import BLOCK, Spool
from featkit._streams.stores import Files, Store, read_bytes, unreadable

# How the formats start that a command may send. 0xFF opens an MP3 frame.
STREAM_MAGIC = (
    *wav.MAGIC,
    *(sphere.MAGIC, b"fLaC", b"OggS", b"ID3", b"\xff\xe2", b"\xff\xe3", b"\xff\xf2", b"\xff\xf3"),
    *(b"\xff\xfa", b"\xff\xfb", b"RIFX", b"riff\x2e", b"FORM", b".snd", b"caff\0"),
)
_STREAMED = ("command", "device")


@dataclass
class _Shared:
    uses: int
    turn: int | None = None  # its place among the recordings that are slow to open
    outcome: Audio | DataError | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Recordings:
    """Opens sources for many threads. One that has several utterances is opened, or decoded, once.

    `uses` counts the segments of each, in the order of their first use.
    """

    def __init__(
        self, commands: Commands, spool: Spool, uses: Mapping[Source, int], threads: int
    ) -> None:
        self._commands, self._spool, self._files = commands, spool, Files()
        self._decoders = threading.local()
        self._shared = {source: _Shared(count) for source, count in uses.items() if count > 1}
        # All workers may be waiting for one recording, so the next few are decoded meanwhile.
        self._slow = [source for source in self._shared if source.is_slow_to_open()]
        for turn, source in enumerate(self._slow):
            self._shared[source].turn = turn
        self._threads, self._started, self._lock = threads, 0, threading.Lock()
        self._ahead = ThreadPoolExecutor(threads)

    def close(self) -> None:
        self._ahead.shutdown(cancel_futures=True)

    def open(self, source: Source, *, ahead: bool = False) -> Audio:
        if not (shared := self._shared.get(source)):
            return self._open(source)
        if shared.turn is not None and not ahead:
            self._look_ahead(shared.turn)
        with shared.lock:
            if shared.outcome is None:
                try:
                    if shared.uses <= 0:
                        raise DataError("no utterance needs it any more")
                    shared.outcome = self._open(source)
                except DataError as error:
                    shared.outcome = type(error)(*error.args)
            if isinstance(shared.outcome, DataError):
                raise type(shared.outcome)(*shared.outcome.args)
            return shared.outcome

    def used(self, uses: Mapping[Source, int]) -> None:
        """After its last segment, a recording lives only as long as those on their way need it."""
        for source, count in uses.items():
            if shared := self._shared.get(source):
                with shared.lock:
                    shared.uses -= count
                    shared.outcome = shared.outcome if shared.uses > 0 else None

    def _look_ahead(self, turn: int) -> None:
        with self._lock:
            stop = turn + self._threads
            for source in self._slow[max(self._started, turn + 1) : stop]:
                self._ahead.submit(self.open, source, ahead=True)  # It keeps any failure.
            self._started = max(self._started, stop)

    def _open(self, source: Source) -> Audio:
        try:
            try:
                audio = self._reader(self._data(source), source, source.kind in _STREAMED)
            except NeedsFfmpeg as error:
                if source.kind != "file":
                    raise BadAudio(error.message, "Have it sent as WAV.") from None
                audio = self._reader(self._through_ffmpeg(source, error), source, True)
        except OSError as error:
            raise unreadable("audio", error) from None
        if audio.channels > limits.CHANNELS:
            raise BadAudio(f"it has {audio.channels} channels; the most is {limits.CHANNELS}")
        return audio

    def _data(self, source: Source) -> Store:
        if source.spooled:
            return source.spooled
        if source.kind == "command":
            return self._record(shell(source.name[:-1]), "the command")
        if source.kind == "device":
            # A thread that waits on a FIFO cannot be stopped, but a child can.
            return self._record([b"cat", b"--", to_bytes(source.name)], "cat", keep_stdin=True)
        if source.kind == "file":
            return FileData(self._files, source.name)
        path, offset = split_offset(source.name)
        data = FileData(self._files, path, offset or 0)
        skipped, size = archive.entry_extent(read_bytes(data, 0, archive.HEAD_BYTES))
        data.start, data.size = data.start + skipped, min(data.size - skipped, size)
        return data

    def _reader(self, data: Store, source: Source, streamed: bool) -> Audio:
        head = read_bytes(data, 0, 12)
        if head.startswith(sphere.MAGIC):
            return Pcm(data, sphere.layout(data, source.name, streamed=streamed))
        is_wav = head.startswith(wav.MAGIC) and b"WAVE".startswith(head[8:])
        if is_wav and (layout := wav.layout(data, streamed=streamed)):
            return Pcm(data, layout)

        try:  # A corpus of WAV files never waits for this import.
            from featkit._audio.sndfile import open_audio
        except (ImportError, OSError) as error:  # No fault of the recording's, so never skipped.
            hint = "If it is installed, there may be too few open files or too little memory."
            raise JobError(f"cannot load libsndfile: {error}", hint) from None
        return open_audio(data, self._spool, self._decoders, streamed=streamed)

    def _through_ffmpeg(self, source: Source, why: NeedsFfmpeg) -> Store:
        if not shutil.which("ffmpeg"):
            raise BadAudio(why.message, "If it is audio or video, install ffmpeg to read it.")
        # The format list keeps out playlists and the like, which would open other files or URLs.
        before = (
            b"ffmpeg -nostdin -v error -xerror -protocol_whitelist file -format_whitelist "
            b"mov,matroska,avi,asf,aac,amr,mp3,ogg,wav,flac,caf,mpeg,mpegts,flv,wv,ape,ac3 -i"
        )
        after = b"-map 0:a:0 -c:a pcm_f32le -f wav -"
        arguments = [*before.split(), b"file:" + to_bytes(source.name), *after.split()]
        try:
            return self._record(arguments, "ffmpeg", strict=True)
        except CommandFailed as error:
            hint = "Check that it is audio, and whole."
            raise BadAudio(f"{why.message}, and {error.message}", hint) from None

    def _record(self, arguments: Sequence[bytes], label: str, **settings: bool) -> Store:
        with self._commands.output_of(arguments, label, **settings) as pipe:
            return self._spool.record(_audio_blocks(pipe))


def _audio_blocks(pipe: IO[bytes]) -> Iterator[bytes]:
    block, total = pipe.read(BLOCK), 0
    if not block.startswith(STREAM_MAGIC):
        sent = f"starts with {block[:12]!r}, which is not audio" if block else "is empty"
        raise BadAudio(f"its output {sent}", "It should write WAV to standard output.")
    while block:
        if (total := total + len(block)) > limits.COMMAND_BYTES:
            raise BadAudio(f"its output is longer than {limits.COMMAND_BYTES >> 30} GiB")
        yield block
        block = pipe.read(BLOCK)
