"""A step gives the same wherever it is named. tests/commands/kaldi compares each with Kaldi's."""

import pickle
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featkit
from featkit._features.steps import Stepped
from featkit._features.then.links import linked
from tests.support.data_dirs import assert_valid, make_data_dir
from tests.support.files import assert_same, refused, run, store, table_of, wav_bytes, write
from tests.support.kaldi import ours

STREAMING = [
    "add-deltas",
    "splice-feats --left-context=3 --right-context=1",
    "apply-cmvn-sliding --cmn-window=40 --min-cmn-window=15",
    "apply-cmvn-sliding --center --norm-vars --cmn-window=31",
    "subsample-feats --n=3 --offset=1",
    "subsample-feats --n=-2",
    "select-feats 1,0",
    "transform-feats [1,2;3,4;5,6]",
    "apply-cmvn --norm-vars [10,20,5;100,200,0]",
]
SPEAKER = ["apply-cmvn-sliding --center --cmn-window=300", "select-voiced-frames"]


def two_columns(*then, **options):
    return featkit.FrontEnd(features="mfcc", num_ceps=2, then=then, **options)


@pytest.mark.parametrize("step", [*STREAMING, "select-voiced-frames --vad-energy-threshold=9"])
def test_a_job_convert_a_front_end_and_the_program_agree(clips, step):
    featkit.extract_mfcc("wav.scp", "plain.ark", num_ceps=2)
    ours(*shlex.split(step), "ark:plain.ark", "ark:program.ark")
    featkit.convert("plain.ark", "converted.ark", then=step)
    featkit.extract_mfcc("wav.scp", "job.ark", num_ceps=2, then=step, write_num_frames="frames")
    expected = table_of("program.ark")
    assert_same(table_of("converted.ark"), expected)
    assert_same(table_of("job.ark"), expected)
    assert Path("frames").read_text() == "".join(f"{k} {len(x)} \n" for k, x in expected.items())
    front = pickle.loads(pickle.dumps(two_columns(step)))
    assert_same({key: front(x, key=key) for key, x in clips.items()}, expected)
    assert front.columns == expected["spk1-utt1"].shape[1]


@pytest.mark.parametrize("step", [*STREAMING, "process-kaldi-pitch-feats --delay=2"])
@settings(max_examples=12)
@given(frames=st.integers(2, 700), blocks=st.integers(1, 40))
def test_blocks_and_a_stream_give_the_bits_of_the_whole(step, frames, blocks):
    rows = np.random.default_rng(frames).uniform([-1, 60], [1, 300], (frames, 2)).astype("f4")
    own = linked([step])[0].step.of("key", rows)
    expected, long = own.whole(rows.copy()), Stepped(own, rows, blocks)
    np.testing.assert_array_equal(np.concatenate([long.read(*x) for x in long.spans()]), expected)
    flow = own.flow()
    pieces = [flow.push(x, False) for x in np.array_split(rows, blocks)]
    np.testing.assert_array_equal(np.concatenate([*pieces, flow.push(rows[:0], True)]), expected)


@pytest.mark.parametrize("kind", ["plp", "spectrogram", "mfcc"])
def test_a_front_end_streams_through_its_steps(voice, kind):
    front = featkit.FrontEnd(features=kind, then=[STREAMING[2], "add-deltas", STREAMING[4]])
    stream = front.stream()
    pieces = [stream.accept(x) for x in np.array_split(voice, 37)]
    expected = front(voice)
    assert sum(map(len, pieces)) > 0.9 * len(expected)
    np.testing.assert_array_equal(np.concatenate([*pieces, stream.finish()]), expected)


@pytest.mark.parametrize(
    "options", [{"then": SPEAKER}, {"with_pitch": True}, {"features": "pitch"}]
)
def test_what_needs_the_whole_utterance_does_not_stream(options):
    with pytest.raises(featkit.UsageError, match="whole utterance"):
        featkit.FrontEnd(**options).stream()


@pytest.mark.parametrize("options", [{"then": ["add-deltas", *SPEAKER]}, {"with_pitch": True}])
def test_a_long_recording_gives_the_bits_of_one_call(voice, options):
    write("long.wav", wav_bytes(samples := np.resize(voice, 2**22 + 4000)))
    featkit.extract_mfcc("long.wav", "out.ark", jobs=2, **options)
    expected = featkit.FrontEnd(features="mfcc", **options)(samples, key="long")
    assert_same(table_of("out.ark"), {"long": expected})


def test_its_own_vad_decides_by_the_features_before_any_step(clips):
    featkit.extract_mfcc("wav.scp", "plain.ark")
    ours("compute-vad", "--vad-energy-threshold=9", "ark:plain.ark", "ark:vad.ark")
    featkit.convert("plain.ark", "table.ark", then=[SPEAKER[0], "select-voiced-frames vad.ark"])
    then = [SPEAKER[0], "select-voiced-frames --vad-energy-threshold=9"]
    summary = featkit.extract_mfcc("wav.scp", "own.ark", then=then)
    assert_same(table_of("own.ark"), table_of("table.ark"))
    assert 0 < summary.frames == sum(x.sum() for x in table_of("vad.ark").values()) < 600


def test_a_printed_config_holds_the_steps_and_their_matrices(clips):
    write("lda mat", "[ 1 2\n 3 4 ]\n")
    flags = "--num-ceps=2", "--then", "transform-feats 'lda mat'", "--then", "add-deltas"
    run("mfcc", *flags, "wav.scp", "first.ark")
    write("mfcc.conf", run("mfcc", *flags, "--print-config").stdout)
    Path("lda mat").unlink()
    run("mfcc", "--config=mfcc.conf", "wav.scp", "second.ark")
    assert Path("first.ark").read_bytes() == Path("second.ark").read_bytes()


def test_parts_are_made_again_when_a_steps_table_changes():
    folder = make_data_dir()

    def made(scale, **more):
        store("fmllr.ark", {x: np.eye(13, dtype="f4") * scale for x in "abc"})
        step = f"transform-feats --utt2spk={folder}/utt2spk fmllr.ark"
        return featkit.extract_data_dir(folder, "mfcc", then=step, parts=2, **more).parts_made

    assert [made(1), made(1)] == [2, 0]
    plain = table_of(folder)
    assert made(2, jobs=4) == 2
    assert_same(table_of(folder), {key: 2 * x for key, x in plain.items()})


@pytest.mark.parametrize(
    ("kind", "options", "columns", "shift"),
    [
        ("pitch", {}, 2, "0.01"),
        ("plp", {"with_pitch": True}, 16, "0.01"),
        ("spectrogram", {"then": "subsample-feats --n=3"}, 257, "0.03"),
    ],
)
def test_a_data_directory_records_each_kind(kind, options, columns, shift):
    featkit.extract_data_dir(folder := make_data_dir(), kind, **options)
    assert_valid(folder)
    assert float((folder / "frame_shift").read_text()) == float(shift)
    front, stored = featkit.FrontEnd.from_config(folder), table_of(folder)["a-001"]
    assert stored.shape[1] == columns == int((folder / "feats_dim").read_text())
    np.testing.assert_array_equal(front("audio/a-001.wav", key="a-001"), stored)


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ("add-delta", "Did you mean add-deltas?"),
        ("add-deltas ark:- ark:-", "name no input or output"),
        ("add-deltas | splice-feats", "its own --then"),
        ("add-deltas --delta-order 1", "--delta-order=VALUE"),
        ("select-feats 0-13", "no column 13, of 13"),
        ("transform-feats [1,2]", "1 by 2 does not fit 13 columns"),
        (["subsample-feats --n=2", "select-voiced-frames"], "Put it before that."),
    ],
)
def test_a_step_that_cannot_be_is_refused_before_any_work(clips, then, cause):
    assert cause in refused(
        featkit.extract_mfcc, "wav.scp", "x.ark", then=then, error=featkit.UsageError
    )
