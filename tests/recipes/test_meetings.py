from pathlib import Path

import numpy as np

import featkit
from tests.support.data_dirs import assert_valid, read_list
from tests.support.files import CLIPS, ROOT, bash, table_of
from tests.support.kaldi import program


def test_each_turn_comes_from_its_speakers_channel_at_three_speeds(clips):
    program("sox")
    recipe = ROOT / "recipes/meetings"
    result = bash(f"""set -e
        '{recipe}/simulate.sh' '{CLIPS}' "the team's meetings"
        '{recipe}/run.sh' "the team's meetings" out""")
    assert result.returncode == 0, result.stderr.decode()
    assert_valid("out/turns")
    turns = table_of("out/turns")
    assert list(table_of("out/sliced.scp")) == list(turns) and len(turns) == 12
    assert len(read_list("out/turns/wav.scp")) == 6 and Path("out/whole.scp").exists()
    for speed in (0.9, 1.0, 1.1):
        own = [matrix for key, matrix in turns.items() if key.startswith(f"sp{speed}-")]
        for matrix, samples in zip(own, clips.values(), strict=True):
            alone = featkit.fbank(samples)
            assert abs(len(matrix) - len(alone) / speed) <= 2
            # The other channels are silent meanwhile.
            np.testing.assert_allclose(matrix.max(), alone.max(), atol=1)
