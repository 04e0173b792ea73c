"""Seeds and checks for the FLAC decoder. It is machine code, so it runs against guard pages."""

import functools
import io

import numpy as np
import soundfile

from featkit._audio import flac
from tests.support.fences import fenced

_SPARE = 8


def seeds():
    rng = np.random.default_rng(0)
    tone = 9000 * np.sin(np.arange(1300) / 7) + rng.normal(0, 30, 1300)
    for samples in (tone, tone // 16 * 16, tone[:40] * 0, rng.integers(-32768, 32768, 300)):
        for rate, level in ((16000, 0), (11025, 1)):
            file, settings = io.BytesIO(), {"format": "FLAC", "compression_level": level}
            soundfile.write(file, samples.astype(np.int16), rate, **settings)
            yield file.getvalue()


class _Fenced:
    def __init__(self):
        self._memory = fenced(2**18, np.uint8, at_end=True)

    def take(self, size):
        return self._memory[len(self._memory) - size :]


@functools.cache
def _memory():
    return _Fenced(), _Fenced()


def parse(data):
    """What the decoder accepts has the samples that libsndfile finds, if that opens it."""
    for_file, for_samples = _memory()
    contents = for_file.take(len(data) + _SPARE)[:-_SPARE]
    contents[:] = np.frombuffer(data, np.uint8)
    if decoded := flac.decode([contents], for_samples)[0]:
        try:
            samples, rate = soundfile.read(io.BytesIO(data), dtype="int16")
        except soundfile.LibsndfileError:
            return  # It also minds damaged metadata.
        assert rate == decoded[1] and np.array_equal(samples, decoded[0])
