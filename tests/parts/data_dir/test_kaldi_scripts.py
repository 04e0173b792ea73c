"""Kaldi's own scripts are the oracle for a data directory."""

import os
import random
import shutil
from pathlib import Path

import pytest

import featkit
from tests.support.data_dirs import (
    assert_valid,
    make_data_dir,
    read_list,
    with_kaldi_scripts,
)
from tests.support.files import assert_same, refused, run, table_of, write
from tests.support.kaldi import kaldi_program
from tests.support.oracles import folder


def contents(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


@pytest.mark.parametrize("segments", [0, 2])
def test_kaldi_finds_nothing_to_fix_and_splits_the_directory(segments):
    featkit.extract_data_dir(data := make_data_dir(segments=segments), parts=2)
    before = contents(data)
    with_kaldi_scripts(f"""utils/fix_data_dir.sh {data}; utils/split_data.sh {data} 3
        for n in 1 2 3; do utils/validate_data_dir.sh --non-print {data}/split3/$n; done""")
    assert contents(data) == before
    pieces = [table_of(data / f"split3/{number}/feats.scp") for number in (1, 2, 3)]
    assert_same(pieces[0] | pieces[1] | pieces[2], table_of(data))


def damaged(lines, generator, may_clash):
    """Some lost, some repeated, some with a second value, one of a stranger, and out of order."""
    key, value = lines[0].split(None, 1)
    kept = [line for line in lines if generator.random() > 0.06]
    kept += [*generator.sample(lines, 2), f"{key}-stranger {value}"]
    if may_clash:
        kept.append(
            f"{generator.choice(lines).split()[0]} {generator.choice(lines).split(None, 1)[1]}"
        )
    return generator.sample(kept, len(kept))


@pytest.mark.parametrize("seed", range(12))
def test_fixing_leaves_the_lists_that_fix_data_dir_sh_leaves(seed):
    generator, data = random.Random(seed), make_data_dir(segments=seed % 2 * 2)
    utterances, recordings = read_list(data / "utt2spk"), read_list(data / "wav.scp")
    extras = dict.fromkeys(("utt2lang", "utt2uniq", "vad.scp"), utterances)
    extras |= {"reco2dur": recordings, "spk2gender": "abc"}
    extras |= {"reco2file_and_channel": recordings} if seed % 2 else {}
    for name, keys in extras.items():
        write(data / name, "".join(f"{key} {number + 1}\n" for number, key in enumerate(keys)))
    for path in sorted(data.iterdir()):
        if generator.random() < 0.7:
            lines = damaged(path.read_text().splitlines(), generator, path.name != "utt2spk")
            write(path, "".join(f"{line}\n" for line in lines))
    shutil.copytree(data, "kaldi")
    with_kaldi_scripts("utils/fix_data_dir.sh kaldi")
    for _ in range(2):
        featkit.extract_data_dir(data, fix_data_dir=True)
        assert {name: (data / name).read_bytes() for name in contents("kaldi")} == contents("kaldi")
        assert list(read_list(data / "feats.scp")) == list(read_list("kaldi/utt2spk"))


@pytest.mark.parametrize("text", ["", "a-000 1\n", "stranger 1\n"])
@pytest.mark.parametrize("name", ["reco2dur", "utt2uniq", "vad.scp", "utt2warp"])
def test_gaps_in_an_optional_list_are_warned_of(caplog, name, text):
    data = make_data_dir(recordings=3)
    write(data / "spk2warp", "a 1\nb 1\nc 1\n")
    write(data / name, text)
    for _ in range(3):
        caplog.clear()
        assert featkit.extract_data_dir(data, fix_data_dir=True).utterances == 3
        assert f"{name} lacks" in caplog.text


def test_a_second_value_is_dropped_only_by_fixing_and_with_a_warning(caplog):
    data = make_data_dir(recordings=3)
    write(data / "wav.scp", (data / "wav.scp").read_text() + "a-000 audio/b-001.wav\n")
    assert "a-000 is on line 1 too" in refused(featkit.extract_data_dir, data)
    featkit.extract_data_dir(data, fix_data_dir=True)
    assert "wav.scp:4: a-000 has another line too. The first is kept" in caplog.text


@pytest.mark.parametrize("line", ["", "--frame-shift=10", "--frame-shift=20", "--frame-shift=15.0"])
def test_a_directory_combines_with_one_that_kaldi_has_made(line):
    kaldi_program("compute-fbank-feats")
    steps, data = folder("FEATKIT_KALDI_SCRIPTS") / "steps", make_data_dir(recordings=3)
    write("my.conf", f"--dither=0\n{line}\n")
    featkit.extract_data_dir(data, config="my.conf")
    with_kaldi_scripts(f"""utils/copy_data_dir.sh --spk-prefix k --utt-prefix k {data} kaldi
        rm -f kaldi/{{frame_shift,cmvn.scp}}
        '{steps}/make_fbank.sh' --nj 1 --fbank-config my.conf kaldi
        utils/combine_data.sh both {data} kaldi; utils/validate_data_dir.sh --non-print both""")
    assert len(table_of("both/feats.scp")) == 6


def make_storage(feats, count):
    os.makedirs(f"{feats}/storage", exist_ok=True)
    for number in range(1, count + 1):
        os.makedirs(disk := os.path.abspath(f"disks/{feats}{number}"), exist_ok=True)
        Path(f"{feats}/storage/{number}").unlink(missing_ok=True)
        os.symlink(disk, f"{feats}/storage/{number}")


@pytest.mark.parametrize("count", [1, 4, 5])
def test_archives_go_to_the_disks_that_create_data_link_pl_chooses(count):
    data, names = (
        make_data_dir("data/train_100h_2"),
        [f"raw_fbank_train_100h_2.{n}.ark" for n in (1, 2, 3)],
    )
    make_storage("ours", count), make_storage("kaldi", count)
    with_kaldi_scripts(f"utils/create_data_link.pl kaldi/{' kaldi/'.join(names)}")
    assert [featkit.extract_data_dir(data, feat_dir="ours", parts=3).parts_made for _ in "ab"] == [
        3,
        0,
    ]
    assert [os.readlink(f"ours/{x}") for x in names] == [os.readlink(f"kaldi/{x}") for x in names]
    assert_valid(data)


def test_replaced_archives_are_removed_from_storage():
    data = make_data_dir()
    featkit.extract_data_dir(data, feat_dir="feats", parts=5)
    expected = table_of(data)
    for disks, parts in [(2, 4), (3, 2), (3, 3)]:
        make_storage("feats", disks)
        featkit.extract_data_dir(data, feat_dir="feats", parts=parts)
        assert len(list(Path("disks").glob("*/*"))) == 2 * parts  # with their records
        assert_same(table_of(data), expected)
    shutil.rmtree("disks")
    with pytest.raises(featkit.DataError, match="Is a disk not mounted"):
        featkit.extract_data_dir(data, feat_dir="feats")


def test_a_gap_in_the_warps_says_which_line_to_add():
    write((data := make_data_dir(recordings=3)) / "utt2warp", "a-000 1\nc-002 1\n")
    assert "Add the line `b-001 1`" in refused(featkit.extract_data_dir, data, fix_data_dir=True)


def test_fixing_excuses_a_repeated_key_only_in_the_directorys_own_lists():
    data = make_data_dir(recordings=3)
    warps = write(data / "utt2spk:warps", "a-000 1\na-000 1\nb-001 1\nc-002 1\n")
    flags = {"fix_data_dir": True, "vtln_map": f"ark:{warps}"}
    assert "a-000 is on line 1 too" in refused(featkit.extract_data_dir, data, **flags)


def test_a_stale_spk2utt_is_named_with_its_remedy():
    write((data := make_data_dir(recordings=3)) / "spk2utt", "a a-000 b-001 c-002\n")
    assert "spk2utt does not say what utt2spk says" in run("fbank", "--data-dir", data).stderr
    os.remove(data / "spk2utt")
    assert "warning" not in run("fbank", "--data-dir", data).stderr
    assert_valid(data)
