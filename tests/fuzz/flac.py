"""Seeds and checks for the FLAC decoder. It is machine code, so it runs against guard pages."""

import contextlib
import functools
import io
from types import SimpleNamespace
from unittest import mock

import numpy as np
import soundfile

from featkit._audio.base import ALL_CHANNELS
from featkit._audio.flac import decoder, kernel, reader
from featkit._audio.flac.reader import FlacAudio
from featkit._errors import DataError
from featkit._io.stores import MemoryStore
from featkit._jit import loader
from tests.support import flac
from tests.support.fences import fenced

_MOST_SAMPLES = 2**17


def seeds():
    rng = np.random.default_rng(0)
    tone = 9000 * np.sin(np.arange(1300) / 7) + rng.normal(0, 30, 1300)
    for samples in (tone, tone // 16 * 16, tone[:40] * 0, rng.integers(-32768, 32768, 300)):
        for rate, level in ((16000, 0), (11025, 1)):
            file, settings = io.BytesIO(), {"format": "FLAC", "compression_level": level}
            soundfile.write(file, samples.astype(np.int16), rate, **settings)
            yield file.getvalue()
    three = tone[:210].reshape(-1, 3).astype(np.int64)
    for depth, layout in ((8, flac.LEFT_SIDE), (24, flac.SIDE_RIGHT), (32, flac.MID_SIDE)):
        samples = three << depth >> 16
        yield flac.encode(samples[:, :2], depth, layout=layout, sizes=(16, 30), plain=True)
        yield flac.encode(samples, depth, sizes=(40,), taps=[9000, *range(19)], shift=13)


class _Fenced:
    """Stands in for an arena, or for NumPy. What `take` or `empty` gives ends at a guard page."""

    def __init__(self):
        self._memory = fenced(2**23, np.uint8, at_end=True)

    def take(self, size, kind=None):
        return self._memory[len(self._memory) - size :]

    empty = take

    def __getattr__(self, name):
        return getattr(np, name)


@functools.cache
def _memory():
    return [_Fenced() for _ in range(3)]


def generate(program, depth):
    """The decoder without its checksums, which few inputs pass by chance."""
    nothing = program.function("nothing", 3)
    nothing.finish()
    with mock.patch.multiple(
        kernel,
        _header_checksum=lambda f, start, end: start.like(0),
        _write_frame_checksum=lambda _: nothing,
    ):
        kernel.generate(program, depth)


def parse(data):
    """What the decoder accepts has the samples that libsndfile finds, if that opens it."""
    for_file, _, for_scratch = _memory()
    lax = SimpleNamespace(load=lambda _, *rest: loader.load(__name__, *rest))
    with mock.patch.object(decoder, "np", for_scratch), mock.patch.object(reader, "np", for_file):
        with mock.patch.object(decoder, "loader", lax), contextlib.suppress(DataError):
            _read(data)
        quick, part, samples, rate = _read(data)
    length = len(samples)
    assert np.array_equal(part, samples[length // 3 : length // 2, -1])
    assert quick is None or np.array_equal(quick[:length], samples[:, 0])
    with contextlib.suppress(soundfile.LibsndfileError):  # It also minds damaged metadata.
        theirs = soundfile.read(io.BytesIO(data), length, dtype=samples.dtype, always_2d=True)
        assert theirs[1] == rate and np.array_equal(theirs[0], samples)


def _read(data):
    for_file, for_samples, _ = _memory()
    contents = for_file.take(len(data) + decoder.SPARE_BYTES)
    contents[: len(data)] = np.frombuffer(data, np.uint8)
    if quick := decoder.decode_small_files(contents, [(0, len(data))], for_samples)[0]:
        quick = quick[0].copy()
    audio = FlacAudio(MemoryStore(data), is_from_command=False)
    length = audio.reach(_MOST_SAMPLES)
    part = audio.read(length // 3, length // 2, audio.channels - 1, for_samples).copy()
    return quick, part, audio.read(0, length, ALL_CHANNELS, for_samples), audio.rate
