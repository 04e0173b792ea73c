"""A table that featkit writes to files remembers how it was made."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit.training import FeatureDataset
from tests.support.data_dirs import make_data_dir, read_list, with_kaldi_scripts
from tests.support.files import (
    ROOT,
    assert_same,
    refused,
    run,
    store,
    table_of,
    wav_bytes,
    write,
)
from tests.support.kaldi import kaldi

HIFIGAN_RATE = 22050 / 256
FIRST, STOP = round(1 * HIFIGAN_RATE), round(3 * HIFIGAN_RATE)  # of the segment from 1 to 3 s
SECONDS = {"a": 6, "b": 4}


@pytest.fixture(autouse=True)
def _corpus(voice):
    for key, seconds in SECONDS.items():
        write(f"{key}.wav", wav_bytes(np.resize(voice, 16000 * seconds)))
    write("wav.scp", "a a.wav\nb b.wav\n")
    write("segments", "s a 1 3\n")


def made(preset, output="f.ark", index="f.scp", **options):
    featkit.extract_fbank("wav.scp", output, index, preset=preset, **options)
    return table_of(index or output)


def sliced(source, segments="segments", **options):
    featkit.slice_features(source, segments, "slices.ark", **options)
    return table_of("slices.ark")


# Each way to write a table, and the names by which it is read.
TABLES = {
    "archive": ({}, ["f.ark", "ark:f.ark", "f.scp", "scp:cat f.scp |"]),
    "text": ({"output": "ark,t:f.txt"}, ["f.txt", "f.scp"]),
    "compressed": ({"compress": True}, ["f.scp"]),
    "folder": ({"output": "npy:f"}, ["f", "f/", "npy:f", "f.scp"]),
    "npz": ({"output": "f.npz", "index": None}, ["f.npz"]),
    "pickle": ({"output": "f.pkl", "index": None}, ["f.pkl"]),
    "parts": ({"output": "f.JOB.ark", "parts": 2}, ["f.scp", "f.1.ark"]),
}


@pytest.mark.parametrize("table", TABLES)
def test_slice_cuts_at_the_front_ends_own_times(table):
    options, names = TABLES[table]
    whole = made("hifigan", **options)["a"]
    for name in names:
        np.testing.assert_array_equal(sliced(name)["s"], whole[FIRST:STOP], name)


@pytest.mark.parametrize("table", TABLES)
def test_padding_is_not_cut_out_as_speech(table):
    options, names = TABLES[table]
    whole = made("whisper", **options)["a"]
    write("to-the-end", "s a 5 -1\nt a 5 6.2\n")
    write("beyond", "s a 5 20\n")
    for name in names:
        assert_same(sliced(name, "to-the-end"), dict.fromkeys("st", whole[500:600]))
        message = refused(featkit.slice_features, name, "beyond", "o.ark")
        assert "600 frames, or 6.00 s, before its padding" in message


def test_a_copy_of_a_folder_keeps_the_record_that_it_needs():
    whole = made("hifigan", "npy:f")["a"]
    shutil.copytree("f", "elsewhere/copy")
    np.testing.assert_array_equal(sliced("elsewhere/copy")["s"], whole[FIRST:STOP])
    made("featkit", "npy:f")
    assert sorted(os.listdir("f")) == ["a.npy", "b.npy"]
    assert featkit.inspect("f")["front_end"]["preset"] == "featkit"
    made("hifigan", "npy:f")
    assert not os.path.exists(".f.featkit-info")


def test_no_step_of_publishing_shows_new_data_without_its_record(monkeypatch):
    def replace(old, new, real=os.replace):
        real(old, new)
        assert os.path.exists(".f.npz.featkit-info")

    made("hifigan")  # Compiling a kernel replaces files too.
    monkeypatch.setattr(os, "replace", replace)
    made("hifigan", "f.npz", None)


def test_front_ends_whose_columns_mean_different_things_are_not_pooled():
    featkit.extract_fbank("a.wav", "a.ark", "a.scp")

    def joined(**options):
        featkit.extract_fbank("b.wav", "b.ark", "b.scp", **options)
        return write("both.scp", Path("a.scp").read_text() + Path("b.scp").read_text())

    assert len(FeatureDataset(joined(dither=1, vtln_warp=0.9, channel=0))) == 2
    for call in (featkit.compute_cmvn, featkit.pack, lambda source, _: FeatureDataset(source)):
        assert "different front ends" in refused(call, joined(preset="hifigan"), "out")
    assert "different front ends" in featkit.inspect("both.scp")["problems"][0]["problem"]
    featkit.convert("both.scp", "both.ark")  # as the hint says
    assert len(FeatureDataset("both.ark")) == 2


def test_single_files_links_ranges_and_renamed_keys_lead_to_the_record():
    for key in SECONDS:
        os.makedirs("single", exist_ok=True)
        featkit.extract_fbank(f"{key}.wav", f"single/{key}.npy", preset="whisper")
    made("whisper")
    os.symlink("f.ark", "link.ark")
    places = read_list("f.scp")
    write("swapped.scp", f"a {places['b']}\n")
    write("ranges.scp", f"a {places['a']}[100:2999]\n")
    write("all", "s a 0 -1\n")
    frames = {"single": 600, "single/a.npy": 600, "link.ark": 600}
    for name, count in (frames | {"swapped.scp": 400, "ranges.scp": 500}).items():
        assert len(sliced(name, "all")["s"]) == count, name


def test_each_entry_of_a_mixed_table_has_its_own_times(voice):
    """At 22,050 Hz a shift of 10 ms is 220 samples, which is 14 frames more in a minute."""
    for key, rate in (("a", 16000), ("b", 22050)):
        write(f"{key}.wav", wav_bytes(np.resize(voice, 60 * rate), rate))
    table = made("featkit")
    featkit.extract_fbank("a.wav", "h.ark", "h.scp", preset="hifigan")
    store("foreign.ark", {"d": table["a"]}, "foreign.scp")
    others = "c" + Path("h.scp").read_text()[1:] + Path("foreign.scp").read_text()
    write("all.scp", others + Path("f.scp").read_text())
    write("late", "".join(f"{key} {key} 50 -1\n" for key in "abcd"))
    featkit.convert("all.scp", "copy.npz")
    for name in ("all.scp", "copy.npz"):
        whole, cut = table_of(name), sliced(name, "late")
        starts = {key: len(whole[key]) - len(cut[key]) for key in cut}
        assert starts == {"a": 5000, "b": round(50 * 22050 / 220), "c": 4307, "d": 5000}


def test_the_record_goes_through_convert_slice_and_kaldis_programs():
    whole = made("hifigan")["a"]
    featkit.convert("f.scp", "copy.npz")
    run("kaldi", "copy-feats", "scp:f.scp", "ark:kaldi.ark")
    run("kaldi", "add-deltas", "scp:f.scp", "ark:deltas.ark")
    run("kaldi", "paste-feats", "scp:f.scp", "scp:f.scp", "ark:pasted.ark")
    featkit.slice_features("f.scp", write("all", "a a 0 -1\n"), "again.ark")
    for name in ("copy.npz", "kaldi.ark", "deltas.ark", "pasted.ark", "again.ark"):
        np.testing.assert_array_equal(sliced(name)["s"][:, :80], whole[FIRST:STOP], name)
    run("kaldi", "extract-feature-segments", "scp:f.scp", "segments", "ark:cut.ark")
    np.testing.assert_array_equal(table_of("cut.ark")["s"], whole[FIRST:STOP])

    made("whisper")
    featkit.convert("f.scp", "third.ark", then="subsample-feats --n=3", write_utt2dur="utt2dur")
    assert len(sliced("third.ark", "all")["a"]) == 200
    assert {k: float(x) for k, x in read_list("utt2dur").items()} == {"a": 6, "b": 4.02}


def test_frames_that_vad_has_thinned_are_not_cut_by_time():
    featkit.extract_mfcc("wav.scp", "m.ark")
    featkit.convert("m.ark", "voiced.ark", then="select-voiced-frames")
    assert "only the voiced" in refused(featkit.slice_features, "voiced.ark", "segments", "o.ark")
    assert len(sliced("voiced.ark", frame_rate=100)["s"]) == 198


def test_inspect_gives_the_audios_own_lengths_and_names_the_front_end():
    made("hifigan")
    report = featkit.inspect("f.scp")
    assert report["frame_rate"] == pytest.approx(HIFIGAN_RATE)
    assert report["hours"] * 3600 == pytest.approx(10, abs=0.03)
    made("whisper")
    featkit.convert("f.scp", "d.ark", then="add-deltas")
    report = featkit.inspect("d.ark")
    assert report["seconds"] == {"min": 4, "median": 5, "max": 6}
    assert (report["frames"], report["padding_frames"]) == (6000, 5000)
    assert b"fbank, preset whisper; then add-deltas" in run("inspect", "d.ark").stdout
    config = write("f.conf", featkit.inspect("f.ark")["front_end"]["config"])
    assert featkit.FrontEnd.from_config(config) == featkit.FrontEnd("whisper")


@pytest.mark.parametrize(("preset", "rows"), [("whisper", (600, 400)), ("ast", (598, 398))])
def test_padding_does_not_count_in_statistics(preset, rows):
    table = made(preset)
    speech = np.concatenate([x[:n] for x, n in zip(table.values(), rows, strict=True)], dtype="f8")
    expected = [[*speech.sum(axis=0), len(speech)], [*(speech**2).sum(axis=0), 0]]
    assert featkit.compute_cmvn("f.scp", "stored").frames == sum(rows)
    featkit.compute_cmvn("wav.scp", "computed", preset=preset)
    os.mkdir("data")
    shutil.copy("wav.scp", "data")
    write("data/utt2spk", "a s\nb s\n")
    featkit.extract_data_dir("data", preset=preset)
    featkit.pack("f.scp", "pack")
    featkit.compute_cmvn("pack", "packed")
    for name in ("stored", "computed", "packed", "data/global_cmvn.stats", "data/cmvn.scp"):
        [statistics] = table_of(name).values()
        np.testing.assert_allclose(statistics, expected, rtol=1e-9, err_msg=name)


def test_the_padding_of_a_long_utterance_does_not_count_either():
    os.mkdir("data")
    write("data/wav.scp", "a a.wav\n")
    write("data/utt2spk", "a s\n")
    featkit.extract_data_dir("data", pad_to=600)
    [statistics], speech = table_of("data/cmvn.scp").values(), table_of("data")["a"][:598]
    np.testing.assert_allclose(statistics[0], [*speech.sum(axis=0, dtype="f8"), 598], rtol=1e-9)


def test_padding_is_unvoiced_and_moves_no_threshold():
    featkit.extract_mfcc("wav.scp", "plain.ark")
    featkit.extract_mfcc("wav.scp", "padded.ark", pad_to=30)
    featkit.compute_vad("plain.ark", "expected.ark")
    featkit.compute_vad("padded.ark", "whole.ark")
    featkit.compute_vad("padded.ark", "v.JOB.ark", "v.scp", parts=2)
    expected = {key: np.pad(x, (0, 2998 - len(x))) for key, x in table_of("expected.ark").items()}
    assert_same(table_of("whole.ark"), expected)
    assert_same(table_of("v.scp"), expected)


def test_packs_and_datasets_know_the_front_end_of_a_plain_table():
    whole = made("hifigan")["a"]
    featkit.pack("f.scp", "pack")
    assert featkit.FrontEnd.from_config("pack") == featkit.FrontEnd("hifigan")
    os.rename("pack", "moved")
    np.testing.assert_array_equal(sliced("moved")["s"], whole[FIRST:STOP])
    assert [x["key"] for x in FeatureDataset("f.scp", min_duration=5.5)] == ["a"]
    write("captions", "a\t1\t3\tsome words\n")
    [item] = FeatureDataset("f.ark", captions="captions")
    np.testing.assert_array_equal(item["feats"], whole[int(HIFIGAN_RATE) : STOP])

    made("espnet", "e.ark", "e.scp")
    assert "different front ends" in refused(FeatureDataset, ["f.scp", "e.scp"])
    assert "records another" in refused(
        featkit.pack, "f.scp", "p", preset="espnet", error=featkit.UsageError
    )
    made("whisper")
    assert [x["key"] for x in FeatureDataset("f.scp", max_duration=5)] == ["b"]


def test_the_record_is_ignored_once_another_program_replaces_the_table(caplog):
    made("hifigan")
    store("other.ark", other := {"a": np.arange(600 * 80, dtype="f4").reshape(600, 80)})
    shutil.copy("other.ark", "f.ark")
    np.testing.assert_array_equal(sliced("f.ark")["s"], other["a"][100:298])
    assert "f.ark has changed since featkit wrote it" in caplog.text
    store("f.ark", other, "f.scp")
    assert not [*Path().glob(".f.*")]


def test_a_damaged_record_stops_only_what_needs_it():
    table = made("hifigan")
    record = Path(".f.ark.featkit-info")
    write(record, record.read_bytes().replace(b"0.0116", b"0.0100"))
    assert_same(table_of("f.scp"), table)
    assert "is damaged" in refused(featkit.slice_features, "f.scp", "segments", "o.ark")
    made("hifigan")
    assert len(sliced("f.scp")["s"]) == STOP - FIRST


def test_kaldi_reads_the_table_as_if_there_were_no_record():
    table = made("whisper")
    kaldi("copy-feats", "scp:f.scp", "ark:theirs.ark")
    assert Path("theirs.ark").read_bytes() == Path("f.ark").read_bytes()
    assert_same(table_of("theirs.ark"), table)


def test_a_record_of_version_1_opens():
    shutil.copytree(ROOT / "tests/data/table-record-v1", "old")
    report = featkit.inspect("old/feats.ark")
    assert (report["frame_rate"], report["seconds"]["min"], report["frames"]) == (50, 0.1, 20)
    assert report["front_end"]["is_padded"] and report["front_end"]["features"] == "fbank"
    config = write("f.conf", report["front_end"]["config"])
    assert featkit.FrontEnd.from_config(config).columns == 4


def test_a_finished_part_without_a_record_gets_one():
    made("whisper", "f.JOB.ark", parts=2)
    os.remove(".f.1.ark.featkit-info")
    summary = featkit.extract_fbank("wav.scp", "f.JOB.ark", "f.scp", preset="whisper", parts=2)
    assert summary.parts_made == 0 and featkit.inspect("f.scp")["padding_frames"] == 5000


def test_padding_that_nothing_records_is_not_taken_for_speech():
    featkit.extract_data_dir(folder := make_data_dir(recordings=3), preset="whisper")
    for record in folder.rglob("*.featkit-info"):
        record.unlink()
    assert "are padded" in refused(featkit.compute_cmvn, folder, "stats")
    featkit.extract_data_dir(folder, preset="whisper")  # as the hint says
    featkit.compute_cmvn(folder, "stats")
    assert featkit.load("stats")[0, -1] == 50 + 51 + 52


# Copies of an index


def remade(folder, **options):
    time.sleep(0.02)  # Files may be stamped by a coarse clock.
    featkit.extract_data_dir(folder, **options)


def assert_out_of_date(source):
    for function, *outputs in [(featkit.convert, "o.ark"), (FeatureDataset,), (table_of,)]:
        assert "made again with other options" in refused(function, source, *outputs)
    assert b"No problems" not in run("inspect", source, status=1).stdout


def test_a_copied_data_directory_is_refused_once_its_archives_have_other_options():
    featkit.extract_data_dir(folder := make_data_dir())
    expected = table_of(folder)
    shutil.copytree(folder, "copy", ignore=shutil.ignore_patterns("data"))
    write("subset.scp", "".join(Path("copy/feats.scp").read_text().splitlines(True)[:3]))
    shutil.rmtree(folder / "data/.featkit")
    remade(folder)  # The same options give the same features.
    assert_same(table_of("copy"), expected)

    remade(folder, window_type="hamming")
    assert Path("copy/feats.scp").read_text() == (folder / "feats.scp").read_text()
    shutil.copytree("copy", "later copy", copy_function=shutil.copy)
    for source in ("copy", "later copy", "subset.scp"):
        assert_out_of_date(source)
    assert featkit.inspect(folder)["problems"] == []

    remade(folder)
    assert_same(table_of("copy"), expected)
    assert len(table_of("subset.scp")) == 3


def test_the_hint_for_an_index_that_is_out_of_date_works():
    made("featkit")
    shutil.copy("f.scp", "copy.scp")
    shutil.copy(".f.scp.featkit-info", ".copy.scp.featkit-info")
    table = made("featkit", window_type="hamming")
    assert "and remove .copy.scp.featkit-info" in refused(table_of, "copy.scp")
    shutil.copy("f.scp", "copy.scp")
    os.remove(".copy.scp.featkit-info")
    assert_same(table_of("copy.scp"), table)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_subset_is_refused_only_if_the_values_have_changed(has_record):
    for options, is_changed in ({"allow_downsample": True}, False), ({"low_freq": 40}, True):
        table = made("featkit")
        write("subset.scp", Path("f.scp").read_text().splitlines(True)[0])
        if not has_record:
            os.remove(".f.ark.featkit-info")
        time.sleep(0.02)
        made("featkit", **options)
        if is_changed:
            assert_out_of_date("subset.scp")
        else:
            assert_same(table_of("subset.scp"), {"a": table["a"]})


def test_a_copy_by_kaldis_script_is_refused_too():
    featkit.extract_data_dir(folder := make_data_dir())
    with_kaldi_scripts(
        "utils/copy_data_dir.sh --utt-prefix x- --spk-prefix x- data/train data/copy"
    )
    assert len(table_of("data/copy")) == 12
    remade(folder, window_type="hamming")
    assert_out_of_date("data/copy")
    featkit.extract_data_dir("data/copy")  # as the hint says
    assert featkit.inspect("data/copy")["problems"] == []


@pytest.mark.parametrize("output", ["f.ark", "npy:f"])
def test_an_index_that_a_later_run_did_not_name_is_refused_too(output):
    table = made("featkit", output)
    shutil.copytree(".", "kept", ignore=shutil.ignore_patterns("*.wav"))
    made("featkit", output, None, window_type="hamming")
    assert_out_of_date("f.scp")
    name = output.removeprefix("npy:")
    featkit.convert("f.scp", "saved.ark", relocate={name: f"kept/{name}"})
    assert_same(table_of("saved.ark"), table)
