import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.files import assert_same, refused, run, store, table_of, write
from tests.support.kaldi import kaldi, read_ark


@pytest.fixture
def speakers(feats):
    write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in feats))
    write("spk2utt", "spk1 spk1-utt1 spk1-utt2\nspk2 spk2-utt1 spk2-utt2\n")


@pytest.mark.parametrize(
    "line",
    [
        "--compress=true --write-num-frames=ark,t:frames scp:feats.scp ark,scp:out.ark,out.scp",
        "--verbose=2 --config=copy.conf --binary=false ark,s,cs:feats.ark ark:out.ark",
        "--htk-in=true ark:htk.ark ark,t,scp:out.ark,out.scp",
        "--sphinx-in ark:sphinx.ark ark:out.ark",
    ],
)
def test_copy_feats_command_lines_give_the_same_files(feats, line):
    write("copy.conf", "--compress\n--compression_method=3\n")
    kaldi("compute-fbank-feats", "--output-format=htk", "scp:wav.scp", "ark:htk.ark")
    write("sphinx.ark", b"utt " + (26).to_bytes(4) + np.arange(26, dtype=">f4").tobytes())

    def outputs():
        return [
            Path(name).read_bytes()
            for name in ("out.ark", "out.scp", "frames")
            if os.path.exists(name)
        ]

    run("convert", *line.split())
    ours = outputs()
    kaldi("copy-feats", *line.split())
    assert ours == outputs()


@pytest.mark.parametrize("source", ["feats.scp", "feats.ark", "ark:cat feats.ark |"])
def test_keys_select_and_a_missing_one_is_bad(feats, source):
    write("keys", "spk2-utt1 any words\nspk1-utt2\nnobody\n")
    assert "keys:3: nobody is not in" in refused(featkit.convert, source, "out.ark", keys="keys")
    assert featkit.convert(source, "out.ark", keys="keys", skip_bad=1).skipped == 1
    assert_same(read_ark("out.ark"), {key: feats[key] for key in ("spk1-utt2", "spk2-utt1")})


def test_dtype_changes_and_refuses_what_it_cannot_hold(feats):
    featkit.convert("feats.ark", "half.npz", dtype="float16")
    assert_same(dict(np.load("half.npz")), {key: x.astype("f2") for key, x in feats.items()})
    featkit.convert("half.npz", "double.ark", dtype="float64")
    assert table_of("double.ark")["spk1-utt1"].dtype == np.float64
    big = store("big.ark", {"utt": np.full((1, 1), 1e6)})
    assert "too large for float16" in refused(featkit.convert, big, "a.npz", dtype="float16")


def test_an_archive_is_indexed_without_copying_it(feats):
    featkit.convert("feats.ark", "new.scp")
    assert Path("new.scp").read_text() == Path("feats.scp").read_text()
    for source in (store("a.npz", feats), "ark:cat feats.ark |"):
        assert "cannot point" in refused(featkit.convert, source, "new.scp")


def test_an_scp_follows_its_archives_when_they_move(feats):
    for folder in ("exp", "exp2"):
        os.mkdir(folder)
        shutil.copy("feats.ark", folder)
    write("old.scp", "a exp/feats.ark:10[0:9]\nb exp2/feats.ark:10\n")
    os.rename("exp", "moved")
    assert "old.scp:1: a: exp/feats.ark:10[0:9]: No such" in refused(
        featkit.convert, "old.scp", "new.scp"
    )
    log = run("convert", "--relocate", "exp/=moved", "--relocate=ex=x", "old.scp", "new.scp").stderr
    assert log.count("--relocate") == 1 and "no path in old.scp starts with ex\n" in log
    assert Path("new.scp").read_text() == "a moved/feats.ark:10[0:9]\nb exp2/feats.ark:10\n"


def test_bad_entries_are_skipped_only_as_far_as_allowed(feats):
    write("a.scp", Path("feats.scp").read_text() + "gone gone.ark:4\nstale feats.ark:99\n")
    assert "more than the 1" in refused(featkit.convert, "a.scp", "out.ark", skip_bad=1)
    assert "2 skipped" in run("convert", "--rejects=rejects", "scp,p:a.scp", "out.ark").stderr
    assert [line.split("\t")[0] for line in Path("rejects").read_text().splitlines()] == [
        "gone",
        "stale",
    ]
    assert_same(read_ark("out.ark"), feats)
    assert "input is empty" in refused(featkit.convert, write("empty.ark", ""), "out.ark")


def test_the_failure_of_a_featkit_upstream_is_passed_on(feats):
    stream = run("fbank", write("bad.scp", "utt gone.wav\n"), "-", status=1).stdout
    stream = Path("feats.ark").read_bytes() + stream
    assert (
        "wrote this stream failed"
        in run("convert", "ark,p:-", "a.npz", input=stream, status=1).stderr
    )


@pytest.mark.parametrize("arguments", [("feats.scp", "feats.ark"), ("feats.scp", "feats.scp")])
def test_an_output_that_the_input_points_into_is_refused(feats, arguments):
    assert "is also" in refused(featkit.convert, *arguments, skip_bad="all")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--dtype=float16 feats.ark a.ark", "cannot hold float16"),
        ("--dtype=int8 feats.ark a.npz", "must be one of"),
        ("--compress feats.ark a.npz", "only an archive"),
        ("--compress --compression-method=8 feats.ark a.ark", "1 to 7"),
        ("--compress feats.ark a.scp", "can change no value"),
        ("--norm-vars feats.ark a.ark", "only for --cmvn"),
        ("--relocate=a=b feats.ark a.scp", "IN is neither"),
        ("feats.ark a.npz a.scp", "cannot point into"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(feats, line, cause):
    assert cause in run("convert", *line.split(), status=2).stderr


@pytest.mark.parametrize(
    ("ours", "theirs", "applying"),
    [
        ("feats.scp ours.ark", "scp:feats.scp theirs.ark", "theirs.ark"),
        (
            "--binary=false feats.scp ours.ark",
            "--binary=false scp:feats.scp theirs.ark",
            "theirs.ark",
        ),
        ("feats.scp ark:ours.ark", "scp:feats.scp ark:theirs.ark", "ark:theirs.ark"),
        (
            "--utt2spk=ark:utt2spk feats.scp ours.ark ours.scp",
            "--spk2utt=ark:spk2utt scp:feats.scp ark:theirs.ark",
            "--utt2spk=ark:utt2spk ark:theirs.ark",
        ),
    ],
)
@pytest.mark.parametrize("norm_vars", ["--norm-vars=true", "--norm-vars=false"])
def test_cmvn_is_gathered_and_applied_as_in_kaldi(speakers, ours, theirs, applying, norm_vars):
    run("cmvn", *ours.split())
    kaldi("compute-cmvn-stats", *theirs.split())
    for mine, kaldis in zip(
        table_of("ours.ark").values(), table_of("theirs.ark").values(), strict=True
    ):
        np.testing.assert_allclose(mine, kaldis, rtol=1e-6)
    *flags, statistics = applying.split()
    run("convert", norm_vars, *flags, f"--cmvn={statistics}", "feats.scp", "out.ark")
    kaldi(
        "apply-cmvn",
        norm_vars,
        *flags,
        statistics.replace("theirs", "ours"),
        "scp:feats.scp",
        "ark:k.ark",
    )
    applied = read_ark("out.ark")
    for key, matrix in read_ark("k.ark").items():
        np.testing.assert_allclose(applied[key], matrix, atol=2e-5)


def test_statistics_are_gathered_in_float64():
    matrix = (1000 + np.random.default_rng(0).normal(0, 0.01, (50_000, 2))).astype("f4")
    featkit.compute_cmvn(store("a.ark", {"utt": matrix}), "stats")
    sums, squares = table_of("stats")["stats"][:, :2] / len(matrix)
    np.testing.assert_allclose(squares - sums**2, matrix.var(axis=0, dtype="f8"), rtol=1e-3)


def test_wenets_json_is_written_and_read_under_any_name(feats):
    featkit.compute_cmvn("feats.ark", "cmvn.json")
    fields, rows = json.loads(Path("cmvn.json").read_text()), np.concatenate(list(feats.values()))
    assert fields["frame_num"] == len(rows)
    np.testing.assert_allclose(fields["var_stat"], (rows.astype("f8") ** 2).sum(axis=0))
    featkit.convert(
        "feats.ark", "out.ark", cmvn=shutil.copy("cmvn.json", "global_cmvn"), norm_vars=True
    )
    rows = np.concatenate(list(read_ark("out.ark").values()))
    np.testing.assert_allclose([rows.mean(axis=0), rows.std(axis=0) - 1], 0, atol=1e-4)


def test_a_real_wenet_file_is_applied(feats, samples_folder):
    path = samples_folder / "wenet-global-cmvn.json"
    fields = json.loads(path.read_text())
    featkit.convert("feats.ark", "out.ark", cmvn=path)
    expected = feats["spk1-utt1"] - np.array(fields["mean_stat"]) / fields["frame_num"]
    np.testing.assert_allclose(read_ark("out.ark")["spk1-utt1"], expected, atol=1e-5)


def test_a_matrix_that_would_spoil_statistics_or_has_no_statistics_is_bad(speakers, feats):
    for matrix, cause in [(np.full((1, 80), np.nan), "NaN"), (np.ones((1, 3)), "3 columns")]:
        assert cause in refused(
            featkit.compute_cmvn, store("a.ark", feats | {"odd": matrix}), "stats"
        )
    assert "it has no speaker in utt2spk" in refused(
        featkit.compute_cmvn, "a.ark", "stats", utt2spk="utt2spk"
    )
    assert "spk2utt" in refused(featkit.compute_cmvn, "feats.ark", "stats", utt2spk="spk2utt")
    featkit.compute_cmvn("feats.ark", "cmvn.ark", utt2spk="utt2spk")
    assert "give --utt2spk" in refused(featkit.convert, "feats.ark", "out.ark", cmvn="cmvn.ark")
    assert "never have" in refused(featkit.convert, "feats.ark", "out.ark", cmvn="feats.ark")


def test_global_statistics_go_through_a_pipe_or_an_npy_but_in_no_table(feats):
    piped = run("cmvn", "feats.ark", "-").stdout
    run("cmvn", "feats.ark", "stats.npy")
    applied = run("convert", "--cmvn=-", "feats.ark", "-", input=piped).stdout
    assert applied == run("convert", "--cmvn=stats.npy", "feats.ark", "-").stdout
    assert np.load("stats.npy").shape == (2, 81)
    assert "no key" in run("cmvn", "feats.ark", "stats.pkl", status=2).stderr


def test_an_archive_with_an_offset_is_an_input(feats):
    featkit.convert("feats.ark:10[0:9]", "part.npy")
    np.testing.assert_array_equal(np.load("part.npy"), feats["spk1-utt1"][:10])


def test_htks_frame_period_is_kept_and_believed(clips):
    featkit.extract_fbank("wav.scp", "htk:first", frame_shift=20)
    featkit.convert("first", "htk:second")
    assert Path("second/spk1-utt1.htk").read_bytes() == Path("first/spk1-utt1.htk").read_bytes()
    assert featkit.inspect("second")["frame_rate"] == 50
    write("segments", "a spk1-utt1 0 1\n")
    assert featkit.slice_features("second", "segments", "a.npz").frames == 49
    Path("second/.featkit-info").unlink()  # As if HTK had written it, with no word of the edges.
    assert "--frame-shift" in refused(featkit.slice_features, "second", "segments", "a.npz")


@pytest.mark.parametrize("jobs", [1, 2, 8])
def test_keys_that_a_stream_lacks_are_rejected_after_its_bad_ones(jobs):
    store("in.ark", {"a": np.ones((2, 2), "f4"), "huge": np.full((2, 2), 1e9, "f4")})
    write("keys", "absent\na\nhuge\n")
    flags = {"keys": "keys", "skip_bad": 2, "rejects": "rejects", "allow_commands": True}
    featkit.convert("ark:cat in.ark |", "out.npz", dtype="float16", jobs=jobs, **flags)
    rejected = [line.split()[0] for line in Path("rejects").read_text().splitlines()]
    assert rejected == ["huge", "absent"]
