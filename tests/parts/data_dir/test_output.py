"""What a run leaves in a data directory."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._io.disk import Disk
from tests.support.data_dirs import assert_valid, edit, make_data_dir, read_list, stored_bytes
from tests.support.files import assert_same, bash, refused, run, table_of, wav_bytes, write
from tests.support.kaldi import kaldi, kaldi_program, read_ark
from tests.support.tolerance import assert_cepstra_close, assert_close


@pytest.mark.parametrize("kind", ["fbank", "mfcc"])
def test_the_directory_holds_what_kaldis_pipeline_gives(kind):
    kaldi_program(f"compute-{kind}-feats")
    data = make_data_dir(segments=3)
    write(data / "spk2warp", "a 0.9\nb 1\nc 1.1\n")
    write("own.conf", "--dither=0\n--num-mel-bins=30\n")
    run(kind, "--config=own.conf", "--data-dir", data, "--feat-dir=exp/feats", "--parts=4")
    assert_valid(data)
    warps = {"a": 0.9, "b": 1, "c": 1.1}
    write("warps", "".join(f"{k} {warps[s]}\n" for k, s in read_list(data / "utt2spk").items()))
    result = bash(f"""set -eo pipefail; d={data}
        extract-segments scp:$d/wav.scp $d/segments ark:- |
          compute-{kind}-feats --vtln-map=ark:warps --config=$d/conf/{kind}.conf \
          --write-utt2dur=ark,t:utt2dur ark:- ark:kaldi.ark
        copy-feats scp:$d/feats.scp ark:ours.ark
        feat-to-len ark:kaldi.ark ark,t:lengths""")
    assert result.returncode == 0, result.stderr
    ours, theirs = read_ark("ours.ark"), read_ark("kaldi.ark")
    assert list(ours) == list(theirs) and len(ours) == 36
    for key in ours:
        (assert_close if kind == "fbank" else assert_cepstra_close)(ours[key], theirs[key])
    assert (data / "utt2dur").read_text().split() == Path("utt2dur").read_text().split()
    assert (data / "utt2num_frames").read_text().split() == Path("lengths").read_text().split()
    columns = 30 if kind == "fbank" else 13
    assert set(read_list(data / "feats_shape").values()) == {f"48,{columns}"}
    small = [(data / name).read_text() for name in ("feats_dim", "feats_type", "frame_shift")]
    assert small == [f"{columns}\n", f"{kind}\n", "0.01\n"]
    archives = {place.rpartition(":")[0] for place in read_list(data / "feats.scp").values()}
    assert archives == {f"{os.getcwd()}/exp/feats/raw_{kind}_train.{n}.ark" for n in range(1, 5)}


@pytest.mark.parametrize("compress", [False, True])
def test_the_statistics_are_kaldis_of_what_is_stored(compress):
    data = make_data_dir()
    featkit.extract_data_dir(data, compress=compress, parts=2)
    feats = f"scp:{data}/feats.scp"
    kaldi("compute-cmvn-stats", f"--spk2utt=ark:{data}/spk2utt", feats, "ark:by_speaker.ark")
    kaldi("compute-cmvn-stats", feats, "global")
    pairs = [(data / "cmvn.scp", "by_speaker.ark"), (data / "global_cmvn.stats", "global")]
    for ours, theirs in pairs:
        # Kaldi rounds each square to float32. Uncompressed values would be 1e-4 away.
        np.testing.assert_allclose(*([*table_of(x).values()] for x in (ours, theirs)), rtol=2e-7)


def test_the_bytes_do_not_depend_on_parts_or_jobs():
    data, results = make_data_dir(segments=2), []
    for parts, jobs in [(1, 1), (5, 3), (40, 9), (2, 1)]:
        featkit.extract_data_dir(data, parts=parts, jobs=jobs, dither=1, compress=True)
        results.append(stored_bytes(data))
        assert len(list(data.glob("data/raw*"))) == parts
    assert all(result == results[0] for result in results)
    featkit.extract_fbank(
        data / "wav.scp", "one.ark", segments=data / "segments", dither=1, compress=True
    )
    assert results[0]["feats.scp"] == Path("one.ark").read_bytes()


def test_the_frame_shift_is_whole_samples_over_the_rate(voice):
    data = make_data_dir(recordings=1)
    write("audio/a-000.wav", wav_bytes(voice, 22050))
    featkit.extract_data_dir(data)
    assert float((data / "frame_shift").read_text()) == 220 / 22050


def test_the_config_that_is_left_gives_the_same_features_again():
    data = make_data_dir()
    featkit.extract_data_dir(data, "mfcc", num_ceps=7, dither=2, seed=5)
    assert featkit.extract_data_dir(data, "mfcc", config=data / "conf/mfcc.conf").parts_made == 0


def test_an_older_index_and_config_are_backed_up():
    data = make_data_dir()
    (data / "conf").mkdir()
    old = {"feats.scp": "utt old.ark:4\n", "conf/fbank.conf": "--dither=0 # mine\n"}
    for name, text in old.items():
        write(data / name, text)
    for _ in range(2):
        featkit.extract_data_dir(data)
        assert {name: (data / ".backup" / Path(name).name).read_text() for name in old} == old


def test_a_config_in_the_directory_is_not_replaced_if_it_is_the_input():
    data = make_data_dir()
    (data / "conf").mkdir()
    config = write(data / "conf/fbank.conf", "--dither=0 # mine\n")
    assert "is an input" in refused(featkit.extract_data_dir, data, config=config, low_freq=40)
    featkit.extract_data_dir(data, config=config)
    assert config.read_text() == "--dither=0 # mine\n"


def test_files_that_link_to_another_directory_leave_that_one_alone():
    full = make_data_dir()
    featkit.extract_data_dir(full, feat_dir="feats")
    before = {path: path.read_bytes() for path in full.rglob("*") if path.is_file()}
    assert bash("cp -rs $PWD/data/train part && sed -i 5,12d part/utt2spk").returncode == 0
    assert featkit.extract_data_dir("part", fix_data_dir=True, frame_shift=20).utterances == 4
    assert_valid("part")
    assert before == {path: path.read_bytes() for path in before}


def test_directories_share_a_feature_folder_unless_they_share_a_name():
    folders = [make_data_dir(name, n) for name, n in [("data/train", 6), ("data/dev set", 3)]]
    for folder in folders:
        featkit.extract_data_dir(folder, feat_dir="feats, all")
    for folder in folders:
        featkit.extract_fbank(folder / "wav.scp", "plain.ark")
        assert_same(table_of(folder), read_ark("plain.ark"))
    other = make_data_dir("other/train")
    assert "has the same name" in refused(featkit.extract_data_dir, other, feat_dir="feats, all")


def test_a_moved_directory_is_only_indexed_again():
    featkit.extract_data_dir(make_data_dir())
    before = table_of("data/train")
    shutil.move("data", "moved")
    assert featkit.extract_data_dir("moved/train").parts_made == 0
    assert_same(table_of("moved/train"), before)


def test_the_skip_bad_limit_holds_for_the_whole_directory():
    data = make_data_dir()
    for key in ("a-000", "b-005", "c-011"):  # one in each part
        write(f"audio/{key}.wav", Path(f"audio/{key}.wav").read_bytes()[:999])
    for part in (1, 2, 3):
        assert featkit.extract_data_dir(data, parts=3, part=part, skip_bad="20%").skipped == 1
    with pytest.raises(featkit.DataError, match=r"(?s)3 problems.*more than the 2"):
        featkit.extract_data_dir(data, skip_bad="20%")
    assert not (data / "feats.scp").exists()
    lists = {name: (data / name).read_bytes() for name in ("wav.scp", "utt2spk", "text")}
    said = run("fbank", "--data-dir", data, "--skip-bad=25%", "--rejects=rejects").stderr
    assert "9 utterances" in said and "3 skipped" in said and "--fix-data-dir" in said
    assert [line.split("\t")[0] for line in Path("rejects").read_text().splitlines()] == [
        *("a-000", "b-005", "c-011")
    ]
    assert lists == {name: (data / name).read_bytes() for name in lists}


def test_fixing_sorts_tidies_and_trims_every_list_and_keeps_the_old_ones():
    data = make_data_dir(segments=2)
    write(data / "spk2gender", "c m\r\nb f\r\na f\r\nz m\r\n")
    write(data / "reco2dur", "".join(f"{key} 1\n" for key in read_list(data / "wav.scp")))
    edit(data / "text", "b-004-01 SOME WORDS\n", "\nghost BOO\nghost BOO\n")
    edit(data / "utt2spk", "a-001-00 a\n", "a-999-00 a\n")
    edit(data / "wav.scp", "a-002 audio/a-002.wav\n", "")
    for number in range(8, 12):  # all of one speaker
        os.remove(f"audio/c-{number:03d}.wav")
    before = {path.name: path.read_bytes() for path in data.iterdir()}
    message = refused(featkit.extract_data_dir, data, skip_bad=8)
    assert all(word in message for word in ("a-001-00", "a-999-00", "a-002-01", "--fix-data-dir"))

    summary = featkit.extract_data_dir(data, fix_data_dir=True, skip_bad=8, rejects="rejects")
    assert (summary.utterances, summary.skipped, summary.trimmed, summary.filtered) == (12, 8, 5, 0)
    assert len(Path("rejects").read_text().splitlines()) == 13
    assert_valid(data)
    assert {name: (data / ".backup" / name).read_bytes() for name in before} == before
    assert featkit.load(data / "global_cmvn.stats")[0, -1] == 12 * 48
    assert featkit.extract_data_dir(data).lists_to_fix == ()


def test_unsorted_lists_give_sorted_outputs_and_are_named_in_the_summary():
    data = make_data_dir()
    write(data / "wav.scp", "\n".join((data / "wav.scp").read_text().splitlines()[::-1]) + "\n")
    edit(data / "text", " SOME ", "\tSOME  ")  # Kaldi does not mind these.
    assert featkit.extract_data_dir(data).lists_to_fix == ("wav.scp",)
    assert list(read_list(data / "feats.scp")) == list(read_list(data / "utt2spk"))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--data-dir nowhere", 1, "no data directory nowhere"),
        ("--data-dir audio", 1, "has no wav.scp"),
        ("--data-dir=", 2, "empty name"),
        ("--data-dir data/train --part 1", 2, "needs --parts"),
        ("--data-dir data/train --parts 2 --part 0", 2, "count from 1"),
        ("--data-dir data/train --parts 10001", 2, "1 to 10000"),
        ("--data-dir data/train wav.scp out.ark", 2, "takes the place"),
        ("--data-dir data/train --rejects data/train/text", 1, "is not replaced"),
        ("--data-dir data/train --num-ceps 24", 2, "23 mel bins do not give 24"),
        ("--feat-dir x wav.scp out.ark", 2, "needs --data-dir"),
    ],
)
def test_misuse_is_refused_before_any_work(arguments, status, words):
    data = make_data_dir(recordings=1)
    assert words in run("mfcc", *arguments.split(), status=status).stderr
    assert not (data / "data").exists()


def test_an_index_that_another_worker_withdraws_meanwhile_is_still_backed_up(monkeypatch):
    def withdraw_too(disk, path, make=Disk.make_folders):
        make(disk, path)
        if path.endswith(".backup"):
            (data / "feats.scp").unlink(missing_ok=True)

    featkit.extract_data_dir(data := make_data_dir(recordings=3))
    old = (data / "feats.scp").read_bytes()
    monkeypatch.setattr(Disk, "make_folders", withdraw_too)
    featkit.extract_data_dir(data, num_mel_bins=23)
    assert (data / ".backup/feats.scp").read_bytes() == old
