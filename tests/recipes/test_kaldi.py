import os
from pathlib import Path

import pytest

from tests.support.data_dirs import assert_valid, edit, make_data_dir, read_list, with_kaldi_scripts
from tests.support.files import ROOT, bash, table_of, write
from tests.support.kaldi import kaldi_program


def script(kind, arguments):
    Path("conf").mkdir(exist_ok=True)
    write(f"conf/{kind}.conf", "--use-energy=false  # only non-default option\n")
    return bash(f"'{ROOT}/recipes/kaldi/make_{kind}.sh' {arguments}")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "columns"), [("mfcc", 13), ("fbank", 23)])
def test_kaldi_trains_on_the_result(kind, columns):
    kaldi_program("gmm-global-init-from-feats")
    data = make_data_dir(segments=3)
    with_kaldi_scripts("test -x utils/run.pl")
    result = script(kind, f"--nj 2 --cmd 'utils/run.pl --mem 2G' {data} exp/log {kind}")
    assert result.returncode == 0, result.stderr.decode()
    assert_valid(data)
    assert "part 2 of 2 made" in Path(f"exp/log/make_{kind}_train.2.log").read_text()
    assert b"\0BCM " in Path(f"{kind}/raw_{kind}_train.2.ark").read_bytes()
    result = bash(f"""set -eo pipefail
        apply-cmvn --utt2spk=ark:{data}/utt2spk scp:{data}/cmvn.scp scp:{data}/feats.scp ark:- |
          add-deltas ark:- ark:deltas.ark
        gmm-global-init-from-feats --num-gauss=4 --num-iters=3 ark:deltas.ark final.dubm
        gmm-global-info final.dubm""")
    assert result.returncode == 0, result.stderr.decode()
    assert f"feature dimension {3 * columns}" in result.stdout.decode()
    deltas = table_of("deltas.ark")
    means = [x[:, :columns].mean(axis=0) for key, x in deltas.items() if key.startswith("a-")]
    assert len(deltas) == 36 and abs(sum(means)).max() < 1e-3


def test_up_to_a_twentieth_may_be_lost_or_too_short():
    data = make_data_dir(recordings=40, segments=1)
    os.remove("audio/a-000.wav")
    edit(data / "segments", "a-001 0.0 0.5", "a-001 0.0 0.09")
    result = script("mfcc", f"--compress=false --write-utt2num-frames true {data}")
    assert result.returncode == 0 and b"--fix-data-dir" in result.stderr
    assert len(read_list(data / "feats.scp")) == 38
    assert b"\0BFM " in (data / "data/raw_mfcc_train.4.ark").read_bytes()
    os.remove("audio/a-002.wav")
    result = script("mfcc", str(data))
    assert result.returncode == 1 and b"3 of 40 utterances" in result.stderr
