"""MP3, Vorbis, Opus below 48 kHz and the older formats, decoded by libsndfile."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import soundfile

from featkit._audio.base import FETCH_AGAIN_HINT, BadAudio, Samples, too_few_samples_error
from featkit._audio.decoding import DecodedBlock, DecoderDeclined, DecoderFile, decoder_file
from featkit._audio.piped_lengths import PipedLength, check_piped_length
from featkit._io.spool import SPOOL_BLOCK_BYTES
from featkit._io.stores import ByteStore

_UNKNOWN_LENGTH = 2**63 - 1
_INT16_SUBTYPES = {"PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW"}
# How libsndfile's log notes that an AIFF, AU, W64 or RIFX file is shorter than its header says.
_LOGGED_SHORTFALL = re.compile(
    r"^ *(?:SSND|Data Size|riff|data) *: (\d+) \(should be (\d+)\)", re.M
)
_SMALLEST_PLACEHOLDER_SIZE = 0x7F000000  # in those formats, from a writer that could not seek back
# Where Vorbis keeps each channel of WAV's order, which is left, right, centre, low, and the rear.
_FROM_VORBIS_ORDER = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}


class LinkFacts(NamedTuple):
    """What featkit knows about the audio that libsndfile cannot tell."""

    command: str  # the command that sent the audio, if any did
    counted_samples: int  # the true length, where no header states it. Otherwise 0.
    has_vorbis_order: bool  # whether the channels must be put into WAV's order
    is_mp3: bool  # Only MP3 can be decoded from the middle of a file, with no copy.


class _SequentialSoundFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after each read, which changes MP3's samples.
        return False


def decode_blocks(links: Sequence[ByteStore], facts: LinkFacts) -> Iterator[DecodedBlock]:
    """Decode each link in turn. All must have the same rate and channels.

    Raises `DecoderDeclined` if libsndfile cannot read the first link, so that FFmpeg may try.
    """
    for number, link in enumerate(links, 1):
        try:
            yield from _decode_link(link, facts)
        except DecoderDeclined:
            if number == 1:
                raise
            raise BadAudio(f"damaged: its part {number} cannot be read", FETCH_AGAIN_HINT) from None


def _decode_link(data: ByteStore, facts: LinkFacts) -> Iterator[DecodedBlock]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(decoder_file(data, may_start_midway=facts.is_mp3))
        try:
            # libsndfile gets a descriptor of its own to close, since it does so anyway if it fails.
            decoder = stack.enter_context(_SequentialSoundFile(os.dup(file.fileno())))
        except soundfile.LibsndfileError:
            raise DecoderDeclined from None
        # libsndfile would stop at the length that it has guessed, which may be half of an MP3.
        if decoder.frames < max(1, facts.counted_samples):
            raise DecoderDeclined

        expected = facts.counted_samples or _promised_samples(decoder, facts.command)
        order = _FROM_VORBIS_ORDER.get(decoder.channels) if facts.has_vorbis_order else None
        encoding = f"{decoder.format} {decoder.subtype}"
        decoded = 0
        for samples in _read_samples(decoder, file):
            decoded += len(samples)
            ordered = samples.take(order, axis=1) if order else samples
            yield DecodedBlock(ordered, decoder.samplerate, encoding)
        if decoded < expected:
            raise too_few_samples_error(decoded, expected, decoder.samplerate)


def _read_samples(decoder: _SequentialSoundFile, file: DecoderFile) -> Iterator[Samples]:
    dtype = np.dtype(np.int16 if decoder.subtype in _INT16_SUBTYPES else np.float32)
    step = max(1, SPOOL_BLOCK_BYTES // (dtype.itemsize * decoder.channels))
    if decoder.frames <= 4 * step:
        step = decoder.frames  # A recording of one block is later read with no copy.
    for start in range(0, decoder.frames, step):
        samples = np.empty((min(step, decoder.frames - start), decoder.channels), dtype)
        try:
            count = decoder.buffer_read_into(samples, dtype.name)
        except soundfile.LibsndfileError as error:
            cause = error.error_string.removeprefix("Error : ").rstrip(".")
            raise BadAudio(f"truncated or damaged: {cause}", FETCH_AGAIN_HINT) from None
        finally:
            file.check_unchanged()
        if count < len(samples):
            yield samples[:count].copy()
            break
        yield samples


def _promised_samples(decoder: _SequentialSoundFile, command: str) -> int:
    """Return how many samples must come, or 0 if that is not known.

    Raises `BadAudio` if the file is shorter than its header says. libsndfile corrects such a
    header in silence, and tells only its log.
    """
    for logged in _LOGGED_SHORTFALL.findall(decoder.extra_info):
        claimed, present = map(int, logged)
        if not present + 1 < claimed < _SMALLEST_PLACEHOLDER_SIZE:
            continue
        if not (command and _is_harmless_from_command(decoder, command, claimed, present)):
            cause = f"truncated: its header promises {claimed} bytes, but it holds {present}"
            raise BadAudio(cause, FETCH_AGAIN_HINT)
    return 0 if command or decoder.frames == _UNKNOWN_LENGTH else int(decoder.frames)


def _is_harmless_from_command(
    decoder: _SequentialSoundFile, command: str, claimed: int, present: int
) -> bool:
    """Whether a command may have `claimed` more bytes than are `present` with nothing lost.

    No warning can be given from here, so a shortfall that would need one is not harmless.
    """
    stride = max(1, present) / decoder.frames
    if stride >= 1:
        stride = round(stride)  # `present` may include a header.
    stated = decoder.frames + round((claimed - present) / stride)
    length = PipedLength(stated, decoder.frames, decoder.samplerate, stride)
    return not check_piped_length(command, length)
