"""Batches of many very short utterances take short cuts, which one utterance alone never does."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import featkit
from featkit._extraction import extractor
from tests.support.files import assert_same, extract, refusal, wav_bytes, write

# A batch is some 300 of these.
COUNT = 900
OUTPUTS = "out.ark", "frames", "seconds", "rejects"
ODD_FILES = [
    *("short.wav", "empty.wav", "8k.wav", "stereo.wav", "float.wav", "plain.flac", "8k.flac"),
    *("tagged.wav", "cut.wav", "missing.wav", "nothing.wav", "cat 0.wav |", "a b.wav", "."),
]
ODD_CUTS = [
    *("rec 1 1.01", "rec 1 1.03", "rec 2.95 3.2", "rec 2.95 3.6", "rec 3.1 3.2", "rec 2.9 -1"),
    *("rec 1 1.05 0", "rec 1 1.05 1", "rec 1e0 +1.05", "rec .5 0.55", "rec 0 3", "rec\t1  1.05"),
    *("other 1 1.05", "unlisted 1 1.05", "lost 1 1.05"),
]
LAYOUTS = ["{} {}\n", "{}\t{}\r\n", "  {}   {} \n", "\n{} {}\t\n", "\ufeff{} {}\n"]
OPTIONS = st.sampled_from(
    [
        {},
        {"dither": 1},
        {"snip_edges": False, "dither": 1},
        {"min_duration": 0.045},
        {"min_segment_length": 0.05},
        {"segment_rounding": "truncate"},
        {"subtract_mean": True},
        {"channel": 1},
        {"compress": True},
        {"dtype": "float64"},
        {"sample_frequency": 16000, "allow_upsample": True},
    ]
)
some = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


def odd_lines(rests):
    usual_or_odd = st.sampled_from([None, *rests])
    return st.dictionaries(
        st.integers(0, COUNT - 1).map(lambda number: COUNT - 1 - number),
        st.tuples(usual_or_odd, st.sampled_from(LAYOUTS)),
        max_size=3,
    )


@pytest.fixture
def files(voice):
    for number in range(7):
        write(f"{number}.wav", wav_bytes(voice[1000 * number :][: 700 + 33 * number]))
    samples = voice[5000:5900]
    write("short.wav", wav_bytes(samples[:399]))
    write("empty.wav", wav_bytes([]))
    write("nothing.wav", b"")
    write("a b.wav", wav_bytes(samples))
    write("cut.wav", wav_bytes(samples)[:-100])
    write("tagged.wav", wav_bytes(samples, after=b"LIST\4\0\0\0INFO"))
    for name, rate in {"8k.wav": 8000, "8k.flac": 8000, "plain.flac": 16000}.items():
        soundfile.write(name, samples, rate)
    soundfile.write("stereo.wav", np.stack([samples, samples[::-1]], 1), 16000)
    soundfile.write("float.wav", samples / 32768, 16000, "FLOAT")


def outputs(name, lines, odd, options):
    """Of a job on the list `name`, where the lines numbered in `odd` are changed."""
    lines = dict(enumerate((rest, LAYOUTS[0]) for rest in lines)) | {
        number: (rest or lines[number], layout) for number, (rest, layout) in odd.items()
    }
    write(name, "".join(form.format(f"u{i}", rest) for i, (rest, form) in lines.items()))
    flags = dict(zip(["write_num_frames", "write_utt2dur", "rejects"], OUTPUTS[1:], strict=True))
    flags |= {"skip_bad": "all", "allow_commands": True, "device": "cpu"} | options
    try:
        featkit.extract_fbank("wav.scp", "out.ark", **flags)
    except featkit.DataError as error:
        return error.message
    return [Path(name).read_bytes() for name in OUTPUTS]


def assert_as_alone(name, lines, odd, options):
    """Alone, an utterance is a batch of its own, and its line is among untidy ones."""
    together = outputs(name, lines, odd, options | {"jobs": 2})
    untidy = dict.fromkeys(range(COUNT), (None, " {} {}\n")) | odd
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("featkit._job.job.OVERHEAD_BYTES", 2**30)
        alone = outputs(name, lines, untidy, options | {"jobs": 1})
    is_same = together == alone
    assert is_same


@pytest.mark.slow
@some
@given(odd=odd_lines(ODD_FILES), options=OPTIONS)
def test_short_files_give_together_what_each_gives_alone(files, odd, options):
    assert_as_alone("wav.scp", [f"{i % 7}.wav" for i in range(COUNT)], odd, options)


def cuts():
    starts = (0.00323 * number for number in range(COUNT))
    return [f"rec {x:.5f} {x + 0.04 + i % 5 * 0.00503:.5f}" for i, x in enumerate(starts)]


@pytest.fixture
def recordings(voice):
    samples = np.resize(voice, 48000)
    for name, rate in {"rec.wav": 16000, "rec.flac": 16000, "22k.wav": 22050}.items():
        soundfile.write(name, np.resize(samples, 3 * rate), rate)
    soundfile.write("two.wav", np.stack([samples, samples[::-1]], 1), 16000)
    soundfile.write("floats.wav", samples / 32768, 16000, "FLOAT")
    return samples


@pytest.mark.slow
@some
@given(
    source=st.sampled_from(
        ["rec.wav", "rec.flac", "22k.wav", "cat rec.wav |", "two.wav", "floats.wav"]
    ),
    odd=odd_lines(ODD_CUTS),
    options=OPTIONS,
)
def test_short_segments_give_together_what_each_gives_alone(recordings, source, odd, options):
    write("wav.scp", f"rec {source}\nother 22k.wav\nlost missing.wav\n")
    assert_as_alone("segments", cuts(), odd, options | {"segments": "segments"})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"snip_edges": False}, {"min_duration": 0.035}], ids=str)
def test_each_odd_one_is_noticed_in_a_batch_of_plain_ones(files, recordings, options):
    for name in ODD_FILES:
        assert_as_alone("wav.scp", ["0.wav"] * COUNT, {700: (name, LAYOUTS[0])}, options)
    write("wav.scp", "rec rec.wav\nother 22k.wav\nlost missing.wav\n")
    for cut, number in itertools.product(ODD_CUTS, [400, COUNT - 1]):
        odd = {number: (cut, LAYOUTS[0])}
        assert_as_alone("segments", cuts(), odd, options | {"segments": "segments"})


@pytest.fixture
def stacked(monkeypatch):
    """The keys that have taken the short cut. Without any, these tests would prove nothing."""
    keys, fill_stack = [], extractor.compute_stacked

    def counting(plan, own, *rest):
        keys.extend(own)
        return fill_stack(plan, own, *rest)

    monkeypatch.setattr(extractor, "compute_stacked", counting)
    return keys


def test_plain_files_take_the_short_cut_and_get_the_features_of_their_samples(files, stacked):
    write("wav.scp", "".join(f"u{i} {i % 7}.wav\n" for i in range(COUNT)))
    samples = [soundfile.read(f"{number}.wav", dtype="int16")[0] for number in range(7)]
    expected = {f"u{i}": featkit.fbank(samples[i % 7], dither=1, key=f"u{i}") for i in range(COUNT)}
    assert_same(extract(dither=1, jobs=1, device="cpu"), expected)
    assert len(stacked) > COUNT / 2


@pytest.mark.parametrize("rounding", ["nearest", "truncate"])
def test_dense_segments_take_the_short_cut_and_are_cut_by_the_rule(recordings, stacked, rounding):
    write("wav.scp", "rec rec.wav\n")
    write("segments", "".join(f"u{i} {cut}\n" for i, cut in enumerate(cuts())))
    expected = {}
    for number, cut in enumerate(cuts()):
        start, end = map(float, cut.split()[1:])
        first, stop = int(start * 16000 + 0.5), int(end * 16000 + 0.5)
        if rounding == "truncate":
            stop = (first := int(start * 16000)) + int((end - start) * 16000)
        expected[f"u{number}"] = featkit.fbank(recordings[first:stop], snip_edges=False)
    options = {"segment_rounding": rounding, "snip_edges": False, "jobs": 1, "device": "cpu"}
    assert_same(extract(segments="segments", **options), expected)
    assert len(stacked) > COUNT / 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("u3 rec 1 2", "u3 is on line 4 too"),
        ("x rec 2 2", "not after its start"),
        ("x rec 1,5 2", "not a number"),
        ("x rec 1", "expected `KEY RECORDING"),
        ("x, rec 1 2", "expected `KEY RECORDING"),
    ],
)
def test_one_wrong_line_among_tidy_ones_is_refused_by_its_number(recordings, line, cause):
    write("wav.scp", "rec rec.wav\n")
    lines = [f"u{i} rec 1.000 1.050\n" for i in range(5000)]  # More than one block of text.
    write("segments", "".join([*lines[:4500], f"{line}\n", *lines[4500:]]))
    message = refusal(segments="segments")
    assert message.startswith("segments:4501: ") and cause in message


def test_many_segments_past_the_end_of_a_flac_file_are_each_refused(voice):
    soundfile.write("rec.flac", voice[:16000], 16000)
    write("wav.scp", "rec rec.flac\n")
    late = "".join(f"u{i} rec {5 + i / 20:.2f} {5.05 + i / 20:.2f}\n" for i in range(COUNT))
    write("segments", "first rec 0 1\n" + late)
    summary = featkit.extract_fbank("wav.scp", "out.ark", segments="segments", skip_bad="all")
    assert (summary.utterances, summary.skipped) == (1, COUNT)
