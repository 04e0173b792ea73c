"""Kaldi's own scripts, unchanged: once with Kaldi, and once with only featkit's links."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from featkit._commands.kaldi.links import link_programs
from tests.support import oracles
from tests.support.data_dirs import make_data_dir, read_list
from tests.support.files import table_of, write

MAKERS = ["fbank", "plp", "mfcc_pitch", "fbank_pitch"]
AFTERWARDS = """
    steps/make_mfcc.sh --nj 2 --compress false data
    utils/fix_data_dir.sh data
    steps/compute_vad_decision.sh --nj 2 data
    awk '{print $1, int(NR / 2), NR % 2 ? "A" : "B"}' data/feats.scp > data/reco2file_and_channel
    for flag in '' '--fake' '--fake-dims 0:1' '--two-channel'; do
      steps/compute_cmvn_stats.sh $flag data log "cmvn${flag// /}"
    done
    rm data/{reco2file_and_channel,cmvn.scp,utt2dur,utt2num_frames}
    utils/data/get_utt2num_frames.sh --nj 1 data
    utils/data/get_utt2dur.sh --nj 1 --read-entire-file true data
"""


def run_both(script, segments):
    scripts = oracles.folder("FEATKIT_KALDI_SCRIPTS")
    link_programs("links")
    real = os.path.dirname(oracles.kaldi_program("copy-feats"))
    source = make_data_dir("source", 3, 7 * segments)
    write(source / "wav.scp", (source / "wav.scp").read_text().replace(" ", " ../"))
    if segments:  # Kaldi leaves this one out, as scp,p: allows.
        for name, rest in (("segments", "c-002 0.5 0.55"), ("utt2spk", "c"), ("text", "UH")):
            write(source / name, (source / name).read_text() + f"c-002-99 {rest}\n")
    for side, programs in (("ours", Path("links").resolve()), ("theirs", real)):
        shutil.copytree(source, f"{side}/data")
        os.mkdir(f"{side}/conf")
        for name in ("steps", "utils"):
            os.symlink(scripts / name, f"{side}/{name}")
        for name in ("mfcc", "fbank", "plp"):
            write(f"{side}/conf/{name}.conf", "--dither=0\n")
        write(f"{side}/conf/pitch.conf", "--sample-frequency=16000\n")
        write(f"{side}/conf/post.conf", "--delta-pitch-noise-stddev=0\n")
        write(f"{side}/conf/vad.conf", "--vad-energy-threshold=9\n")
        write(f"{side}/path.sh", "export LC_ALL=C\n")
        lines = f"set -e; utils/utt2spk_to_spk2utt.pl data/utt2spk > data/spk2utt; {script}"
        environment = os.environ | {"PATH": f"{programs}:utils:/usr/bin:/bin"}
        done = subprocess.run(["bash", "-c", lines], cwd=side, env=environment, capture_output=True)
        logs = "".join(x.read_text() for x in Path(side).rglob("*.log"))
        assert done.returncode == 0, done.stdout.decode() + done.stderr.decode() + logs
        assert ("skipped;" in logs) == (side == "ours")
        assert ("c-002-99" in logs) == segments


def assert_same_lists(*names):
    for name in names:
        assert read_list(f"ours/data/{name}") == read_list(f"theirs/data/{name}") != {}, name


def tables(name):
    mine, theirs = (table_of(f"{side}/{name}") for side in ("ours", "theirs"))
    assert [(k, x.shape) for k, x in mine.items()] == [(k, x.shape) for k, x in theirs.items()]
    return [np.concatenate(list(each.values())) for each in (mine, theirs)]


@pytest.mark.parametrize("segments", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "maker", ["mfcc", *(pytest.param(x, marks=pytest.mark.slow) for x in MAKERS)]
)
def test_a_script_makes_kaldis_features(maker, segments):
    more = "--pitch-postprocess-config conf/post.conf" if "pitch" in maker else ""
    run_both(f"steps/make_{maker}.sh --nj 1 --write-utt2dur true {more} data", segments)
    assert_same_lists("utt2num_frames", "utt2dur", "frame_shift")
    mine, theirs = tables("data/feats.scp")
    # They are compressed, so a value that is almost the same may be a step of 1/63 away.
    errors = abs(mine - theirs) / np.ptp(theirs, axis=0)
    assert (errors < 0.02).mean() > 0.999 and np.median(errors) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("segments", [False, True])
def test_the_scripts_that_follow_give_kaldis_statistics_and_decisions(segments):
    run_both(AFTERWARDS, segments)
    assert_same_lists("utt2num_frames", "utt2dur")
    mine, theirs = tables("data/vad.scp")
    assert (mine == theirs).all() and 0 < mine.mean() < 1
    for form in ("", "--fake", "--fake-dims0:1", "--two-channel"):
        np.testing.assert_allclose(*tables(f"cmvn{form}/cmvn_data.scp"), rtol=1e-4, atol=0.05)
