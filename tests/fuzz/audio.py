"""Seeds and checks for the parsers of audio."""

import contextlib
import io
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile

from featkit import FeatkitError
from featkit import _limits as limits
from featkit._audio import containers, formats, mp3, mp4, ogg, sphere, wav
from featkit._audio.pcm import PcmAudio, PcmLayout
from featkit._audio.sources import take_entry
from featkit._io.archives import archive_entries
from featkit._io.cursor import StreamCursor
from featkit._io.spool import Spool
from featkit._io.stores import MemoryStore, read_bytes
from featkit._jit.arena import Arena
from tests.support.encoding import encode
from tests.support.files import chunk, wav_bytes

_NOTE = chunk(b"LIST", b"INFOabc")


def _encoded(form, subtype=None, shape=(9, 2)):
    file = io.BytesIO()
    soundfile.write(file, np.full(shape, 0.25), 8000, subtype, format=form)
    return file.getvalue()


def _read_samples(data, layout):
    assert not layout.size or 0 <= layout.offset < layout.offset + layout.size <= data.size
    if layout.channels <= limits.CHANNELS:
        audio = PcmAudio(data, layout)
        assert len(audio.read(0, audio.length, audio.channels - 1, Arena())) == audio.length


def wav_seeds():
    for size in (None, 0, 0xFFFFFFFF):
        yield wav_bytes(range(9), size=size)
        yield wav_bytes(range(9), size=size, before=_NOTE)
        yield wav_bytes(range(9), size=size, after=_NOTE)
    for subtype in ("PCM_U8", "PCM_24", "FLOAT", "DOUBLE", "ULAW"):
        yield from (_encoded(form, subtype) for form in ("WAV", "WAVEX", "RF64"))


def parse_wav(data):
    """What the short cut accepts, the general reader must read alike."""
    if plain := wav.parse_plain_file(memoryview(data), 0, len(data)):
        rate, offset = plain
        with contextlib.suppress(FeatkitError):
            general = wav.read_layout(MemoryStore(data), may_be_longer=False, may_be_shorter=False)
            assert general == PcmLayout(rate, 1, "<i2", offset, len(data) - offset)
    for is_piped in (True, False):
        layout = wav.read_layout(MemoryStore(data), may_be_longer=is_piped, may_be_shorter=is_piped)
        if layout and layout.coding != wav.MPEG_CODING:
            _read_samples(MemoryStore(data), layout)


def sphere_seeds():
    yield b"NIST_1A\n 64\nsample_rate -i 8000\nsample_count -i 2\nend_head\n".ljust(68)
    fields = b"sample_rate -i 8000\nchannel_count -i 2\nchannels_interleaved -s5 FALSE\n"
    yield (b"NIST_1A\n 128\nsample_count -i 2\n" + fields + b"end_head\n").ljust(136)
    yield from (_encoded("NIST", subtype) for subtype in ("PCM_16", "PCM_24", "ULAW", "ALAW"))


def parse_sphere(data):
    for is_piped in (True, False):
        if found := sphere.find_samples(
            MemoryStore(data), may_be_longer=is_piped, may_be_shorter=is_piped
        ):
            _read_samples(*found)


def _read_links(data, links):
    for link in links:
        store = link.store(MemoryStore(data))
        assert len(read_bytes(store, 0, store.size)) == store.size <= len(data) + 8


def mp3_seeds():
    sound, tag = _encoded("MP3", shape=9), b"ID3\4\0\0\0\0\0\2ab"
    yield from (sound, sound[:-2], tag + sound + b"TAG" + bytes(125) + tag + sound + b"junk")
    yield sound[288:] + b"APETAGEX" + bytes(24) + b"LYRICSBEGINLYRICSEND"


def parse_mp3(data):
    _read_links(data, mp3.find_links(MemoryStore(data))[0])


def ogg_seeds():
    opus = _encoded("OGG", "OPUS", shape=9)
    yield from (opus, opus + b"junk" + opus, _encoded("OGG", "VORBIS", shape=9))


def parse_ogg(data):
    """With checksums that always hold, or hardly any change would get past them."""
    with mock.patch.object(ogg, "_checksum", lambda page: int.from_bytes(page[22:26], "little")):
        links, _ = ogg.find_links(MemoryStore(data))
    assert all(link.codec.name in ("opus", "vorbis") for link in links if link.codec)
    _read_links(data, links)


def container_seeds():
    for extension in ("m4a", "webm", "aac", "flv", "wma", "avi"):
        yield Path(encode(f"seed.{extension}", np.zeros(99), bits=24000)).read_bytes()
    fragmented = encode("seed.mp4", np.zeros(99), bits=24000, movflags="empty_moov")
    yield 2 * Path(fragmented).read_bytes()


def parse_container(data):
    formats._looks_like_headerless_pcm(MemoryStore(data))
    if mp4.MAGIC.match(data):
        assert sum(link.size for link in mp4.find_links(MemoryStore(data))) <= len(data)
    else:
        containers.check_complete_and_single(MemoryStore(data))


def archive_seeds():
    sound = wav_bytes(range(9))
    yield b"a " + sound + b"b " + sound
    yield b"a AUDIO\1" + bytes([len(sound)]) + sound


def parse_archive(data):
    cursor = StreamCursor(io.BytesIO(data), Spool())
    for _, _, (size, store) in archive_entries(cursor, "a.ark", take_entry, lambda *_: None, set()):
        assert len(contents := read_bytes(store, 0, size)) == size and contents in data
