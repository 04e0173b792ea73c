import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.files import assert_same, extract, refused, run, store, table_of, write
from tests.support.kaldi import kaldi, read_ark

COUNTING = np.arange(3000 * 4, dtype="f4").reshape(-1, 4)


@pytest.fixture
def times():
    """400 segments with times in milliseconds, in no order, of three recordings in long.scp."""
    store("long.ark", {name: COUNTING + i / 4 for i, name in enumerate("abc")}, "long.scp")
    rng, found = random.Random(0), {}
    for i in range(400):
        start = rng.randrange(29_000)
        found[f"utt{i}"] = rng.choice("abc"), start / 1000, (start + rng.randrange(50, 1400)) / 1000
    write("segments", "".join(f"{key} {r} {a} {b}\n" for key, (r, a, b) in found.items()))
    return found


@pytest.mark.parametrize("flags", ["", "--snip-edges=false", "--frame-shift=20 --frame-length=70"])
@pytest.mark.parametrize("source", ["scp:long.scp", "ark:cat long.ark |"])
def test_the_kaldi_rule_equals_extract_feature_segments(times, flags, source):
    kaldi(
        "extract-feature-segments",
        "--max-overshoot=0.5",
        *flags.split(),
        "scp:long.scp",
        "segments",
        "ark:k.ark",
    )
    result = run("slice", "--min-segment-length=0.1", *flags.split(), source, "segments", "out.ark")
    assert_same(read_ark("out.ark"), read_ark("k.ark"))
    assert f"{400 - len(read_ark('k.ark'))} too short" in result.stderr


def test_on_the_grid_it_equals_cutting_the_audio_first(feats):
    write("segments", "a spk1-utt1 0.25 1.2\nb spk2-utt1 0.5 -1\n")
    featkit.slice_features("feats.scp", "segments", "sliced.ark")
    assert_same(read_ark("sliced.ark"), extract(segments="segments"))


def test_an_scp_of_ranges_copies_nothing_and_kaldi_reads_it(times):
    featkit.slice_features("long.scp", "segments", "ranges.scp", rule="ranges", columns="1-3")
    kaldi("copy-feats", "scp:ranges.scp", "ark:k.ark")
    theirs = read_ark("k.ark")
    for key, (name, start, end) in times.items():
        rows = slice(int(start / 0.01 + 0.5), int(end / 0.01 - 0.5) + 1)
        np.testing.assert_array_equal(theirs[key], COUNTING[rows, 1:] + "abc".index(name) / 4)
    # Kaldi rejects a range of a range, so the two are merged.
    write("inner", "inner utt0 0.01 0.04\n")
    featkit.slice_features("ranges.scp", "inner", "inner.scp", rule="ranges", columns="1-2")
    kaldi("copy-feats", "scp:inner.scp", "ark:k.ark")
    np.testing.assert_array_equal(read_ark("k.ark")["inner"], theirs["utt0"][1:4, 1:3])


def test_each_source_is_opened_once_in_any_order(times):
    featkit.slice_features("long.scp", "segments", "expected.ark", columns="3,0-1")
    store("npy:files", table_of("long.scp"))
    write("commands.scp", "".join(f"{n} echo {n} >> runs; cat files/{n}.npy |\n" for n in "abc"))
    run("slice", "--columns=3,0-1", "commands.scp", "segments", "out.ark")
    assert sorted(Path("runs").read_text().split()) == list("abc")
    assert_same(read_ark("out.ark"), read_ark("expected.ark"))
    assert list(read_ark("out.ark")) == list(times)
    assert (read_ark("out.ark")["utt0"][0] // 1 % 4).tolist() == [3, 0, 1]


def test_captions_over_a_folder_of_pickles():
    os.mkdir("videos")
    write("videos/cat", pickle.dumps(COUNTING[:50]))
    write("videos/dog.v2.pkl", pickle.dumps(COUNTING[:10], 0))
    lines = [
        "cat\t1.1\t2.5\tA cat sits.",
        "dog.v2\t0\t99\tA dog\truns.",
        "cat\t3\t3.05\t",
        "cat\t9\t9.5\tEnd",
    ]
    write("captions", "\r\n".join(lines))
    arguments = "slice", "--rule=captions", "videos", "captions", "out.npz", "--rejects=rejects"
    assert "never assumed" in run(*arguments, status=2).stderr
    assert "1 too short" in run(*arguments, "--frame-rate=5").stderr
    expected = {
        "cat-0000": COUNTING[5:13],
        "dog.v2-0000": COUNTING[:10],
        "cat-0002": COUNTING[45:48],
    }
    assert_same(table_of("out.npz"), expected)
    assert Path("rejects").read_text().startswith("cat-0001\t")
    write("captions", "cat 1 2 With spaces.\n")
    assert "with tabs" in run(*arguments, "--frame-rate=5", status=1).stderr


def test_the_summary_says_where_the_frame_rate_came_from(times):
    def slice_with(*flags):
        stderr = run("slice", "--rule=ranges", *flags, "long.scp", "one", "out.npy").stderr
        return len(np.load("out.npy")), stderr.rpartition("; ")[2].strip()

    write("one", "utt a 1 2\n")
    assert slice_with() == (100, "100 frames a second, from the default")
    write("frame_shift", "0.04\n")
    assert slice_with() == (25, "25 frames a second, from frame_shift")
    assert slice_with("--frame-shift=20") == (50, "50 frames a second, from --frame-shift")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a 29 30.6", "ends at 30.60 s, but a has 3000 frames"),
        ("a 31 32", "starts at 31.00 s"),
        ("a 1 1.01", "too short to hold a frame"),
        ("z 0 1", "z is not in long.scp"),
    ],
)
def test_a_segment_that_does_not_fit_is_refused_or_skipped(times, line, cause):
    write("segments", f"good a 29 30.5\nbad {line}\n")
    message = refused(featkit.slice_features, "long.scp", "segments", "out.ark")
    assert message.startswith("segments:2: bad: ") and cause in message
    featkit.slice_features("long.scp", "segments", "out.ark", skip_bad=1)
    assert_same(read_ark("out.ark"), {"good": COUNTING[2900:]})
