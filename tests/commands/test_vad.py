from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.data_dirs import assert_valid, make_data_dir, read_list
from tests.support.files import assert_same, refused, run, store, table_of, write


def test_a_frame_is_voiced_if_enough_around_it_are_above_the_threshold():
    store("f.ark", {"a": np.array([[0, 0, 9, 0, 9, 9, 0, 0, 0, 3]], "f4").T, "b": np.zeros((3, 1))})
    write("vad.conf", "--vad-energy-threshold=1.5  # and half the mean of 3\n")
    said = run("vad", "--config=vad.conf", "f.ark", "ark,t:-")
    assert said.stdout == b"a  [ 0 0 1 0 1 1 0 0 0 0 ]\nb  [ 0 0 0 ]\n"
    assert "b has no voiced frame" in said.stderr
    said = run("vad", "--vad-frames-context=1", "--omit-unvoiced-utts", "f.ark", "ark,t:-")
    assert said.stdout == b"a  [ 0 0 0 1 1 1 0 0 0 0 ]\n" and "1 unvoiced" in said.stderr


@pytest.mark.parametrize(("source", "jobs"), [("f.scp", 1), ("f.ark", 4), ("ranges.scp", 1)])
def test_parts_give_the_same_and_only_stale_ones_are_made_again(clips, source, jobs):
    featkit.extract_mfcc("wav.scp", "f.ark", "f.scp")
    write("ranges.scp", Path("f.scp").read_text().replace("\n", "[5:99]\n"))

    def made(threshold=9):
        options = {"vad_energy_threshold": threshold}
        featkit.compute_vad(source, "whole.ark", **options)
        summary = featkit.compute_vad(source, "v.JOB.ark", "v.scp", parts=2, jobs=jobs, **options)
        assert_same(table_of("v.scp"), table_of("whole.ark"))
        return summary.parts_made

    assert [made(), made(), made(8)] == [2, 0, 2]
    featkit.extract_mfcc("wav.scp", "f.ark", "f.scp", sample_scale=9000)
    Path("ranges.scp").touch()  # It is meant to follow the new archive.
    assert made(8) == 2


def test_a_data_directory_gets_its_vad_scp():
    featkit.extract_data_dir(folder := make_data_dir(), "mfcc")
    flags = "--data-dir", folder, "--feat-dir", "mfcc", "--parts", 3
    assert "part 2 of 3 made" in run("vad", *flags, "--part", 2).stderr
    assert not (folder / "vad.scp").exists()
    assert "2 of 3 parts made" in run("vad", *flags).stderr
    assert read_list(folder / "vad.scp")["a-000"] == f"{Path.cwd()}/mfcc/vad_train.1.ark:6"
    assert_valid(folder)
    featkit.compute_vad(folder / "feats.scp", "whole.ark")
    assert_same(table_of(folder / "vad.scp"), table_of("whole.ark"))
    before = (folder / "vad.scp").read_bytes()
    featkit.compute_vad(data_dir=folder, feat_dir="other")
    assert (folder / ".backup/vad.scp").read_bytes() == before


def test_bad_features_are_named_and_nothing_is_written():
    store("f.ark", {"a": np.ones((3, 2)), "b": np.full((3, 2), np.nan)})
    assert "b at byte" in refused(featkit.compute_vad, "f.ark", "vad.ark")
    assert "has no feats.scp" in refused(featkit.compute_vad, data_dir=".")
    assert featkit.compute_vad("f.ark", "v.JOB.ark", "v.scp", parts=2, skip_bad=1).skipped == 1
    assert list(table_of("v.scp")) == ["a"]


@pytest.mark.parametrize(
    ("kind", "options", "is_energy"),
    [
        ("mfcc", {"use_energy": False}, True),
        ("fbank", {"use_energy": True}, True),
        ("fbank", {}, False),
        ("mfcc", {"htk_compat": True}, False),
        ("mfcc", {"subtract_mean": True}, False),
    ],
)
def test_a_first_column_that_is_not_the_energy_is_refused(kind, options, is_energy):
    featkit.extract_data_dir(folder := make_data_dir(), kind, **options)
    step = {"then": "select-voiced-frames --vad-energy-threshold=-99"}
    calls = [
        lambda: featkit.compute_vad(data_dir=folder),
        lambda: featkit.compute_vad(folder / "feats.scp", "v.ark"),
        lambda: featkit.convert(folder, "x.ark", **step),
        lambda: featkit.extract_features("audio", "x.ark", features=kind, **step, **options),
    ]
    for call in calls:
        if is_energy:
            assert call().utterances == 12
        else:
            assert "is not the log energy" in refused(call, error=featkit.FeatkitError)
    said = run("kaldi", "compute-vad", f"scp:{folder}/feats.scp", "ark:v.ark").stderr
    assert ("is not the log energy" in said) != is_energy


def test_the_usual_threshold_is_refused_for_samples_on_another_scale(clips):
    featkit.extract_mfcc("wav.scp", "f.ark", sample_scale=1)
    assert "of 32768, not 1" in refused(featkit.compute_vad, "f.ark", "v.ark")
    # Energies are 2 ln 32768 lower, and half of that comes off with the mean.
    featkit.compute_vad("f.ark", "v.ark", vad_energy_threshold=5 - np.log(32768))
    featkit.extract_mfcc("wav.scp", "usual.ark")
    featkit.compute_vad("usual.ark", "expected.ark")
    ours, expected = (np.concatenate([*table_of(x).values()]) for x in ("v.ark", "expected.ark"))
    assert (ours == expected).mean() > 0.99 and 0.2 < expected.mean() < 0.9


def test_new_features_tell_that_the_decisions_are_stale(caplog):
    featkit.extract_data_dir(folder := make_data_dir(), "mfcc")
    featkit.compute_vad(data_dir=folder)
    featkit.extract_data_dir(folder, "mfcc")
    assert "vad.scp" not in caplog.text
    featkit.extract_data_dir(folder, "mfcc", snip_edges=False)
    assert "vad.scp is of earlier features" in caplog.text
    assert "decisions, for 50 frames" in featkit.inspect(folder)["problems"][0]["problem"]
