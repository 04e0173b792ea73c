import itertools
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.data_dirs import make_data_dir
from tests.support.files import refused, run, store, table_of, write
from tests.support.long import long_matrix


@pytest.mark.parametrize("output", [["out"], ["ark:out"], ["out", "--utt2spk=utt2spk"]], ids=str)
def test_statistics_are_the_same_to_the_byte_for_any_number_of_jobs(output):
    rows = long_matrix(40_000)
    table = {f"u{i:03d}": rows[50 * i :][: 200 + i] * (1 + i % 7) for i in range(150)}
    store("in.ark", table := table | {"u075": rows})
    write("utt2spk", "".join(f"{key} s{i % 3}\n" for i, key in enumerate(table)))
    outputs = set()
    for jobs in (1, 2, 7):
        run("cmvn", f"--jobs={jobs}", "in.ark", *output)
        outputs.add(Path("out").read_bytes())
    assert len(outputs) == 1
    total = featkit.load("out") if output == ["out"] else sum(table_of("ark:out").values())
    frames = np.concatenate(list(table.values()), dtype="f8")
    expected = [[*frames.sum(axis=0), len(frames)], [*(frames**2).sum(axis=0), 0]]
    np.testing.assert_allclose(total, expected, rtol=1e-6)


@pytest.mark.parametrize("flags", [[], ["--preset=funasr"], ["--features=mfcc", "--num-ceps=9"]])
def test_audio_gives_the_statistics_of_its_features_and_stores_none(clips, flags):
    kind = "mfcc" if flags[1:] else "fbank"
    run(kind, *flags[kind == "mfcc" :], "wav.scp", "feats.ark")
    run("cmvn", "feats.ark", "theirs")
    before = set(Path().iterdir())
    for audio in ("wav.scp", "clips"):
        run("cmvn", *flags, audio, "ours")
        assert Path("ours").read_bytes() == Path("theirs").read_bytes()
    assert set(Path().iterdir()) - before == {Path("ours")}


def test_a_data_directory_with_a_front_end_is_its_audio_by_speaker(clips):
    make_data_dir("data")
    featkit.extract_data_dir("data", preset="espnet")
    featkit.compute_cmvn("data", "ours.ark", utt2spk="data/utt2spk", preset="espnet", low_freq=0)
    for speaker, theirs in table_of("data/cmvn.scp").items():
        np.testing.assert_allclose(featkit.load("ours.ark", speaker), theirs, rtol=1e-6)


def test_stored_features_take_no_front_end(feats):
    assert "--preset" in run("cmvn", "--preset=whisper", "feats.scp", "out", status=2).stderr


def test_espnets_and_funasrs_files_hold_what_their_readers_expect(feats):
    values = np.concatenate(list(feats.values()), dtype=np.float64)
    run("cmvn", "feats.ark", "feats_stats.npz")
    with np.load("feats_stats.npz") as stored:
        assert stored["count"] == len(values) and stored["count"].shape == ()
        np.testing.assert_allclose(stored["sum"], values.sum(axis=0))
        np.testing.assert_allclose(stored["sum_square"], (values**2).sum(axis=0))
    run("cmvn", "feats.ark", "am.mvn")
    lines = [line.split() for line in Path("am.mvn").read_text().splitlines()]
    after = {line[0]: following[3:-1] for line, following in itertools.pairwise(lines)}
    np.testing.assert_allclose(np.double(after["<AddShift>"]), -values.mean(axis=0))
    np.testing.assert_allclose(np.double(after["<Rescale>"]), 1 / values.std(axis=0))


def test_funasrs_file_is_applied_with_its_scale(feats):
    featkit.compute_cmvn("feats.ark", "am.mvn")
    for options in ({"cmvn": "am.mvn"}, {"then": "apply-cmvn am.mvn"}):
        featkit.convert("feats.ark", "out.ark", **options)
        values = np.concatenate(list(table_of("out.ark").values()), dtype=np.float64)
        np.testing.assert_allclose([values.mean(axis=0) + 1, values.std(axis=0)], 1, atol=1e-5)


@pytest.mark.parametrize("form", ["kaldi", "wenet", "espnet", "funasr"])
def test_each_format_is_read_by_its_contents(feats, form):
    run("cmvn", f"--format={form}", "feats.ark", "global_cmvn")
    featkit.convert("feats.ark", "out.ark", cmvn="global_cmvn", norm_vars=True)
    values = np.concatenate(list(table_of("out.ark").values()), dtype=np.float64)
    np.testing.assert_allclose([values.mean(axis=0) + 1, values.std(axis=0)], 1, atol=1e-5)
    if form != "kaldi":
        said = run("cmvn", f"--format={form}", "feats.ark", "ark:table", status=2).stderr
        assert "only global statistics" in said


@pytest.mark.parametrize(
    "text",
    [
        "<Nnet> <AddShift> 2 2 [ 1 2 ] </Nnet>",
        "<Nnet> <AddShift> 2 2 [ 1 2 ] <Rescale> 2 2 [ 1 ] </Nnet>",
        "<Nnet> <AddShift> 2 2 [ 1 2 ] <Rescale> 2 2 [ 1 0 ] </Nnet>",
        "<Nnet> <AddShift> 2 2 [ 1 2 ] <Rescale> 2 2 [ 1 1",
        "<Nnet> <Splice> 2 2 [ -1 0 ] <AddShift> 2 2 [ 1 2 ] <Rescale> 2 2 [ 1 1 ] </Nnet>",
        "<Nnet> <AddShift> 2 2 [ 1 2 ] <Rescale> 2 2 [ 1 1 ] <Sigmoid> 2 2 </Nnet>",
    ],
)
def test_any_other_network_is_refused(feats, text):
    message = refused(featkit.convert, "feats.ark", "out.ark", cmvn=write("am.mvn", text))
    assert "am.mvn: it is not FunASR's" in message
