import os
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import featkit
from tests.support.encoding import encode
from tests.support.files import chunk, extract, features_of, refusal_of, run, wav_bytes, write
from tests.support.kaldi import program
from tests.support.reference import reference_fbank
from tests.support.tolerance import assert_close

ENCODINGS = [
    *(("WAV", kind) for kind in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
    *(("WAV", kind) for kind in ("ULAW", "ALAW", "IMA_ADPCM")),
    *(("WAVEX", "PCM_24"), ("WAVEX", "FLOAT"), ("RF64", "PCM_16")),
    *(("NIST", kind) for kind in ("PCM_S8", "PCM_16", "PCM_24", "ULAW", "ALAW")),
    *(("FLAC", kind) for kind in ("PCM_S8", "PCM_16", "PCM_24")),
    *(("MP3", "MPEG_LAYER_III"), ("OGG", "VORBIS"), ("OGG", "OPUS")),
    *(("AIFF", "PCM_24"), ("AU", "PCM_16"), ("W64", "PCM_16")),
]


def decoded(name):
    with soundfile.SoundFile(name) as file:
        return file.read(file.frames) * 32768


@pytest.mark.parametrize(("container", "kind"), ENCODINGS)
def test_every_encoding_is_read_whatever_its_name(voice, container, kind):
    stereo = np.stack([voice[::-1], voice], axis=1) / 40000
    for samples, channel in [(stereo[:, 1], -1), (stereo, 1)]:
        soundfile.write("audio.WAV", samples, 16000, kind, format=container)
        expected = decoded("audio.WAV").reshape(-1, samples.ndim)[:, channel]
        for source in ("audio.WAV", "cat audio.WAV |"):
            assert_close(features_of(source, channel=channel), reference_fbank(expected))


@pytest.mark.parametrize("container", ["WAV", "FLAC"])
def test_bits_below_the_sixteenth_are_kept(voice, container):
    soundfile.write("quiet", voice.astype(np.int32) << 8, 16000, "PCM_24", format=container)
    assert_close(features_of("quiet"), reference_fbank(voice / 256))


@pytest.mark.parametrize("kind", ["PCM_16", "PCM_24"])
def test_big_endian_sphere(voice, kind):
    soundfile.write("big.sph", voice, 16000, kind, endian="BIG", format="NIST")
    assert_close(features_of("big.sph"), reference_fbank(voice))


@pytest.mark.parametrize(("container", "kind"), ENCODINGS)
@pytest.mark.parametrize("segments", [None, "segments"])
def test_a_truncated_file_is_refused(voice, container, kind, segments):
    soundfile.write("audio", np.tile(voice, 4), 16000, kind, format=container)
    os.truncate("audio", os.path.getsize("audio") * 3 // 4)
    write("segments", "start utt 0 0.5\n")
    message = refusal_of("audio", segments=segments)
    assert "one.scp:1:" in message and "audio: truncated" in message


@pytest.mark.parametrize(
    "oddity",
    [
        {"size": 0},
        {"size": 0x7FFFF000},
        {"size": 0xFFFFFFFF},
        {"before": chunk(b"LIST", b"odd")},
        {"before": chunk(b"JUNK", b"odd")[:-1]},
        {"before": chunk(b"bext", bytes(603)), "after": chunk(b"LIST", b"x" * 9001)},
        {"after": chunk(b"cue ", bytes(4000)) + chunk(b"id3 ", b"x" * 4000)},
        {"after": b"TAG" + bytes(125)},
    ],
)
@pytest.mark.parametrize("source", ["odd.wav", "cat odd.wav |"])
def test_odd_but_whole_wav_files_give_all_samples_and_no_more(voice, oddity, source):
    write("odd.wav", wav_bytes(voice, **oddity))
    ours = features_of(source, snip_edges=False, write_utt2dur="utt2dur")
    assert_close(ours, reference_fbank(voice, snip_edges=False))
    assert round(float(Path("utt2dur").read_text().split()[1]) * 16000) == len(voice)


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF])
@pytest.mark.parametrize("source", ["a.wav", "cat a.wav |"])
def test_chunks_after_samples_of_unknown_length_are_not_samples(voice, size, source):
    samples = np.concatenate([voice, np.frombuffer(chunk(b"LIST", b"ab"), "<i2"), voice[:99]])
    after = chunk(b"LIST", b"INFO" + b"x" * 401) + chunk(b"abcd", b"y" * 9)
    write("a.wav", wav_bytes(samples, size=size, after=after))
    features_of(source, write_utt2dur="utt2dur")
    assert round(float(Path("utt2dur").read_text().split()[1]) * 16000) == len(samples)


def test_too_short_a_length_is_an_estimate_from_a_command_and_an_error_in_a_file(voice):
    write("wrong.wav", wav_bytes(voice, size=1000))
    assert_close(features_of("cat wrong.wav |"), reference_fbank(voice))
    assert "1000 bytes of samples" in refusal_of("wrong.wav")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"<html>not found</html>" * 100, "is an HTML page"),
        (b"not found " * 100, "not in an audio format"),
        (b"RIFF\0\0", "truncated"),
        (wav_bytes([]), "0 samples"),
        (wav_bytes([1] * 399), "399 samples, too few for one frame"),
        (wav_bytes([1] * 999, rate=0), "sample rate is 0"),
        (
            b"NIST_1A\n   1024\nsample_coding -s26 pcm,embedded-shorten-v2.00\nend_head\n",
            "KEY sph2pipe -f wav -p bad.wav |",
        ),
    ],
)
def test_what_is_not_usable_audio_is_refused(contents, cause):
    assert cause in refusal_of(write("bad.wav", contents))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_samples_that_would_spoil_the_features_are_refused(voice, value):
    soundfile.write("bad.wav", np.append(voice / 32768, value), 16000, "FLOAT")
    assert "NaN, infinity" in refusal_of("bad.wav")


@pytest.mark.parametrize("name", ["hole.flac", "hole.ogg"])
@pytest.mark.parametrize("place", [0.08, 0.5, 0.99])
def test_damage_anywhere_is_refused(voice, name, place):
    soundfile.write(name, np.tile(voice, 8), 16000)
    with open(name, "r+b") as file:
        file.seek(int(os.path.getsize(name) * place))
        file.write(b"damage")
    assert "damaged" in refusal_of(name)


def test_damage_in_a_flac_costs_only_the_segments_that_it_touches(voice):
    soundfile.write("rec.flac", np.resize(voice, 11 * 16000), 16000)
    write("wav.scp", "rec rec.flac\n")
    write("segments", "".join(f"utt{i} rec {i} {i}.9\n" for i in range(11)))
    whole = extract(segments="segments")
    with open("rec.flac", "r+b") as file:
        file.seek(os.path.getsize("rec.flac") // 2)
        file.write(b"damage")
    left = extract(segments="segments", skip_bad=2)
    assert len(left) < 11 and all((left[key] == whole[key]).all() for key in left)


@pytest.mark.parametrize("container", ["WAV", "FLAC", "NIST"])
def test_files_joined_with_cat_are_refused(voice, container):
    for name, repeats in [("a", 1), ("b", 3)]:
        soundfile.write(name, np.tile(voice, repeats), 16000, format=container)
    assert "joined: " in refusal_of(
        write("joined", Path("a").read_bytes() + Path("b").read_bytes())
    )


@pytest.mark.parametrize("count", [4096, 4097, 300 * 4096])
def test_a_flac_of_any_length_with_a_tag_at_its_end_is_whole(voice, count):
    soundfile.write("a.flac", np.resize(voice, count), 16000)
    write("a.flac", Path("a.flac").read_bytes() + b"TAG" + bytes(125))
    assert len(features_of("a.flac")) == 1 + (count - 400) // 160


def test_a_killed_command_is_not_bad_audio():
    assert "utt: `kill -9 $$`: the command was killed" in refusal_of("kill -9 $$ |", skip_bad="all")


def test_a_failed_command_is_refused_with_the_end_of_its_stderr(voice):
    write("a.wav", wav_bytes(voice))
    message = refusal_of("cat a.wav; echo out of $((2 + 2)) tapes >&2; exit 3 |")
    assert "exited with status 3" in message and "| out of 4 tapes" in message
    assert "status 127" in refusal_of("no-such-program a.wav |")
    assert "gone.wav: No such file" in refusal_of("cat gone.wav | cat |")
    assert "not audio" in refusal_of("yes |")
    assert "its output is empty" in refusal_of("true |")


def test_chained_commands_with_nested_quotes(voice):
    write("it's here.wav", wav_bytes(voice))
    sox = program("sox")
    source = f"""sh -c "{sox} \\"it's here.wav\\" -t flac -" | {sox} -t flac - -t wav - |"""
    assert_close(features_of(source), reference_fbank(voice))


def test_a_fifo_is_read_to_its_end(voice):
    os.mkfifo("fifo")
    threading.Thread(target=write, args=("fifo", wav_bytes(voice, size=0)), daemon=True).start()
    assert_close(features_of("fifo"), reference_fbank(voice))


def test_files_from_other_tools(samples_folder):
    paths = [p for p in samples_folder.iterdir() if p.suffix in (".wav", ".mp3", ".flac")]
    ours = extract(write("samples.scp", "".join(f"{p.stem} {p}\n" for p in paths)))
    assert len(ours) == len(paths) > 0
    for path in paths:
        info = soundfile.info(path)
        rate, length = info.samplerate, info.samplerate // 40
        first = decoded(path).reshape(-1, info.channels)[:, 0]
        sizes = {"length": length, "shift": rate // 100, "fft_length": 1 << length.bit_length()}
        assert_close(ours[path.stem], reference_fbank(first, rate, **sizes))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    container=st.sampled_from(["WAV", "WAVEX", "RF64", "NIST", "FLAC"]),
    changes=st.dictionaries(st.integers(4, 200), st.integers(0, 255), min_size=1, max_size=4),
)
def test_a_damaged_header_gives_features_or_our_own_error(voice, container, changes):
    soundfile.write("a.wav", voice[:2000], 16000, format=container)
    contents = bytearray(Path("a.wav").read_bytes())
    for place, byte in changes.items():
        contents[place] = byte
    try:
        assert np.isfinite(features_of(write("a.wav", contents), sample_frequency=16000)).all()
    except featkit.DataError as error:
        assert "one.scp:1: utt: a.wav: " in str(error)


@pytest.mark.parametrize(
    ("name", "module", "library"), [("a.mp3", "soundfile", "libsndfile"), ("a.m4a", "av", "PyAV")]
)
def test_a_library_that_cannot_be_loaded_is_no_reason_to_skip_a_recording(
    voice, name, module, library
):
    write("wav.scp", f"a {encode(name, voice)}\nb {write('b.wav', wav_bytes(voice))}\n")
    Path("broken").mkdir()
    write(f"broken/{module}.py", "raise OSError('no such library')")
    paths = os.pathsep.join(["broken", str(Path(featkit.__file__).parents[1])])
    settings = {"env": os.environ | {"PYTHONPATH": paths}}
    failure = run("fbank", "--skip-bad=all", "wav.scp", "out.ark", status=1, **settings)
    assert f"cannot load {library}: no such library" in failure.stderr
    run("fbank", "b.wav", "out.ark", **settings)
