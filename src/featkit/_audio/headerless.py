"""What to say of bytes that are in no known format."""

import os
import shlex

import numpy as np

from featkit._audio.base import BadAudio
from featkit._audio.sources import AudioSource
from featkit._io.stores import ByteStore, read_bytes

_EXTENSIONS = {".pcm", ".raw", ".sw", ".s16", ".sln", ".ul", ".al", ".ulaw", ".alaw", ".mulaw"}


def is_pcm(data: ByteStore) -> bool:
    """Whether it looks like 16-bit samples, which unlike text or packed data are mostly small."""
    contents = read_bytes(data, data.size // 4 * 2, 2**16)
    samples = np.frombuffer(contents, "<i2", len(contents) // 2)
    return any(
        len(x) > 99 and np.mean(abs(x >> 8) < 16) > 0.7 and 0.2 < np.mean(x < 0) < 0.8
        for x in (samples, samples.byteswap())
    )


def unknown(data: ByteStore, source: AudioSource) -> BadAudio:
    if os.path.splitext(source.name)[1].lower() in _EXTENSIONS or is_pcm(data):
        name = shlex.quote(source.name) if source.kind == "file" else "FILE"
        return BadAudio(
            "it looks like headerless PCM, which does not state its rate or coding",
            "State them in wav.scp, as in: "
            f"KEY sox -t raw -r 16000 -e signed -b 16 -c 1 {name} -t wav - |",
        )
    cause = "it is not in an audio format that libsndfile or FFmpeg knows"
    return BadAudio(cause, "Check that it is audio, and whole. A playlist is not followed.")
