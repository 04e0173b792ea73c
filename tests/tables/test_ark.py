from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kaldiio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import featkit
from tests.support.files import assert_same, extract, run, snapshot
from tests.support.kaldi import kaldi

keys = st.text(st.characters(min_codepoint=33, exclude_categories=["C", "Z"]), min_size=1)
matrices = arrays(st.sampled_from(["<f4", ">f4", "<f8"]), array_shapes(min_dims=2, max_dims=2))


@given(st.dictionaries(keys, matrices, min_size=1, max_size=5))
def test_kaldiio_reads_any_matrices_back(table):
    with featkit.write("out.ark", index=Path("out.scp")) as out:
        for key, matrix in table.items():
            out[key] = np.asfortranarray(matrix)
    assert_same(dict(kaldiio.load_ark("out.ark")), table)
    assert_same(kaldiio.load_scp("out.scp"), table)


@pytest.mark.parametrize("form", ["ark", "ark,t"])
def test_archive_and_index_are_the_bytes_that_kaldi_writes(clips, form):
    run("fbank", "--subtract-mean", "wav.scp", f"{form},scp:./a.ark,a.scp")
    ours = Path("a.ark").read_bytes(), Path("a.scp").read_bytes()
    run("fbank", "--subtract-mean", "wav.scp", "binary.ark", "binary.scp")
    kaldi("copy-feats", "scp:binary.scp", f"{form},scp:./a.ark,a.scp")
    assert (Path("a.ark").read_bytes(), Path("a.scp").read_bytes()) == ours


def test_kaldiio_reads_text_through_its_index(clips):
    run("fbank", "wav.scp", "ark,t:a.txt", "a.scp")
    text = kaldiio.load_scp("a.scp")
    for key, matrix in extract().items():
        np.testing.assert_allclose(text[key], matrix, rtol=1e-6)


@pytest.mark.parametrize("form", ["ark", "ark,t"])
def test_kaldi_reads_an_empty_matrix(form):
    with featkit.write(f"{form}:a.ark") as out:
        out["empty"], out["next"] = np.zeros((0, 80)), np.ones((2, 3))
    assert kaldi("feat-to-len", "ark:a.ark", "ark,t:-").stdout.split() == b"empty 0 next 2".split()


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("two words", np.ones((1, 1)), "white space"),
        ("", np.ones((1, 1)), "empty"),
        ("first", np.ones((1, 1)), "written already"),
        ("cube", np.ones((1, 1, 1)), "matrix or vector"),
    ],
)
def test_an_entry_that_would_spoil_the_archive_is_refused(key, value, cause):
    with pytest.raises(featkit.DataError, match=cause), featkit.write("a.ark", "a.scp") as out:
        out["first"] = np.ones((1, 1))
        out[key] = value
    assert not snapshot()


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.scp"], "index with no archive"),
        (["b.wav"], "audio file"),
        (["scp:a.scp"], "cannot write to"),
        (["scp,ark:a.scp,a.ark"], "cannot write to"),
        (["ark,scp:a.ark"], "cannot write to"),
        (["ark,x:a.ark"], "'x' is not a flag"),
        (["ark:cat > a.ark |"], "starts with |"),
        (["ark,scp:a.ark,a.scp", "b.scp"], "two indexes"),
        (["ark:| cat > a.ark", "a.scp"], "cannot point into a pipe"),
        (["a", "./a"], "two outputs"),
    ],
)
def test_outputs_that_make_no_sense_are_refused(names, cause):
    with pytest.raises(featkit.UsageError) as caught, featkit.write(*names):
        pass
    assert cause in str(caught.value) and not snapshot()


def test_threads_may_share_a_table_until_it_is_closed():
    table = {f"utt{i}": np.full((i + 1, 80), i, np.float32) for i in range(500)}
    with featkit.write("a.ark", "a.scp") as out, ThreadPoolExecutor(4) as pool:
        list(pool.map(out.__setitem__, table, table.values()))
    back = kaldiio.load_scp("a.scp")
    assert_same({key: back[key] for key in table}, table)
    with pytest.raises(featkit.UsageError, match="closed"):
        out["late"] = np.ones((1, 1))
