import numpy as np

from tests.support.files import ROOT, bash, table_of
from tests.support.kaldi import kaldi_program, read_ark

KALDI = """set -eo pipefail
compute-mfcc-feats --dither=0 --high-freq=7600 --num-mel-bins=30 --num-ceps=30 --snip-edges=false \
  scp:wav.scp ark:mfcc.ark
compute-vad --vad-energy-threshold=5.5 --vad-frames-context=2 --vad-proportion-threshold=0.12 \
  ark:mfcc.ark ark:vad.ark
apply-cmvn-sliding --center --cmn-window=300 ark:mfcc.ark ark:- |
  select-voiced-frames ark:- ark:vad.ark ark:theirs.ark
"""


def test_one_command_gives_what_kaldis_four_do(clips):
    kaldi_program("compute-vad")
    for script in (
        f"{ROOT}/recipes/speaker/run.sh wav.scp 'my out' --compress=false --dither=0",
        KALDI,
    ):
        done = bash(script)
        assert done.returncode == 0, done.stderr.decode()
    ours, theirs, whole = table_of("my out/feats.scp"), read_ark("theirs.ark"), read_ark("mfcc.ark")
    assert list(ours) == list(clips) and sum(map(len, ours.values())) < sum(
        map(len, whole.values())
    )
    for key, matrix in theirs.items():
        np.testing.assert_allclose(ours[key], matrix, atol=0.1)
