"""NeMo's tarred corpora. tests/toolkits/test_nemo_tarred.py compares with NeMo's own readers."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._corpus import index
from tests.support.corpora import expected, json_lines, tar_bytes, with_lists
from tests.support.files import assert_same, extract, refusal, run, table_of, wav_bytes, write
from tests.support.oracles import need

WHOLE = "tarred/tarred_audio_manifest.json"
# The shard, the row's name, its offset and duration, and the key that it should get.
ROWS = [
    (0, "_d_a.wav", 0.5, 0.25, "_d_a-000000500"),
    (0, "_d_b.wav", None, None, "_d_b"),
    (0, "_d_a-sub1.wav", 0, 0.375, "_d_a"),
    (1, "_d_a.wav", 0.75, 0.5, "_d_a-000000750"),
    (1, "_d_c-sub1.wav", None, None, "_d_c-sub1"),  # That is the recording's own name.
]
IN_ORDER = [ROWS[n][-1] for n in (0, 2, 1, 3, 4)]  # as the members stand


@pytest.fixture
def wanted(clips):
    """Writes the corpus, and gives the samples of each utterance."""
    audio = dict(zip(["_d_a.wav", "_d_b.wav", "_d_c-sub1.wav"], clips.values(), strict=False))
    samples, rows, members = {}, [], [{}, {}]
    for shard, name, offset, duration, key in ROWS:
        member = name if name in audio else name.replace("-sub1", "")
        members[shard][member] = wav_bytes(whole := audio[member])
        row = {"audio_filepath": name, "duration": duration or round(len(whole) / 16000, 2)}
        row |= {"id": len(rows), "text": f"wörds of {key}", "speaker": member[3], "shard_id": shard}
        rows.append(row if offset is None else row | {"offset": offset})
        samples[key] = whole[int(16000 * offset) :][: int(16000 * duration)] if duration else whole
    os.makedirs("tarred/sharded_manifests")
    for shard in (0, 1):
        write(f"tarred/audio_{shard}.tar", tar_bytes(members[shard]))
        own = [row for row in rows if row["shard_id"] == shard]
        write(f"tarred/sharded_manifests/manifest_{shard}.json", json_lines(own))
    write(WHOLE, json_lines(rows))
    return {key: samples[key] for key in IN_ORDER}


def rows_of(manifest=WHOLE):
    return [json.loads(line) for line in Path(manifest).read_text().splitlines()]


def only_whole(rows=None):
    shutil.rmtree("tarred/sharded_manifests")
    return write(WHOLE, json_lines(rows or rows_of()))


def assert_read(audio, wanted, **options):
    table, texts, speakers = with_lists(audio, **options)
    assert_same(table, expected(wanted))
    assert texts == {key: f"wörds of {key}" for key in wanted}
    assert speakers == {key: key[3] for key in wanted}


def test_the_folder_the_shards_or_the_manifests(wanted):
    for audio in (
        "tarred",
        WHOLE,
        "tarred/audio__OP_0..1_CL_.tar",
        "tarred/audio_[0..1].tar",
        "tarred/*.tar",
        "tarred/sharded_manifests/",
        "tarred/sharded_manifests/manifest__OP_0..1_CL_.json",
        write("list", "tarred/audio_0.tar\ntarred/sharded_manifests/manifest_1.json"),
    ):
        assert_read(audio, wanted)
    for audio in ("tarred/audio_1.tar", "tarred/sharded_manifests/manifest_1.json"):
        assert_read(audio, {key: wanted[key] for key in IN_ORDER[3:]})
    assert "NeMo's tarred corpus" in run("fbank", "tarred", "x.ark").stderr
    assert (
        featkit.inspect("tarred")["utterances"] == featkit.compute_cmvn(WHOLE, "x").utterances == 5
    )
    assert list(extract("tarred", key_column="id")) == list("02134")


@pytest.mark.parametrize(
    "name", ["tarred_audio_manifest.json", "train.jsonl", "tarred_audio_manifest.json.gz"]
)
@pytest.mark.parametrize("has_shard_ids", [True, False])
def test_one_manifest_under_any_name(wanted, name, has_shard_ids):
    rows = rows_of(only_whole())
    if not has_shard_ids:  # The classic loader goes by the name alone, with any folder or codec.
        rows = [rows[1], rows[4]]
        for row in rows:
            del row["shard_id"]
            row["audio_filepath"] = "/gone/" + row["audio_filepath"].replace(".wav", ".flac")
        wanted = {key: wanted[key] for key in ("_d_b", "_d_c-sub1")}
    os.remove(WHOLE)
    text = ("\ufeff" + json_lines(rows)).replace("\n", "\r\n").encode()
    write(f"tarred/{name}", gzip.compress(text) if name.endswith("gz") else text)
    for audio in ("tarred", "tarred/*.tar", f"tarred/{name}"):
        assert_read(audio, wanted)


def test_the_latest_version_counts_and_two_other_manifests_are_ambiguous(wanted):
    rows = rows_of(only_whole())
    write(WHOLE, json_lines(rows[:3]))
    write(later := WHOLE.replace(".json", "_version_1.json"), json_lines(rows))
    assert_read("tarred", wanted)
    os.rename(WHOLE, "tarred/a.json"), os.rename(later, "tarred/b.json")
    assert "Give the right manifest as AUDIO" in refusal("tarred")
    assert_read("tarred/b.json", wanted)


def test_gzipped_shards_and_shards_of_another_name(wanted):
    for shard in (0, 1):
        old = Path(f"tarred/audio_{shard}.tar")
        write(f"tarred/part-{shard:03d}.tar.gz", gzip.compress(old.read_bytes()))
        old.unlink()
    for audio in ("tarred", WHOLE):
        assert_read(audio, wanted)


def test_a_manifest_that_is_elsewhere_needs_the_audio_root(wanted, caplog):
    rows = rows_of()
    write("some.json", json_lines([rows[2], rows[3] | {"_skipme": "noisy"}, rows[4]]))
    assert "--audio-root" in refusal("some.json")
    some = {key: wanted[key] for key in ("_d_a", "_d_c-sub1")}
    assert_read("some.json", some, audio_root="tarred")
    assert "some.json: _skipme leaves out 1 of its rows" in caplog.text
    write("array.json", json.dumps([rows[2], rows[4]], indent=2))
    assert_read("array.json", some, audio_root="tarred")
    assert_read("cat some.json |", some, audio_root="tarred")
    featkit.extract_fbank("cat some.json |", "p.JOB.ark", "p.scp", parts=2, audio_root="tarred")
    assert_same(table_of("p.scp"), expected(some))


def test_nothing_is_dropped_in_silence(wanted, caplog):
    rows = rows_of()
    only_whole(rows[1:2] + rows[3:])
    assert list(extract("tarred")) == IN_ORDER[2:]
    assert "does not list 1 of the recordings in tarred/audio_0.tar" in caplog.text
    os.remove(WHOLE)
    assert list(extract("tarred/audio_0.tar")) == ["_d_a", "_d_b"]
    assert "no manifest is beside it. Each member is read whole" in caplog.text


def test_one_warning_does_not_hide_another(wanted, caplog):
    only_whole(rows_of()[1:2] + rows_of()[3:])
    os.mkdir("bare")
    write("bare/audio_0.tar", tar_bytes({"x.wav": wav_bytes(wanted["_d_b"])}))
    extract(write("list", "tarred/audio_0.tar\nbare/audio_0.tar\n"))
    assert "does not list 1" in caplog.text and "no manifest is beside it" in caplog.text


@pytest.mark.parametrize("has_shard_ids", [True, False])
def test_a_row_whose_member_is_missing_is_bad(wanted, has_shard_ids):
    lost = {"audio_filepath": "lost.wav", "duration": 1} | (
        {"shard_id": 1} if has_shard_ids else {}
    )
    only_whole([*rows_of(), lost])
    for audio in (WHOLE, "tarred"):
        assert f"{WHOLE}:6: lost.wav is not in tarred/audio_1.tar" in refusal(audio)
        assert list(extract(audio, skip_bad=1)) == IN_ORDER


def test_a_missing_shard_is_refused_with_a_hint_that_works(wanted):
    os.remove("tarred/audio_1.tar")
    for step in (lambda: None, only_whole):
        step()
        for audio in ("tarred", WHOLE):
            message = refusal(audio, skip_bad="all")
            assert "the shard tarred/audio_1.tar is missing" in message
            assert "'tarred/*.tar'" in message
        assert list(extract("tarred/*.tar")) == IN_ORDER[:3]


def test_a_missing_or_malformed_manifest_is_refused(wanted):
    os.remove(WHOLE)
    write(
        own := "tarred/sharded_manifests/manifest_1.json", '{"audio_filepath": "_d_a.wav"}\n{"a\n'
    )
    assert f"{own}:2: it is not JSON" in refusal("tarred")
    write(own, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert f"{own} is a Git LFS pointer" in refusal("tarred")
    os.remove(own)
    assert f"{own} is missing" in refusal("tarred")


def test_an_unpacked_corpus_is_read_from_its_files(wanted, voice):
    only_whole(rows_of()[1:2])
    write("tarred/_d_b.wav", wav_bytes(voice[:8000]))
    assert_same(extract(WHOLE), expected({"1": voice[:8000]}))


def test_buckets_whose_names_repeat(wanted):
    for bucket in ("bucket1", "bucket2"):
        shutil.copytree("tarred", f"all/{bucket}")
    assert "--key-column path" in refusal("all")
    keys = list(extract("all", key_column="path"))
    assert len(keys) == 10 and keys[0] == "bucket1/audio_0/_d_a-000000500"


def test_parts_follow_a_changed_offset(wanted):
    for made in (5, 0):
        assert featkit.extract_fbank("tarred", "p.JOB.ark", "p.scp", parts=5).parts_made == made
        assert_same(table_of("p.scp"), expected(wanted))
    own = Path("tarred/sharded_manifests/manifest_1.json")
    own.write_text(own.read_text().replace('"duration": 0.5', '"duration": 0.25'))
    assert featkit.extract_fbank("tarred", "p.JOB.ark", "p.scp", parts=5).parts_made >= 1
    assert len(table_of("p.scp")["_d_a-000000750"]) == 23


@pytest.mark.parametrize("audio", ["tarred/audio__OP_0..1_CL_.tar", "list"])
def test_a_dataset_and_its_cache_follow_the_manifest(wanted, monkeypatch, audio):
    need("torch")
    from featkit.training import AudioDataset

    monkeypatch.setattr(index, "_MIN_CACHED_ROWS", 1)

    write("list", "tarred/sharded_manifests/manifest_{0..1}.json\n")

    def items():
        return list(AudioDataset(audio, featkit.FrontEnd(), mode="test"))

    assert_same({item["key"]: np.asarray(item["feats"]) for item in items()}, expected(wanted))
    own = Path("tarred/sharded_manifests/manifest_0.json")
    own.write_text(own.read_text().replace("wörds", "news"))
    assert items()[0]["text"] == "news of _d_a-000000500"
