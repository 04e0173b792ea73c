from pathlib import Path

import kaldiio
import numpy as np
import pytest

import featkit
from tests.support.files import assert_same, refused, run, store, table_of
from tests.support.kaldi import kaldi, read_ark


def awkward_matrices():
    rng = np.random.default_rng(0)
    for rows in [*range(1, 13), 33, 257]:
        for columns in (1, 13, 16, 41):
            shape = rows, columns
            yield rng.normal(10, 4, shape)
            yield rng.uniform(-0.1, 1.1, shape)
            yield rng.integers(-3, 300, shape) * rng.choice([1, 200])
            yield rng.integers(0, 2, shape) * rng.integers(
                0, 2, columns
            )  # Some columns are constant.
            yield 1e4 + rng.integers(0, 4, shape) / 1024  # Finer than float32 can place quartiles.
            yield np.full(shape, rng.choice([0, -15.942385, 1e9]))


@pytest.mark.parametrize("method", range(1, 8))
def test_each_method_writes_and_reads_kaldis_bytes(feats, method):
    table = feats | {f"m{i}": matrix.astype("f4") for i, matrix in enumerate(awkward_matrices())}
    store("plain.ark", table)
    flags = "--compress=true", f"--compression-method={method}"
    kaldi("copy-feats", *flags, "ark:plain.ark", "ark:theirs.ark")
    clips = method in (4, 6, 7)  # Only Kaldi's own program may do that.
    command = ("kaldi", "copy-feats") if clips else ("convert",)
    run(*command, *flags, "ark:plain.ark", "ark:ours.ark")
    assert Path("ours.ark").read_bytes() == Path("theirs.ark").read_bytes()
    kaldi("copy-feats", "ark:theirs.ark", "ark:back.ark")
    back, opened = read_ark("back.ark"), featkit.open_table("ours.ark")
    assert_same(table_of("ours.ark"), back)
    for key, matrix in back.items():
        np.testing.assert_array_equal(opened.rows(key, 2, 7), matrix[2:7])
    for form in ("ark:-", "ark,t:-") if method < 6 else ():
        theirs = kaldi("copy-feats", *flags, "ark:feats.ark", form).stdout
        assert run("fbank", *flags, "wav.scp", form).stdout == theirs


@pytest.mark.parametrize("rows", [3, 300_000])
@pytest.mark.parametrize(("method", "least", "most"), [(4, -32768, 32767), (6, 0, 255), (7, 0, 1)])
def test_values_beyond_a_methods_fixed_range_are_refused(method, least, most, rows):
    matrix = np.full((rows, 8), least, "f4")
    matrix[-1] = most
    options = {"compress": True, "compression_method": method}
    featkit.convert(store("in.ark", {"a": matrix}), "fits.ark", **options)
    np.testing.assert_array_equal(featkit.load("fits.ark"), matrix)
    for beyond in (matrix + 1, matrix - 1):
        store("in.ark", {"a": beyond})
        for function, output in ((featkit.convert, "out.ark"), (featkit.pack, "pack")):
            assert f"holds only {least} to {most}" in refused(function, "in.ark", output, **options)


@pytest.mark.parametrize(("method", "worst"), [(2, 0.16), (3, 0.0003), (5, 0.07)])
def test_kaldiio_reads_it_within_the_known_error(feats, method, worst):
    featkit.convert("feats.ark", "small.ark", compress=True, compression_method=method)
    for key, matrix in kaldiio.load_ark("small.ark"):
        assert 0 < abs(matrix - feats[key]).max() < worst
        np.testing.assert_allclose(featkit.load("small.ark", key), matrix, atol=1e-5)


def test_entries_that_need_no_change_are_copied_as_they_are(feats):
    featkit.convert("feats.ark", "small.ark", compress=True)
    small = Path("small.ark").read_bytes()
    for flags in ([], ["--compress"], ["--compress", "--compression-method=2"]):
        assert run("convert", *flags, "-", "-", input=small).stdout == small
    assert (
        b"CM3 " in run("convert", "--compress", "--compression-method=5", "small.ark", "-").stdout
    )
    for flag in ("--compress=false", "--dtype=float32"):
        run("convert", flag, "small.ark", "plain.ark")
        assert_same(read_ark("plain.ark"), table_of("small.ark"))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("method", [1, 6])
def test_what_compression_would_hide_is_refused(value, method):
    store("a.ark", {"fine": np.ones((9, 2)), "bad": np.array([[1, value]])})
    message = refused(featkit.convert, "a.ark", "b.ark", compress=True, compression_method=method)
    assert "bad at byte" in message and "NaN or infinity" in message


def test_an_empty_matrix_is_written_readably():
    store("a.ark", {"empty": np.zeros((0, 3)), "next": np.ones((2, 3))})
    featkit.convert("a.ark", "ours.ark", compress=True)
    assert (
        kaldi("feat-to-len", "ark:ours.ark", "ark,t:-").stdout.split() == b"empty 0 next 2".split()
    )
    kaldi("copy-feats", "--compress=true", "ark:a.ark", "ark:theirs.ark")
    assert [matrix.shape for matrix in table_of("theirs.ark").values()] == [(0, 0), (2, 3)]
