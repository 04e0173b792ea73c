"""MP3, Vorbis, Opus below 48 kHz and the older formats, through libsndfile."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import soundfile

from featkit._audio import piped_lengths
from featkit._audio.base import FETCH_AGAIN, BadAudio, DecoderDeclined, Samples, too_short
from featkit._audio.decoding import DecodedBlock, DecoderFile, decoder_file
from featkit._io.spool import SPOOL_BLOCK_BYTES
from featkit._io.stores import ByteStore

_UNKNOWN_LENGTH = 2**63 - 1
_SHORT_SUBTYPES = {"PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW"}
# How libsndfile's log notes that an AIFF, AU, W64 or RIFX file is shorter than its header says.
_SHORTFALL = re.compile(r"^ *(?:SSND|Data Size|riff|data) *: (\d+) \(should be (\d+)\)", re.M)
# Where Vorbis keeps each channel of WAV's order: left, right, centre, low, and then the rear.
_FROM_VORBIS_ORDER = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}


class _Decoder(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, which changes MP3's samples.
        return False


def blocks(links: Sequence[ByteStore], **settings: Any) -> Iterator[DecodedBlock]:
    """Of each in turn. They have the same rate and channels."""
    for number, link in enumerate(links):
        try:
            yield from _blocks(link, **settings)
        except DecoderDeclined:
            if not number:
                raise
            raise BadAudio(f"damaged: its part {number + 1} cannot be read", FETCH_AGAIN) from None


def _blocks(
    data: ByteStore,
    *,
    command: str = "",
    counted: int = 0,
    vorbis_order: bool = False,
    is_mp3: bool = False,
) -> Iterator[DecodedBlock]:
    """`command` sent the data, if any did. Samples are `counted` where no header states them."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(decoder_file(data, any_position=is_mp3))
        try:  # with a descriptor for it to close, since it does so anyway if it fails
            decoder = stack.enter_context(_Decoder(os.dup(file.fileno())))
        except soundfile.LibsndfileError:
            raise DecoderDeclined from None
        # It would stop at the length that it has guessed, which may be half of an MP3.
        if decoder.frames < max(1, counted):
            raise DecoderDeclined
        least = counted or _promised(decoder, command)
        order = _FROM_VORBIS_ORDER.get(decoder.channels) if vorbis_order else None
        encoding, count = f"{decoder.format} {decoder.subtype}", 0
        for samples in _samples(decoder, file):
            count += len(samples)
            yield DecodedBlock(
                samples.take(order, 1) if order else samples, decoder.samplerate, encoding
            )
        if count < least:
            raise too_short(count, least, decoder.samplerate)


def _samples(decoder: _Decoder, file: DecoderFile) -> Iterator[Samples]:
    kind = np.dtype(np.int16 if decoder.subtype in _SHORT_SUBTYPES else np.float32)
    step = max(1, SPOOL_BLOCK_BYTES // (kind.itemsize * decoder.channels))
    step = decoder.frames if decoder.frames <= 4 * step else step  # One block is read with no copy.
    for start in range(0, decoder.frames, step):
        samples = np.empty((min(step, decoder.frames - start), decoder.channels), kind)
        try:
            count = decoder.buffer_read_into(samples, kind.name)
        except soundfile.LibsndfileError as error:
            cause = error.error_string.removeprefix("Error : ").rstrip(".")
            raise BadAudio(f"truncated or damaged: {cause}", FETCH_AGAIN) from None
        finally:
            file.check_same()
        if count < len(samples):
            yield samples[:count].copy()
            break
        yield samples


def _promised(decoder: _Decoder, command: str) -> int:
    for claimed, present in _SHORTFALL.findall(decoder.extra_info):
        if int(present) + 1 < int(claimed) < 0x7F000000:
            if command and _is_excused(decoder, command, int(claimed), int(present)):
                continue
            cause = f"truncated: its header promises {claimed} bytes, but it holds {present}"
            raise BadAudio(cause, FETCH_AGAIN)
    return 0 if command or decoder.frames == _UNKNOWN_LENGTH else int(decoder.frames)


def _is_excused(decoder: _Decoder, command: str, claimed: int, present: int) -> bool:
    """The sizes are in bytes. From here no warning can be given, so what needs one is refused."""
    stride = max(1, present) / decoder.frames
    stride = round(stride) if stride >= 1 else stride  # `present` may include a header.
    stated = decoder.frames + round((claimed - present) / stride)
    length = piped_lengths.PipedLength(stated, decoder.frames, decoder.samplerate, stride)
    return not piped_lengths.check(command, length)
