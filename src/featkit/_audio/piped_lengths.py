"""Whether audio from a command is cut short, when its header states more than has come.

A program cannot go back in a pipe to correct its header, so the length there is one of these:

- exact, as from cat, flac, Kaldi's programs, and sox where no effect changes the duration;
- a placeholder, as from ffmpeg, lame, and sox with an effect such as `speed` or `trim`;
- an estimate, as from sox when it reads an MP3 file.
"""

import contextlib
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from featkit._audio import mp3
from featkit._audio.base import BadAudio
from featkit._io.stores import MemoryStore

# sox counts up to two MP3 frames too many, which last 0.14 s at 8 kHz, and its idea of a constant
# bit rate is a little off.
_SLACK_SECONDS, _SLACK_SHARE = 0.25, 0.002
_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 192000)
_STRIDES = {width * channels for width in (1, 2, 3, 4, 8) for channels in range(1, 9)}
_CUTS_BYTES = re.compile(r"""(?:^|[\s|;&(/'"])(?:head\s+(?:-c|--bytes)|dd\s[^|;&]*\bcount=)""")


class PipedLength(NamedTuple):
    stated: int  # in samples of one channel
    present: int
    rate: int
    stride: float  # bytes in one sample of all channels, which in ADPCM is a fraction


def check(command: str, length: PipedLength) -> str:
    """Refuses a clear shortfall, and returns a warning for one that an estimate could explain."""
    stated, present, rate, _ = length
    if stated <= present or rate <= 0 or _is_placeholder(length) or _CUTS_BYTES.search(command):
        return ""
    cause = f"its header promises {stated} samples, but the command sent {present}"
    if stated - present <= _SLACK_SECONDS * rate + _SLACK_SHARE * stated:
        return "" if "mp3" in command.lower() else cause
    if _reads_whole_mp3s(command):
        return ""
    raise BadAudio(
        f"truncated: {cause}",
        "Copy or download its source again. To read what is there, put this after the command's "
        "last |: ffmpeg -v error -i - -c:a pcm_f32le -f wav - |",
    )


def _is_placeholder(length: PipedLength) -> bool:
    """A placeholder is just under 2 or 4 GiB. sox takes another program's for a true length, and
    scales it to the new rate and sample size, in a field that overflows at 4 GiB."""
    size, bytes_per_second = length.stated * length.stride, length.rate * length.stride
    rounding = 256
    for rate in {length.rate, *_RATES}:
        for stride in _STRIDES:
            scale = bytes_per_second / (rate * stride)
            for placeholder in (2**31, 2**32):
                if (placeholder * scale + rounding - size) % 2**32 <= 2**16 * scale + 2 * rounding:
                    return True
    return False


def _reads_whole_mp3s(command: str) -> bool:
    """For a variable bit rate with no Xing header, sox's estimate can be several times too long.
    Only the files themselves can then tell that nothing is missing."""
    with contextlib.suppress(ValueError, OSError, BadAudio):
        paths = [Path(word) for word in shlex.split(command) if word.lower().endswith(".mp3")]
        return bool(paths) and all(
            path.is_file() and mp3.links(MemoryStore(path.read_bytes()))[0] for path in paths
        )
    return False
