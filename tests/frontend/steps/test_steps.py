"""A step gives the same wherever it is named. tests/commands/kaldi compares each with Kaldi's."""

import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import featkit
from featkit._frontend.steps.base import SteppedRows
from featkit._frontend.steps.parsing import parse_steps
from tests.support.backends import need
from tests.support.data_dirs import assert_valid, make_data_dir
from tests.support.files import assert_same, refused, run, store, table_of, wav_bytes, write
from tests.support.kaldi import kaldi, ours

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
    name, *words = shlex.split(step)
    if name == "select-voiced-frames":
        ours("compute-vad", *words, "ark:plain.ark", "ark:vad.ark")
        ours(name, "ark:plain.ark", "ark:vad.ark", "ark:program.ark")
    else:
        ours(name, *words, "ark:plain.ark", "ark:program.ark")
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
    own = parse_steps([step])[0].step.for_utterance("key", rows)
    expected, long = own.whole(rows.copy()), SteppedRows(own, rows, blocks)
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
    "options", [{"then": SPEAKER, "use_energy": True}, {"with_pitch": True}, {"features": "pitch"}]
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


def test_select_voiced_frames_without_a_table_decides_before_any_step(clips):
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


def test_a_table_from_a_pipe_is_known_by_its_contents_and_is_never_recorded(clips):
    def made(scale):
        store("t.ark", {key: np.eye(13, dtype="f4") * scale for key in clips})
        step = "transform-feats 'ark:cat t.ark; rm t.ark |'"
        return featkit.extract_mfcc("wav.scp", "JOB.ark", then=step, parts=2, jobs=1).parts_made

    assert [made(1), made(1), made(2)] == [2, 0, 2]
    store("t.ark", {"a-000": np.eye(80, dtype="f4")})
    then, error = "transform-feats 'ark:cat t.ark |'", featkit.UsageError
    assert "from a pipe" in refused(
        featkit.extract_data_dir, make_data_dir(), then=then, error=error
    )


def test_a_record_finds_its_table_from_any_folder_and_a_pickle_refuses_a_changed_one(monkeypatch):
    table = {speaker: np.eye(13, dtype="f4") for speaker in "abc"}
    store("t.ark", table)
    folder, here = make_data_dir().resolve(), Path.cwd()
    featkit.extract_data_dir(
        folder, "mfcc", then="transform-feats --utt2spk=data/train/utt2spk t.ark"
    )
    assert not featkit.extract_data_dir(folder, "mfcc", config=folder / "conf/mfcc.conf").parts_made
    monkeypatch.chdir("audio")
    pickled = pickle.dumps(front := featkit.FrontEnd.from_config(folder))
    assert pickle.loads(pickled) == front
    store(here / "t.ark", table | {"c": 2 * table["c"]})
    assert "has changed" in refused(pickle.loads, pickled)


def test_convert_takes_steps_from_a_config_and_decides_before_its_own_cmvn(clips):
    featkit.extract_mfcc("wav.scp", "f.ark")
    featkit.compute_cmvn("f.ark", "stats")
    voiced = "select-voiced-frames --vad-energy-threshold=9"
    write("steps.conf", f"--then=apply-cmvn stats\n--then={voiced}\n")
    run("convert", "--config=steps.conf", "f.ark", "first.ark")
    featkit.convert("f.ark", "second.ark", cmvn="stats", then=voiced)
    assert_same(table_of("second.ark"), table_of("first.ark"))


def test_voiced_frames_are_not_taken_for_the_audios_times():
    featkit.extract_data_dir(folder := make_data_dir(), "mfcc", then=SPEAKER)
    write("segments", "x a-000 0 0.1\n")
    assert "only the voiced" in refused(featkit.slice_features, folder, "segments", "x.ark")
    options = {"then": SPEAKER, "write_cuts": "x.jsonl", "error": featkit.UsageError}
    assert "only the voiced" in refused(featkit.extract_mfcc, "audio", "x.ark", **options)


def test_global_cmvn_comes_after_the_steps(clips, voice):
    featkit.compute_cmvn("wav.scp", "stats", features="mfcc", then="add-deltas")
    featkit.extract_mfcc("wav.scp", "x.ark", then="add-deltas", global_cmvn="stats")
    rows = np.concatenate(list(table_of("x.ark").values()))
    np.testing.assert_allclose([rows.mean(0), rows.std(0) - 1], np.zeros((2, 39)), atol=1e-4)


def test_a_long_stored_matrix_goes_through_steps_vad_and_pasting():
    rows = np.random.default_rng(0).normal(10, 3, (2**18 + 9, 8)).astype("f4")
    store("f.ark", {"long": rows})
    loud = rows[:, 0] > np.float32(5 + rows[:, 0].mean(dtype="f8") / 2)
    featkit.compute_vad("f.ark", "vad.ark")
    assert_same(table_of("vad.ark"), {"long": loud})
    featkit.convert("f.ark", "x.ark", then=["select-feats 7-0", "select-voiced-frames vad.ark"])
    assert_same(table_of("x.ark"), {"long": rows[loud, ::-1]})
    ours("paste-feats", "ark:f.ark", "ark:cat f.ark |", "ark:x.ark")
    assert_same(table_of("x.ark"), {"long": np.hstack([rows, rows])})


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("logmel_spectrogram.conf", "--dither=0", "fbank"),
        ("no_pitch.conf", "--num-mel-bins=40", "fbank"),
        ("mfcc_not_plp.conf", "--num-ceps=13", "mfcc"),
        ("plp.conf", "--num-ceps=13", "plp"),
        ("x.conf", "--lpc-order=14", "plp"),
        ("pitch.conf", "--sample-frequency=8000", "pitch"),
    ],
)
def test_a_config_tells_its_kind_by_its_options_or_its_whole_name(name, text, kind):
    assert f": {kind}," in repr(featkit.FrontEnd.from_config(write(name, text)))


@pytest.mark.parametrize("own", ["cmvn.scp", "global_cmvn.stats", "data/cmvn_mfcc_train.ark"])
def test_a_data_directory_is_not_normalised_by_statistics_that_the_run_replaces(own):
    featkit.extract_data_dir(folder := make_data_dir(), "mfcc")
    speakers = "" if "global" in own else f"--utt2spk={folder}/utt2spk"
    then = f"apply-cmvn {speakers} {folder}/{own}"
    assert "is also" in refused(featkit.extract_data_dir, folder, "mfcc", then=then)


@pytest.mark.parametrize("step", ["transform-feats [1e99,1]", "apply-cmvn [1e99,0,1;0,0,0]"])
def test_numbers_beyond_float32_are_refused(step):
    assert step.split()[1] in refused(two_columns, step)


def test_a_stored_front_end_with_a_colon_in_its_columns_keeps_its_meaning(voice):
    stored = pickle.dumps(featkit.FrontEnd(then="select-feats 2-5,9"))
    assert stored.count(b"2-5,9") == 1
    front = pickle.loads(stored.replace(b"2-5,9", b"2:5,9"))
    np.testing.assert_array_equal(front(voice), featkit.fbank(voice)[:, [2, 3, 4, 5, 9]])


def test_a_table_needs_the_calls_key(voice):
    store("t.ark", {"a": np.eye(2, dtype="f4")})
    assert "key=" in refused(two_columns("transform-feats t.ark"), voice, error=featkit.UsageError)


def test_one_transform_for_all_needs_and_records_no_speakers():
    write("lda.mat", "[ 1 2\n 3 4 ]\n")
    front = two_columns("transform-feats --utt2spk=ark:utt2spk lda.mat")
    assert front.config() == two_columns("transform-feats [1,2;3,4]").config()


def test_a_record_drops_the_permissive_flag_of_a_steps_table():
    store("t.ark", {"a": np.eye(2, dtype="f4")})
    configs = {two_columns(f"transform-feats {x}:t.ark").config() for x in ("ark", "p,ark,s")}
    assert len(configs) == 1


@pytest.fixture
def gaps(clips):
    """Tables for each step that lack the first utterance, or its speaker."""
    featkit.extract_mfcc("wav.scp", "f.ark", "f.scp")
    rest = dict(list(table_of("f.ark").items())[1:])
    featkit.compute_cmvn(store("rest.ark", rest), "ark:stats.ark")
    store("t.ark", {key: 2 * np.eye(13, dtype="f4") for key in rest}, "t.scp")
    store("vad.ark", {key: np.arange(len(x), dtype="f4") % 2 for key, x in rest.items()})
    write("utt2spk", "".join(f"{key} {key}\n" for key in clips))


@pytest.mark.parametrize(
    "step",
    [
        "apply-cmvn ark{}:stats.ark",
        "apply-cmvn --utt2spk=ark{}:utt2spk ark:stats.ark",
        "transform-feats scp{}:t.scp",
        "select-voiced-frames ark{}:vad.ark",
    ],
)
def test_the_permissive_flag_on_a_steps_table_leaves_out_what_kaldi_does(gaps, step):
    name, *words = step.format(",p").split()
    arguments = ["ark:f.ark", *words] if "voiced" in name else [*words, "ark:f.ark"]
    kaldi(name, *arguments, "ark:theirs.ark")
    expected = table_of("theirs.ark")
    jobs = [
        (featkit.convert, "f.ark", "x.ark", {}),
        (featkit.extract_mfcc, "wav.scp", "x.ark", {}),
        (featkit.extract_mfcc, "wav.scp", "x.JOB.ark", {"parts": 2}),
    ]
    for job, *names, more in jobs:
        for flags, limit in (("", None), (",p,np", None), (",p", 0)):
            options = {"then": step.format(flags), "skip_bad": limit, **more}
            with pytest.raises(featkit.DataError, match="nothing for spk1-utt1"):
                job(*names, "x.scp", **options)
    assert not Path("x.scp").exists()
    for job, *names, more in jobs:
        assert job(*names, "x.scp", then=step.format(",p"), **more).skipped == 1
        made = table_of("x.scp")
        assert list(made) == list(expected)
        for key, matrix in made.items():
            np.testing.assert_allclose(matrix, expected[key], atol=1e-4)


def test_the_permissive_flag_works_on_any_table_of_any_job(gaps):
    options = {"features": "mfcc", "then": "apply-cmvn ark,p:stats.ark"}
    assert featkit.pack("wav.scp", "pack", **options).skipped == 1
    assert featkit.compute_cmvn("wav.scp", "global", **options).skipped == 1
    assert featkit.convert("f.ark", "x.ark", cmvn="ark,p:stats.ark").skipped == 1


def test_steps_on_arrays_import_neither_torch_nor_once_cached_the_code_generator():
    """Each step's module has its torch form and its kernel's source too."""
    need("torch")
    code = f"""if True:
        import sys, numpy as np, featkit
        options = dict(sample_frequency=16000, allow_upsample=True, dynamic_range=8)
        options |= dict(subtract_mean=True, with_pitch=True)
        for step in {STREAMING!r}:
            front = featkit.FrontEnd(then=["select-feats 0,1", step], **options)
            front(np.zeros(8000, np.float32), 8000)
        print(*(name for name in ("torch", "featkit._jit.program") if sys.modules.get(name)))
    """
    command = [sys.executable, "-c", code]
    assert "torch" not in subprocess.check_output(command, text=True)
    assert subprocess.check_output(command, text=True).split() == []
