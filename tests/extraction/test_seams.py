"""A long utterance is worked on a block at a time, and has the bits of the whole."""

import resource
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import featkit
from tests.support.backends import where
from tests.support.files import assert_same, extract, run, store, table_of, wav_bytes, write
from tests.support.kaldi import kaldi, read_ark
from tests.support.long import DENSE, LONG_BYTES, long_matrix, speech_of

# Length and shift in milliseconds, and mel bins.
FRAMES = [(25, 10, 80), (25, 0.5, 80), (10, 25, 23), (1, 0.375, 5), (2, 70, 5), (100, 3.3, 40)]
RATES = [(16000, 16000), (16000, 16000), (16000, 11025), (8000, 16000), (44100, 16000)]


def just_long(rate, frame_shift, columns):
    """So many samples make an utterance long, by themselves or by their features."""
    return int(1.1 * LONG_BYTES / max(2, 4 * columns / (rate * frame_shift / 1000)))


def assert_as_whole(samples, rate, kind="fbank", jobs=2, **options):
    write("utt.wav", wav_bytes(samples, rate))
    whole = getattr(featkit, kind)(samples, rate, key="utt", **options)
    assert max(samples.nbytes, whole.nbytes) > LONG_BYTES
    assert_same(extract("utt.wav", kind, jobs=jobs, device="cpu", **options), {"utt": whole})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*cover no FFT bin")
@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    frames=st.sampled_from(FRAMES),
    rates=st.sampled_from(RATES),
    kind=st.sampled_from(["fbank", "mfcc"]),
    more=st.integers(0, 2000),
    jobs=st.integers(1, 3),
    options=st.fixed_dictionaries(
        dict.fromkeys(["snip_edges", "subtract_mean", "use_energy"], st.booleans())
        | {"dither": st.sampled_from([0, 1])}
    ),
)
def test_seams_change_no_bit(voice, frames, rates, kind, more, jobs, options):
    (length, shift, bins), (rate, wanted) = frames, rates
    options |= {"frame_length": length, "frame_shift": shift, "num_mel_bins": bins}
    options |= {"sample_frequency": wanted, "allow_downsample": True, "allow_upsample": True}
    options |= {"num_ceps": bins} if kind == "mfcc" else {}
    samples = speech_of(voice, just_long(rate, shift, bins) + more)
    assert_as_whole(samples, rate, kind, jobs, **options)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    "options",
    [
        {"snip_edges": False, "dither": 1},
        {"subtract_mean": True, "sample_frequency": 8000, "allow_downsample": True},
    ],
    ids=["mirrored", "resampled"],
)
@pytest.mark.slow
def test_seams_change_no_bit_on_the_back_ends_for_a_gpu(monkeypatch, voice, backend, options):
    options = options | DENSE | {"num_mel_bins": 250, "frame_length": 16}
    write("utt.wav", wav_bytes(speech_of(voice, just_long(16000, 0.125, 250))))
    in_blocks = extract("utt.wav", **options, **where(backend))
    assert in_blocks["utt"].nbytes > LONG_BYTES
    # A tensor would not do as the whole: its mean is taken on the device, with other rounding.
    monkeypatch.setattr("featkit._extraction.extractor.LONG_BYTES", 2**40)
    assert_same(in_blocks, extract("utt.wav", **options, **where(backend)))


@pytest.mark.parametrize("source", ["a.flac", "cat a.flac |", "stereo.wav", "float.wav"])
def test_long_segments_of_any_source_are_cut_at_the_right_samples(voice, source):
    samples = speech_of(voice, 9 * 16000)
    soundfile.write("a.flac", samples, 16000)
    soundfile.write("stereo.wav", np.stack([samples[::-1], samples], 1), 16000)
    soundfile.write("float.wav", samples / 32768, 16000, "FLOAT")
    write("wav.scp", f"rec {source}\n")
    write("segments", "late rec 4.5 -1\nshort rec 1 1.25\nearly rec 0.25 4.25\n")
    cuts = {"late": samples[72000:], "short": samples[16000:20000], "early": samples[4000:68000]}
    options = DENSE | {"snip_edges": False}
    ours = extract(segments="segments", channel=int(source == "stereo.wav"), **options)
    assert_same(ours, {key: featkit.fbank(cut, **options) for key, cut in cuts.items()})


def with_constant_columns():
    matrix = long_matrix(60_001, 41)
    matrix[:, ::3] = np.arange(14)
    return matrix


def limit_memory():
    """Counts for each of very many columns could otherwise take all that the machine has."""
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))


SHAPES = {
    "usual": long_matrix,
    "one row": lambda: long_matrix(1, 2_100_001),
    "four rows": lambda: long_matrix(4, 530_001),
    "nine rows": lambda: long_matrix(9, 240_001),
    "768 columns": lambda: long_matrix(3001, 768),
    "9,001 columns": lambda: long_matrix(301, 9001),
    "40,001 columns": lambda: long_matrix(65, 40_001),
    "one column": lambda: long_matrix(2_100_001, 1),
    "13 columns": lambda: long_matrix(170_003, 13),
    "constant columns": with_constant_columns,
    "constant": lambda: np.full((30_000, 80), -15.942385, "f4"),
    "few values": lambda: np.round(long_matrix() / 8),
}


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(name, marks=() if name == "constant columns" else pytest.mark.slow)
        for name in SHAPES
    ],
)
@pytest.mark.parametrize("method", range(1, 8))
def test_a_long_matrix_is_compressed_to_kaldis_bytes(shape, method):
    store("plain.ark", {"long": SHAPES[shape](), "next": np.eye(9, dtype="f4")})
    flags = "--compress=true", f"--compression-method={method}"
    kaldi("copy-feats", *flags, "ark:plain.ark", "ark:theirs.ark")
    command = ("kaldi", "copy-feats") if method > 5 else ("convert",)  # Only Kaldi's may clip.
    run(*command, "--jobs=2", *flags, "ark:plain.ark", "ark:ours.ark", preexec_fn=limit_memory)
    is_same = Path("ours.ark").read_bytes() == Path("theirs.ark").read_bytes()
    assert is_same
    kaldi("copy-feats", "ark:theirs.ark", "ark:back.ark")
    featkit.convert("ours.ark", "plain.ark", compress=False, jobs=2)
    assert_same(read_ark("plain.ark"), read_ark("back.ark"))
    for path in Path().glob("*.ark"):
        path.unlink()


def test_long_features_are_compressed_as_kaldi_would_compress_them(voice):
    write("utt.wav", wav_bytes(samples := speech_of(voice, 64000)))
    store("plain.ark", {"utt": featkit.fbank(samples, subtract_mean=True, **DENSE)})
    kaldi("copy-feats", "--compress=true", "ark:plain.ark", "ark:theirs.ark")
    featkit.extract_fbank("utt.wav", "ours.ark", compress=True, subtract_mean=True, **DENSE)
    assert_same(table_of("ours.ark"), table_of("theirs.ark"))
    assert Path("ours.ark").stat().st_size == Path("theirs.ark").stat().st_size
