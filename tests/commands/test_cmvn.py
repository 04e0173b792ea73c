from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.files import run, store, table_of, write
from tests.support.long import long_matrix


@pytest.mark.parametrize("output", [["out"], ["ark:out"], ["out", "--utt2spk=utt2spk"]], ids=str)
def test_statistics_are_the_same_to_the_byte_for_any_number_of_jobs(output):
    rows = long_matrix(40_000)
    table = {f"u{i:03d}": rows[50 * i :][: 200 + i] * (1 + i % 7) for i in range(150)}
    store("in.ark", table := table | {"u075": rows})
    write("utt2spk", "".join(f"{key} s{i % 3}\n" for i, key in enumerate(table)))
    outputs = set()
    for jobs in (1, 2, 7):
        run("cmvn", f"--jobs={jobs}", "in.ark", *output)
        outputs.add(Path("out").read_bytes())
    assert len(outputs) == 1
    total = featkit.load("out") if output == ["out"] else sum(table_of("ark:out").values())
    frames = np.concatenate(list(table.values()), dtype="f8")
    expected = [[*frames.sum(axis=0), len(frames)], [*(frames**2).sum(axis=0), 0]]
    np.testing.assert_allclose(total, expected, rtol=1e-6)
