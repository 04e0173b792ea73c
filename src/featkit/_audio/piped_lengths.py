"""Whether audio from a command is cut short, when its header states more than has come.

A program cannot go back in a pipe to correct its header, so the length there is one of these:

- exact, as from cat, flac, Kaldi's programs, and sox where no effect changes the duration;
- a placeholder, as from ffmpeg, lame, and sox with an effect such as `speed` or `trim`;
- an estimate, as from sox when it reads an MP3 file.

Only an exact length shows that audio is missing, so the other two must be recognised.
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from featkit._audio import mp3
from featkit._audio.base import BadAudio
from featkit._io.stores import MemoryStore

# How much too long an estimate may be. sox counts up to two MP3 frames too many, which last 0.14 s
# at 8 kHz, and its idea of a constant bit rate is a little off.
_ESTIMATE_SLACK_SECONDS = 0.25
_ESTIMATE_SLACK_SHARE = 0.002

# The rates and strides that audio may have had before sox converted it.
_USUAL_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 192000)
_USUAL_STRIDES = {width * channels for width in (1, 2, 3, 4, 8) for channels in range(1, 9)}
_PLACEHOLDER_SPREAD_BYTES = 2**16  # how far below 2 or 4 GiB a placeholder may be
_SCALING_ERROR_BYTES = 256

# `head -c` and `dd count=` cut the audio short on purpose.
_CUTS_BYTES = re.compile(r"""(?:^|[\s|;&(/'"])(?:head\s+(?:-c|--bytes)|dd\s[^|;&]*\bcount=)""")


class PipedLength(NamedTuple):
    """The length that a header states and the length that came, in samples of one channel."""

    stated: int
    present: int
    rate: int
    stride: float  # bytes in one sample of all channels, which in ADPCM is a fraction


def check_piped_length(command: str, length: PipedLength) -> str:
    """Raise `BadAudio` if the command's audio is clearly cut short.

    Returns a warning if the shortfall is so small that an estimate could explain it, and else "".
    """
    stated, present = length.stated, length.present
    if stated <= present or length.rate <= 0:
        return ""
    if _is_placeholder(length) or _CUTS_BYTES.search(command):
        return ""
    cause = f"its header promises {stated} samples, but the command sent {present}"
    slack = _ESTIMATE_SLACK_SECONDS * length.rate + _ESTIMATE_SLACK_SHARE * stated
    if stated - present <= slack:
        return "" if "mp3" in command.lower() else cause
    if _reads_complete_mp3_files(command):
        return ""
    raise BadAudio(
        f"truncated: {cause}",
        "Copy or download its source again. To read what is there, put this after the command's "
        "last |: ffmpeg -v error -i - -c:a pcm_f32le -f wav - |",
    )


def _is_placeholder(length: PipedLength) -> bool:
    """Whether the stated length is, or was computed from, a size just under 2 or 4 GiB.

    sox takes another program's placeholder for a true length. It scales that to the new rate and
    sample size, in a field that overflows at 4 GiB, so each usual earlier format is tried.
    """
    stated_bytes = length.stated * length.stride
    bytes_per_second = length.rate * length.stride
    for earlier_rate in {length.rate, *_USUAL_RATES}:
        for earlier_stride in _USUAL_STRIDES:
            scale = bytes_per_second / (earlier_rate * earlier_stride)
            tolerance = _PLACEHOLDER_SPREAD_BYTES * scale + 2 * _SCALING_ERROR_BYTES
            for placeholder in (2**31, 2**32):
                distance = (placeholder * scale + _SCALING_ERROR_BYTES - stated_bytes) % 2**32
                if distance <= tolerance:
                    return True
    return False


def _reads_complete_mp3_files(command: str) -> bool:
    """Whether the command names MP3 files, and none of them is damaged or cut short.

    For a variable bit rate with no Xing header, sox's estimate can be several times too long.
    Only the files themselves can then tell that nothing is missing.
    """
    try:
        paths = [Path(word) for word in shlex.split(command) if word.lower().endswith(".mp3")]
        return bool(paths) and all(map(_is_complete_mp3_file, paths))
    except (ValueError, OSError, BadAudio):
        return False


def _is_complete_mp3_file(path: Path) -> bool:
    if not path.is_file():
        return False
    links, _ = mp3.find_links(MemoryStore(path.read_bytes()))
    return bool(links)
