import io
import json
import os
import pickle
import shutil
import subprocess
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit.training import FeatureDataset
from tests.support.backends import need
from tests.support.files import ROOT, assert_same, refused, run, store, table_of, write
from tests.support.kaldi import kaldi, read_ark


def shards(folder="pack"):
    return sorted(map(str, Path(folder).glob("*.tar")))


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_pack_can_be_moved_and_is_an_input_like_any_other(table):
    os.rename("pack", "moved")
    assert_same(table_of("moved"), table)
    assert run("convert", "moved", "-").stdout == Path("a.ark").read_bytes()
    assert featkit.inspect("moved")["problems"] == []
    assert len(shards("moved")) > 3 and all(os.path.getsize(x) <= 20_000 for x in shards("moved"))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_pack_of_each_version_opens(version):
    dataset = FeatureDataset(ROOT / f"tests/data/pack-v{version}")
    assert [item["key"] for item in dataset] == ["sp0.9-a", "b/发"]
    assert dataset[1]["feats"].tolist() == [[0, 1], [2, 3], [4, 5]] and dataset[1]["label"] == 0
    assert dataset[0]["text"] == "to be" and dataset[0]["word_ids"].tolist() == [0, 4, 3]
    assert dataset.label_ids == {"x": 0, "y": 1}


def test_tar_and_webdataset_read_the_shards(table):
    need("webdataset")
    import webdataset

    awkward = {key: np.ones((2, 8), "f4") for key in ("../up", "发音", "long" * 40, "a%2Eb")}
    everything = table | awkward
    write("text", "".join(f"{key} said {key}\n" for key in everything))
    featkit.pack(store("all.ark", everything), "pack", text="text", shard_size="20k")
    samples = list(webdataset.WebDataset(shards(), shardshuffle=False).decode())
    found = {sample["json"]["key"]: sample for sample in samples}
    assert list(found) != list(everything) and len(samples) == len(everything)
    assert_same({key: found[key]["npy"] for key in everything}, everything)
    assert all(sample["txt"] == f"said {key}" for key, sample in found.items())
    os.mkdir("unpacked")
    for shard in shards():
        subprocess.run(["tar", "-xf", shard, "-C", "unpacked"], check=True)
    assert len(os.listdir("unpacked")) == 3 * len(everything)


def test_the_manifest_is_as_documented(table):
    lines = Path("pack/manifest.json").read_bytes().splitlines(True)
    assert json.loads(b"".join(lines))["crc32"] == zlib.crc32(b"".join(lines[:-2]))
    for line in Path("pack/manifest.records").read_text().splitlines():
        key, shard, offset, size, values_at, _, checksum, shape = line.split()
        record = Path(shards()[int(shard)]).read_bytes()[int(offset) :][: int(size)]
        words = np.frombuffer(record, "<u8")
        assert checksum == f"{words.sum():016x}{words.cumsum().sum():016x}"
        assert record[int(values_at) :].startswith(table[key].tobytes())
        assert shape == f"{len(table[key])},8"
        with tarfile.open(fileobj=io.BytesIO(record)) as members:
            assert record.startswith(members.getmembers()[0].tobuf(tarfile.USTAR_FORMAT))


def test_the_bytes_depend_on_the_seed_and_on_nothing_else(table):
    flags = "pack", "--text=text", "--labels=ark:utt2spk", "--shard-size=20k"
    run(*flags, "--jobs=5", "-", "again", input=Path("a.ark").read_bytes())
    assert files("again") == files("pack")
    featkit.pack("pack", "repacked", shard_size="20k")
    assert files("repacked") == files("pack")
    run(*flags, "--seed=1", "a.scp", "again")
    assert files("again") != files("pack")
    run(*flags[:-1], "--shuffle=false", "--dtype=float16", "a.scp", "again")
    with tarfile.open(*shards("again")) as shard:
        assert shard.getnames()[::3] == [f"{key.replace('.', '%2E')}.npy" for key in table]
    assert_same(table_of("again"), {key: x.astype("f2") for key, x in table.items()})


def test_a_key_without_its_text_or_label_is_refused_or_skipped(table):
    write("text", Path("text").read_text().replace("utt03", "other"))
    write("utt2spk", Path("utt2spk").read_text().replace("utt04", "other"))
    lists = {"text": "text", "labels": "utt2spk"}
    message = refused(featkit.pack, "a.scp", "pack", **lists)
    assert "sp0.9-utt03: it has no text" in message and "sp0.9-utt04: it has no label" in message
    assert "it has no text" in refused(FeatureDataset, "a.scp", **lists)
    assert featkit.pack("a.scp", "pack", skip_bad=2, **lists).skipped == 2
    assert [key for key in table if key not in table_of("pack")] == ["sp0.9-utt03", "sp0.9-utt04"]


def test_pack_replaces_an_older_pack_but_no_other_folder(table):
    write("pack/notes.txt", "mine")
    assert "holds notes.txt" in refused(featkit.pack, "a.scp", "pack")
    os.remove("pack/notes.txt")
    assert "is also" in refused(featkit.pack, "pack", "pack")


def test_the_vocabulary_is_built_by_word_or_by_character_or_given(table):
    assert list(FeatureDataset("pack").token_ids) == ["<s>", "</s>", "<unk>", "be", "to"]
    featkit.pack("a.scp", "pack", text="text", unit="char")
    dataset = FeatureDataset("pack")
    tokens = list(dataset.token_ids)
    assert [tokens[i] for i in dataset[1]["word_ids_next"]] == [*"to", "<space>", *"be", "</s>"]
    write("vocab", "<unk> 0\nbe 1\n<sos/eos> 2\n")
    ends = "--start-token=<sos/eos>", "--end-token=<sos/eos>"
    run("pack", "--text=text", "--vocab=vocab", *ends, "a.scp", "pack")
    assert FeatureDataset("pack")[1]["word_ids"].tolist() == [2, 0, 1]
    assert "no token <s>" in refused(featkit.pack, "a.scp", "pack", text="text", vocab="vocab")


def test_captions_are_cut_as_slice_cuts_them(table):
    os.mkdir("videos")
    write("videos/cat", pickle.dumps(table["sp0.9-utt03"]))
    write("captions", "cat\t1.1\t2.5\tA cat.\ncat\t99\t100\tGone.\ncat\t0\t0.7\tIt sits.\n")
    assert featkit.pack("videos", "pack", captions="captions", frame_rate=5).filtered == 1
    featkit.slice_features("videos", "captions", "sliced.ark", rule="captions", frame_rate=5)
    assert_same(table_of("pack"), table_of("sliced.ark"))
    direct = FeatureDataset("videos", captions="captions", frame_rate=5, mode="test")
    for dataset in (direct, FeatureDataset("pack", mode="test")):
        assert_same({item["key"]: item["feats"] for item in dataset}, table_of("pack"))
        assert [dataset[1][name] for name in ("id", "start", "end", "text")] == [
            "cat",
            0,
            0.7,
            "It sits.",
        ]


def damage(how):
    shard = Path(shards()[1])
    contents = bytearray(shard.read_bytes())
    contents[700] ^= 4
    {
        "flip": lambda: shard.write_bytes(contents),
        "cut": lambda: os.truncate(shard, 900),
        "lose": shard.unlink,
    }[how]()
    lines = map(str.split, Path("pack/manifest.records").read_text().splitlines())
    return next(key for key, number, offset, *_ in lines if (number, offset) == ("1", "0"))


@pytest.mark.parametrize("how", ["flip", "cut", "lose"])
def test_damage_is_an_error_that_names_the_key(table, how):
    key = damage(how)
    assert key in refused(lambda: FeatureDataset("pack")[list(table).index(key)])
    report = json.loads(run("inspect", "--json", "pack", status=1).stdout)
    assert key in [problem["key"] for problem in report["problems"]]


def test_a_manifest_that_is_cut_or_from_the_future_is_refused(table):
    shutil.copytree("pack", "future")
    write(
        "future/manifest.json",
        Path("pack/manifest.json").read_text().replace('"version": 2', '"version": 5'),
    )
    assert "newer featkit" in refused(FeatureDataset, "future")
    write(
        "pack/manifest.records",
        "".join(Path("pack/manifest.records").read_text().splitlines(True)[:-1]),
    )
    assert "cut short" in refused(FeatureDataset, "pack")


def as_version_1(**change):
    manifest = json.loads(Path("pack/manifest.json").read_text())
    del manifest["crc32"]
    write("pack/manifest.json", json.dumps(manifest | {"version": 1} | change))


@pytest.mark.parametrize("name", ["manifest.json", "manifest.records", "vocab.txt"])
def test_any_flipped_bit_outside_the_shards_is_detected(name):
    path = Path(shutil.copytree(ROOT / "tests/data/pack-v2", "pack"), name)
    sound = path.read_bytes()
    for place, byte in enumerate(sound[:-1]):  # The last may turn into other white space.
        for bit in (1, 2, 16):
            path.write_bytes(sound[:place] + bytes([byte ^ bit]) + sound[place + 1 :])
            with pytest.raises(featkit.DataError):
                FeatureDataset("pack")


def test_a_front_end_is_not_taken_from_a_damaged_manifest():
    featkit.pack(ROOT / "tests/data/pack-v1-front-end", "pack")
    text = Path("pack/manifest.json").read_text()
    write("pack/manifest.json", text.replace("num-mel-bins=3", "num-mel-bins=7"))
    assert "checksum is wrong" in refused(featkit.FrontEnd.from_config, "pack")


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"vocabulary": {"unit": "word"}},
        {"labels": {"a": []}},
        {"labels": {"a": 0, "b": 1, "c": 3}},
        {"labels": {"a": 1, "b": 0, "c": 2}},
        {"records": 22},
        {"front_and": {}},
    ],
    ids=str,
)
def test_a_manifest_of_version_1_gets_the_checks_that_it_allows(table, change):
    as_version_1(**change)
    assert "manifest" in refused(lambda: FeatureDataset("pack")[0])


def test_a_malformed_line_of_records_is_refused_even_with_its_checksum(table):
    write("pack/manifest.records", "a x 0\n")
    as_version_1(records=1, records_crc32=zlib.crc32(b"a x 0\n"))
    assert "the line of a is damaged" in refused(table_of, "pack")
    assert "is damaged" in refused(lambda: FeatureDataset("pack").frames)


def test_repacking_keeps_the_vocabulary_unless_another_spelling_is_asked_for(table):
    run("pack", "--unit=char", "pack", "chars")
    assert set(FeatureDataset("chars").token_ids) == {"<s>", "</s>", "<unk>", "<space>", *"tobe"}
    run("pack", "chars", "kept")
    assert files("kept") == files("chars")
    run("pack", "--unit=word", "chars", "words")
    assert FeatureDataset("words").token_ids == FeatureDataset("pack").token_ids


@pytest.mark.parametrize("count", [1, 3_000_000])
@pytest.mark.parametrize(
    ("name", "expected"), [("a.npz", [0.5, -1]), ("a.pkl", [0.5, -1]), ("a.ark", [16384, -32768])]
)
def test_integers_have_the_same_values_with_and_without_a_pack(name, expected, count):
    featkit.pack(store(name, {"utt": np.tile(np.int16([16384, -32768]), count)}), "pack")
    for source in (name, "pack"):
        assert (FeatureDataset(source)[0]["feats"].reshape(count, 2) == expected).all()


@pytest.mark.parametrize("dtype", ["u1", "?"])
def test_what_a_dataset_cannot_take_for_floats_is_cast_with_one_warning(dtype, caplog):
    featkit.pack(store("a.npz", dict.fromkeys("ab", np.ones((2, 2), dtype))), "pack")
    assert FeatureDataset("pack")[0]["feats"].tolist() == [[1, 1], [1, 1]]
    assert caplog.text.count("not scaled") == 1


def test_paths_into_a_pack_come_with_the_same_fields(table):
    lists = FeatureDataset("a.scp", text="text", labels="utt2spk", vocab="pack/vocab.txt")
    for item, expected in zip(FeatureDataset("pack", payload="path"), lists, strict=True):
        assert item.pop("path").startswith("pack/shard-")
        del expected["feats"]
        np.testing.assert_equal(item, expected)
    key = damage("flip")
    assert key in refused(list, FeatureDataset("pack", payload="path"))


@pytest.mark.parametrize("rows", [400, 30_000], ids=["short", "long"])
def test_a_compressed_pack_holds_kaldis_bytes_at_a_quarter_of_the_size(rows):
    rng = np.random.default_rng(0)
    store("a.ark", {key: rng.normal(9, 3, (rows, 80)).astype("f4") for key in "ab"})
    kaldi("copy-feats", "--compress=true", "ark:a.ark", "ark:kaldi.ark")
    kaldi("copy-feats", "ark:kaldi.ark", "ark:plain.ark")
    featkit.pack("a.ark", "floats")
    featkit.pack("a.ark", "pack", compress=True)
    with tarfile.open(*shards()) as shard:
        stored = [f"{key} ".encode() + shard.extractfile(f"{key}.cm").read() for key in "ab"]
    assert b"".join(stored) == Path("kaldi.ark").read_bytes()
    assert_same({x["key"]: x["feats"] for x in FeatureDataset("pack")}, read_ark("plain.ark"))
    assert os.path.getsize(*shards()) < 0.28 * os.path.getsize(*shards("floats"))
    for source in ("kaldi.ark", "pack"):  # Nothing is lost a second time.
        featkit.pack(source, "again", compress=True)
        assert files("again") == files("pack")
    featkit.pack("pack", "again")
    assert_same(table_of("again"), read_ark("plain.ark"))
    versions = [json.loads(files(name)["manifest.json"])["version"] for name in ("pack", "again")]
    assert versions == [3, 2]


def test_a_compressed_pack_from_audio_is_that_of_two_commands_and_shows_damage(feats):
    featkit.pack("wav.scp", "pack", compress=True, shard_size="20k")
    featkit.convert("feats.scp", "small.ark", compress=True)
    assert_same(table_of("pack"), table_of("small.ark"))
    assert featkit.inspect("pack")["problems"] == []
    assert damage("flip") in refused(list, FeatureDataset("pack"))
    featkit.pack(store("v.ark", {"vector": np.arange(3.0)}), "pack", compress=True)
    assert FeatureDataset("pack")[0]["feats"].tolist() == [0, 1, 2]
