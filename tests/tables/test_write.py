"""`featkit.write` stores a model's own arrays, with their frame rate and compressed if asked."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit.training import FeatureDataset
from tests.support.files import assert_same, refused, store, write
from tests.support.kaldi import kaldi
from tests.support.oracles import need

RANDOM = np.random.default_rng(0)
# Two seconds and three, at 50 rows a second.
HIDDEN = {
    key: RANDOM.normal(size=(rows, 20)).astype("f4") for key, rows in [("a", 100), ("b", 150)]
}
LABELS = {key: RANDOM.integers(500, size=len(matrix)) for key, matrix in HIDDEN.items()}


def write_all(output, table, index=None, **options):
    with featkit.write(output, index, **options) as out:
        for key, array in table.items():
            out[key] = array


@pytest.mark.parametrize(
    ("output", "index", "source"),
    [
        ("h.ark", "h.scp", "h.scp"),
        ("h.ark", None, "h.ark"),
        ("h.npz", None, "h.npz"),
        ("npy:h", None, "h"),
        ("htk:h", "h.scp", "h.scp"),
    ],
)
def test_every_reader_sees_the_frame_rate(output, index, source):
    write_all(output, HIDDEN, index, frame_rate=50)

    report = featkit.inspect(source)
    assert (report["seconds"]["min"], report["seconds"]["max"]) == (2, 3)
    assert report["front_end"]["features"] == "custom" and not report["problems"]

    summary = featkit.slice_features(source, write("segments", "cut b 1 2\n"), "cut.ark")
    assert summary.frame_rate == 50
    assert_same(dict(featkit.read("cut.ark")), {"cut": HIDDEN["b"][50:100]})

    featkit.pack(source, "pack")
    for name in (source, "pack"):
        assert featkit.inspect(name)["seconds"]["max"] == 3
        assert len(FeatureDataset(name, max_duration=2.5)) == 1
    captioned = FeatureDataset(source, captions=write("captions", "b\t1\t2\tword\n"))
    np.testing.assert_array_equal(captioned[0]["feats"], HIDDEN["b"][50:100])


def test_a_whole_frame_rate_stays_exact():
    assert 1 / (1 / 93) < 93  # So a caption from 1 s would start one row early.
    write_all("h.ark", HIDDEN, frame_rate=np.int64(93))
    captioned = FeatureDataset("h.ark", captions=write("captions", "b\t1\t1.5\tword\n"))
    np.testing.assert_array_equal(captioned[0]["feats"], HIDDEN["b"][93:140])


def test_htk_headers_get_the_frame_rate():
    write_all("htk:h", HIDDEN, frame_rate=50)
    assert int.from_bytes(Path("h/a.htk").read_bytes()[4:8], "big") == 200_000  # in 100 ns


def test_writing_again_without_a_rate_removes_the_old_one():
    write_all("h.ark", HIDDEN, "h.scp", frame_rate=50)
    write_all("h.ark", HIDDEN, "h.scp")
    assert sorted(os.listdir()) == ["h.ark", "h.scp"]


@pytest.mark.parametrize("output", ["ark:{}.ark", "ark,t:{}.ark"])
def test_compress_gives_the_bytes_of_the_commands(output):
    table = HIDDEN | {"few": HIDDEN["a"][:3], "double": HIDDEN["a"].astype("f8")}
    store("plain.npz", table)
    featkit.convert("plain.npz", output.format("converted"), compress=True)
    write_all(output.format("written"), table, compress=True)
    assert Path("written.ark").read_bytes() == Path("converted.ark").read_bytes()


def test_compress_gives_the_bytes_of_kaldi():
    store("plain.ark", HIDDEN)
    kaldi("copy-feats", "--compress=true", "ark:plain.ark", "ark:kaldi.ark")
    write_all("written.ark", HIDDEN, compress=True)
    assert Path("written.ark").read_bytes() == Path("kaldi.ark").read_bytes()


def test_label_sequences_stay_exact_and_are_cut_like_their_features():
    write_all("labels.ark", LABELS, frame_rate=50, compress=True)
    stored = dict(featkit.read("labels.ark"))
    assert_same(stored, {key: labels.astype("i4") for key, labels in LABELS.items()})
    featkit.slice_features("labels.ark", write("segments", "cut b 1 2\n"), "cut.ark")
    assert dict(featkit.read("cut.ark"))["cut"].tolist() == LABELS["b"][50:100].tolist()


def test_a_text_archive_of_label_sequences_is_a_list_of_labels():
    write_all("h.ark", HIDDEN, "h.scp", frame_rate=50, compress=True)
    write_all("ark,t:labels.txt", {key: labels.tolist() for key, labels in LABELS.items()})
    featkit.pack("h.scp", "pack", labels="labels.txt")
    for dataset in (FeatureDataset("h.scp", labels="labels.txt"), FeatureDataset("pack")):
        assert list(dataset[1]["label"]) == LABELS["b"].tolist()


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("h.npz", {"compress": True}, "only an archive holds compressed matrices"),
        ("h.ark", {"frame_rate": 0}, "must be a positive number, not 0"),
        ("h.ark", {"frame_rate": float("nan")}, "must be a positive number, not nan"),
        ("h.ark", {"frame_rate": "50"}, "frame_rate must be a number"),
        ("ark:| cat > /dev/null", {"frame_rate": 50}, "no place to record"),
    ],
)
def test_impossible_options_are_refused(output, options, cause):
    assert cause in refused(write_all, output, HIDDEN, error=featkit.UsageError, **options)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.full((9, 2), np.nan), "a: it holds NaN or infinity"),
        (np.ones((9, 2), int), "not int64 (9, 2)"),
    ],
)
def test_what_compression_would_spoil_is_refused(value, cause):
    assert cause in refused(write_all, "h.ark", {"a": value}, compress=True)


@pytest.mark.parametrize("dtype", ["i2", "i4"])
@pytest.mark.parametrize("output", ["npy:t", "t.npz"])
@pytest.mark.parametrize("frame_rate", [50, None])
def test_integers_are_scaled_only_without_a_frame_rate(output, dtype, frame_rate):
    write_all(output, {"a": np.full((50, 2), 28, dtype)}, frame_rate=frame_rate)
    expected = 28 if frame_rate else 28 / (np.iinfo(dtype).max + 1)
    featkit.pack(output, "pack")
    captions = write("captions", "a\t0\t0.5\thello\n")
    datasets = [FeatureDataset(output), FeatureDataset("pack")]
    datasets.append(FeatureDataset(output, captions=captions, frame_rate=50))
    if output == "npy:t":
        write("list.pkl", pickle.dumps([{"id": 0, "path": "t/a.npy"}]))
        datasets.append(FeatureDataset("list.pkl"))
    for array in (featkit.load(output, "a"), *(dataset[0]["feats"] for dataset in datasets)):
        assert array.dtype == np.float32 and (array == expected).all()


@pytest.mark.parametrize(
    "options", [{"compress": "false"}, {"no_sync": "false"}, {"frame_rate": True}]
)
def test_an_option_of_the_wrong_type_is_refused(options):
    assert "must be" in refused(write_all, "h.ark", HIDDEN, error=featkit.UsageError, **options)


def test_writing_without_a_with_block_says_what_to_do():
    out = featkit.write("h.ark")
    with pytest.raises(featkit.UsageError, match=r"with featkit.write\(...\) as out"):
        out["a"] = HIDDEN["a"]
    assert not os.listdir()


def test_a_bfloat16_tensor_is_stored_as_float32():
    need("torch")
    import torch

    tensor = torch.tensor([[1.5, -(2.0**100)]], dtype=torch.bfloat16)
    write_all("h.ark", {"a": tensor})
    assert_same(dict(featkit.read("h.ark")), {"a": np.array([[1.5, -(2.0**100)]], "f4")})
    said = refused(write_all, "g.ark", {"a": tensor.requires_grad_()})
    assert "a: NumPy cannot read" in said and "detach()" in said
