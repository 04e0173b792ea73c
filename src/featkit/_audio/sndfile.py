"""FLAC, MP3, Ogg and the rarer formats, through libsndfile, with their lengths checked."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import soundfile

from featkit._audio import packets
from featkit._audio.base import FETCH_AGAIN, Audio, BadAudio, FileData, NeedsFfmpeg, Samples
from featkit._audio.pcm import Layout, Pcm
from featkit._native.arena import Arena
from featkit._streams.spool import BLOCK, Spool
from featkit._streams.stores import AsFile, Store

_UNKNOWN_LENGTH = 2**63 - 1
_UNRECOGNISED = 1  # libsndfile's error code
_SHORT_SUBTYPES = {"PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW"}
# How libsndfile's log notes that an AIFF, AU, W64 or RIFX file is shorter than its header says.
_SHORTFALL = re.compile(r"^ *(?:SSND|Data Size|riff|data) *: (\d+) \(should be (\d+)\)", re.M)
# A decoder drops this much at most of an MP3's frames: the tag frame, and the encoder's padding.
_MP3_SLACK = 4 * 1152


class _Decoder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, which slows FLAC and changes MP3's samples.
        return False


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise BadAudio(f"truncated or damaged: {cause}", FETCH_AGAIN) from None


def _open(data: Store) -> _Decoder:
    try:
        if not isinstance(data, FileData) or data.start:
            return _Decoder(AsFile(data))
        # libsndfile closes a descriptor that it fails to open, so it gets one of its own.
        os.lseek(data.descriptor, 0, os.SEEK_SET)
        return _Decoder(os.dup(data.descriptor))
    except soundfile.LibsndfileError as error:
        if error.code == _UNRECOGNISED:
            raise NeedsFfmpeg("it is not in an audio format that libsndfile knows") from None
        raise NeedsFfmpeg(f"libsndfile says: {error.error_string.rstrip('.')}") from None


def open_audio(data: Store, spool: Spool, stack: contextlib.ExitStack, *, streamed: bool) -> Audio:
    """FLAC is left to be read by range. Anything else is decoded now, in order, into the spool."""
    file = _open(data)
    if file.format == "FLAC" and file.frames != _UNKNOWN_LENGTH:
        packets.check_flac_end(data, stack.enter_context(file).frames)
        if isinstance(data, FileData):
            return _Flac(file, lambda: _open(data), stack)
    with file, _decoding():
        least = _least_length(file, data, streamed)
        kind = _sample_type(file)
        step = max(1, BLOCK // (kind.itemsize * file.channels))
        tape = spool.record(iter(lambda: file.read(step, kind.name).tobytes(), b""))
        stack.callback(tape.close)
        layout = Layout(file.samplerate, file.channels, kind.str, 0, tape.size)
        audio = Pcm(tape, layout, f"{file.format} {file.subtype}")
    if audio.length < least:
        raise _too_short(audio.length, least, audio.rate)
    return audio


def _least_length(file: _Decoder, data: Store, streamed: bool) -> int:
    """The number of samples below which some are missing."""
    if file.format == "OGG":
        packets.check_ogg(data)
    elif file.subtype.startswith("MPEG"):
        present, stated = packets.mp3_length(data)
        if file.frames < present - _MP3_SLACK or file.subtype != "MPEG_LAYER_III":
            raise NeedsFfmpeg("its length is not stated, or wrongly, so libsndfile may stop early")
        if streamed or not stated:
            return present - _MP3_SLACK
    elif streamed:
        return 0
    for claimed, present in _SHORTFALL.findall(file.extra_info):
        if int(present) + 1 < int(claimed) < 0x7F000000:
            cause = f"truncated: its header promises {claimed} bytes, but it holds {present}"
            raise BadAudio(cause, FETCH_AGAIN)
    return 0 if file.frames == _UNKNOWN_LENGTH else int(file.frames)


def _sample_type(file: _Decoder) -> np.dtype[Any]:
    return np.dtype(np.int16 if file.subtype in _SHORT_SUBTYPES else np.float32)


def _too_short(present: int, promised: int, rate: int) -> BadAudio:
    return BadAudio(
        f"truncated or damaged: {present / rate:.2f} s of {promised / rate:.2f} s can be read",
        FETCH_AGAIN,
    )


class _Flac:
    holds_file = True

    def __init__(
        self, file: _Decoder, reopen: Callable[[], _Decoder], stack: contextlib.ExitStack
    ) -> None:
        self._file, self._reopen, self._position, self._end_seen = file, reopen, 0, False
        self.rate, self.channels, self.length = file.samplerate, file.channels, file.frames
        self.encoding = f"FLAC {file.subtype}"
        stack.callback(lambda: self._file.close())

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        kind = _sample_type(self._file)
        samples = arena.take((stop - first) * kind.itemsize).view(kind)
        try:
            with _decoding():
                if stop - first < self.length and not self._end_seen:
                    self._fill(self.length - 1, np.empty(1, kind), 0)  # Finds a truncated file.
                    self._end_seen = True
                self._fill(first, samples, channel)
        except BadAudio:
            # The decoder does not recover from an error, but the other segments may be sound.
            self._file.close()
            self._file, self._position = self._reopen(), 0
            raise
        return samples

    def _fill(self, first: int, samples: np.ndarray[Any, Any], channel: int) -> None:
        if first != self._position:
            try:
                self._position = self._file.seek(first)
            except soundfile.LibsndfileError:
                at = f"{first / self.rate:.2f} s"
                raise BadAudio(f"truncated or damaged: cannot seek to {at}", FETCH_AGAIN) from None
        step = len(samples) if self.channels == 1 else BLOCK // self.channels
        for start in range(0, len(samples), step):
            block = samples[start : start + step]
            shape = len(block), self.channels
            frames = block[:, None] if self.channels == 1 else np.empty(shape, samples.dtype)
            count = self._file.buffer_read_into(frames, samples.dtype.name)
            self._position += count
            if count < len(block):
                raise _too_short(self._position, self.length, self.rate)
            if self.channels > 1:
                block[:] = frames[:, channel]
