"""--speed with --data-dir, beside Kaldi's own scripts."""

import os
from pathlib import Path

import pytest

import featkit
from tests.support.data_dirs import assert_valid, edit, make_data_dir, read_list, stored_bytes
from tests.support.files import bash, refused, snapshot, table_of, write
from tests.support.kaldi import kaldi_program
from tests.support.oracles import folder, program
from tests.support.tolerance import assert_like_sox

THREE_WAY = {"speed": "0.9,1,1.1", "speed_dir": "data/sp"}


@pytest.mark.parametrize("segments", [0, 3])
def test_the_lists_and_features_are_those_of_kaldis_three_way_perturbation(segments):
    os.symlink(folder("FEATKIT_KALDI_SCRIPTS") / "utils", "utils")
    kaldi_program("wav-to-duration"), program("sox")
    data = make_data_dir(recordings=6, segments=segments)
    write(data / "spk2gender", "a f\nb m\nc f\n")
    edit(data / "wav.scp", "audio/b-002.wav", "cat audio/b-002.wav |")
    featkit.extract_data_dir(data, allow_commands=True, parts=2, **THREE_WAY)
    write("path.sh", "")
    result = bash("""set -e; export LC_ALL=C PATH=$PWD/utils:$PATH
        utils/validate_data_dir.sh data/sp
        utils/fix_data_dir.sh data/train
        utils/data/get_utt2dur.sh --nj 1 data/train; utils/data/get_reco2dur.sh --nj 1 data/train
        for x in 0.9 1.1; do utils/perturb_data_dir_speed.sh $x data/train data/$x; done
        utils/combine_data.sh data/kaldi data/train data/0.9 data/1.1""")
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
    for name in (path.name for path in Path("data/kaldi").iterdir() if path.is_file()):
        ours, theirs = (
            {k: x.split() for k, x in read_list(f"data/{side}/{name}").items()}
            for side in ("sp", "kaldi")
        )
        assert list(ours) == list(theirs), name
        if name.endswith("dur"):
            assert all(abs(float(ours[k][0]) - float(theirs[k][0])) < 0.011 for k in ours)
        else:
            assert ours == theirs, name
    edit("data/kaldi/wav.scp", " -t wav - speed", " -D -t wav - speed")
    featkit.extract_data_dir("data/kaldi", allow_commands=True)
    ours, theirs = table_of("data/sp/feats.scp"), table_of("data/kaldi/feats.scp")
    assert list(ours) == list(theirs)
    for key in ours:
        assert_like_sox(ours[key], theirs[key])


def test_the_original_is_only_read_and_a_second_run_has_nothing_to_do():
    data = make_data_dir(segments=2)
    before = snapshot()
    assert featkit.extract_data_dir(data, parts=3, **THREE_WAY).utterances == 72
    assert_valid("data/sp")
    assert {k: x for k, x in snapshot().items() if not k.startswith("data/sp")} == before
    assert "speed" not in Path("data/sp/conf/fbank.conf").read_text()
    made = stored_bytes("data/sp")
    assert featkit.extract_data_dir(data, **THREE_WAY).parts_made == 0
    os.remove("data/sp/reco2dur")
    os.remove(data / "text")
    assert featkit.extract_data_dir(data, **THREE_WAY).parts_made == 0
    assert stored_bytes("data/sp") == made and not os.path.exists("data/sp/text")
    assert read_list("data/sp/reco2dur")["sp0.9-a-000"] == "1.111111"


def test_another_data_directory_is_not_overwritten():
    data, _ = make_data_dir(), make_data_dir("data/sp")
    assert "that --speed has not made" in refused(featkit.extract_data_dir, data, **THREE_WAY)


def test_what_is_left_out_is_in_no_list():
    data = make_data_dir()
    os.remove("audio/a-001.wav")
    edit(data / "text", "b-005 SOME WORDS\n", "")
    summary = featkit.extract_data_dir(data, skip_bad=1, **THREE_WAY)
    assert (summary.utterances, summary.lists_to_fix) == (33, ("text",))
    assert (
        featkit.extract_data_dir(data, skip_bad=1, fix_data_dir=True, **THREE_WAY).utterances == 30
    )
    assert_valid("data/sp")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speed": "0.9,1"}, "Name it with --speed-dir"),
        ({"speed_dir": "data/sp"}, "Add --speed"),
        ({"speed": 0.9, "speed_dir": "data/train/."}, "the data directory itself"),
        ({"channel": "each"}, "would not fit"),
        ({"write_text": "x"}, "no --write-text"),
    ],
)
def test_impossible_options_are_refused(options, cause):
    data = make_data_dir()
    assert cause in refused(featkit.extract_data_dir, data, error=featkit.UsageError, **options)
