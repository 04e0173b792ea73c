import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import featkit
from tests.support.data_dirs import assert_valid, read_list
from tests.support.files import CLIPS, ROOT, assert_same, environment, extract, table_of, wait_until

MAKE = ["make", "-f", ROOT / "recipes/librispeech/Makefile", "OUT=out"]


def make(*arguments, status=0):
    result = subprocess.run([*MAKE, *arguments], env=environment(), capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


@pytest.mark.slow
def test_a_killed_parallel_make_goes_on_and_a_second_does_nothing(speech_folder):
    flags = f"CORPUS={speech_folder}", "PARTS=4"
    with subprocess.Popen([*MAKE, *flags], env=environment(), process_group=0) as killed:
        wait_until(Path("out/done/part-1").exists)
        os.killpg(killed.pid, signal.SIGKILL)
    assert not Path("out/data/feats.scp").exists()
    said = make("-j3", *flags)
    assert "--part 1" not in said and "--part 4" in said and "0 of 4 parts made" in said
    assert_valid("out/data")
    assert_same(dict(sorted(table_of("out/pack").items())), extract(speech_folder))
    assert "featkit " not in make(*flags)
    make("--question", *flags)


def test_transcripts_reach_the_pack_and_changes_are_noticed():
    corpus = Path(shutil.copytree(CLIPS, "it's a $corpus/chapter"))
    lines = [f"{path.stem} WORD {n}\r\n" for n, path in enumerate(sorted(CLIPS.iterdir()))]
    (corpus / "1.trans.txt").write_text("".join(lines))
    flags = f"CORPUS={corpus.parent}", "PARTS=1"
    make(*flags)
    assert read_list("out/data/text")["spk2-utt1"] == "WORD 2"
    assert "WORD" in Path("out/pack/vocab.txt").read_text().split()
    make("--question", *flags)
    make("--question", *flags, "FEATURES=mfcc", status=1)
    shutil.copy2(corpus / "spk1-utt1.wav", corpus / "spk2-utt2.wav")
    make(*flags)
    pack = featkit.open_table("out/pack")
    assert (pack["spk2-utt2"] == pack["spk1-utt1"]).all()
    shutil.rmtree("out/feats")
    make("--question", *flags, status=1)
