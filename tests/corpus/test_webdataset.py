"""Which members of a tar shard belong together, and keys where names repeat."""

import gzip
import os
import re
import shutil
from pathlib import Path

import pytest

import featkit
from featkit._corpus.shards import tar
from tests.support.corpora import expected, shard_members, tar_bytes, with_lists, write_parquet
from tests.support.files import assert_same, extract, refusal, table_of, wav_bytes, write
from tests.support.oracles import need

PACKINGS = pytest.mark.parametrize("packing", [bytes, gzip.compress])


def shard_of(names, voice, packing=bytes):
    """Each text holds its member's name."""
    contents = {
        ".wav": lambda name: wav_bytes(voice[:800]),
        ".txt": str.encode,
        "json": lambda name: b'{"text": "%s"}' % name.encode(),
        ".cls": lambda name: b"1",
    }
    members = {name: contents[name[-4:]](name) for name in names.split()}
    return write("x.tar", packing(tar_bytes(members)))


def texts_of(audio, **options):
    return {utterance.key: utterance.text for utterance in featkit.open_corpus(audio, **options)}


@pytest.mark.parametrize("name", ["x.tar", "x.tar.gz"])
@pytest.mark.parametrize("audio", ["wav", "audio.wav"])
@pytest.mark.parametrize("text", ["txt", "normalized.txt", "meta.json"])
def test_samples_are_those_of_webdatasets_reader(clips, name, audio, text):
    need("webdataset")
    import webdataset

    with webdataset.TarWriter(name) as writer:
        for key in clips:
            sample = {"__key__": f"v1.0/{key}", audio: Path(f"clips/{key}.wav").read_bytes()}
            if text == "meta.json":
                sample[text] = {"text": f"words of {key}", "speaker": key[:4]}
            else:
                sample |= {text: f"words of {key}", "meta.json": {"speaker": key[:4]}}
            writer.write(sample)
    theirs = {x["__key__"]: x for x in webdataset.WebDataset(name, shardshuffle=False).decode()}
    table, texts, speakers = with_lists(name)
    assert_same(table, {key: featkit.FrontEnd()(x[audio]) for key, x in theirs.items()})
    assert texts == {key: x["meta.json"].get("text") or x[text] for key, x in theirs.items()}
    assert speakers == {key: x["meta.json"]["speaker"] for key, x in theirs.items()}
    assert list(extract(name)) == list(theirs)  # The keys are the same when no text is wanted.


@PACKINGS
@pytest.mark.parametrize(
    ("names", "texts"),
    [
        ("a.wav a.meta.json a.txt", {"a": "a.txt"}),
        ("a.meta.json a.audio.wav", {"a": "a.meta.json"}),
        ("a.audio.wav a.cls", {"a": None}),
        (
            "a.audio.wav b.audio.wav b.meta.json a.meta.json",
            {"a": "a.meta.json", "b": "b.meta.json"},
        ),
        ("a.x.wav a.y.wav a.meta.json", {"a.x": "a.meta.json", "a.y": "a.meta.json"}),
        ("a.noisy.wav a.wav a.txt", {"a.noisy": "a.txt", "a": "a.txt"}),
        ("a.wav a.phones.txt a.json", {"a": "a.json"}),
        ("a.wav a.txt __meta__/b.json", {"a": "a.txt"}),
        # WeNet's keys, also in the order in which a folder happens to be listed.
        ("a.b.wav", {"a.b": None}),
        ("a.b.txt a.b.wav", {"a.b": "a.b.txt"}),
        ("a.b.cls a.b.wav", {"a.b": None}),
        ("a.1.wav a.txt", {"a.1": "a.txt"}),
        ("a.x.wav a.y.txt b.wav a.y.wav a.x.txt", {"a.x": "a.x.txt", "b": None, "a.y": "a.y.txt"}),
        ("a.wav a.x.txt a.x.wav", {"a": None, "a.x": "a.x.txt"}),
    ],
)
def test_the_other_members_tell_where_a_key_ends(voice, packing, names, texts):
    assert texts_of(shard_of(names, voice, packing)) == texts
    assert list(extract("x.tar")) == list(texts)


@pytest.mark.parametrize(
    ("names", "lost"),
    [
        ("a.x.wav a.x.txt a.y.txt", "a.y"),
        ("a.wav a.txt a.1.txt", "a.1"),
        ("a.wav a.txt a.x.txt b.wav b.txt", "a.x"),
        ("a.audio.wav a.meta.json b.meta.json", "b.meta"),
    ],
)
def test_a_text_whose_audio_is_lost_is_not_taken_for_a_field(voice, names, lost):
    assert re.search(f"x.tar: {lost} has a .* but no audio", refusal(shard_of(names, voice)))


def test_one_of_two_texts_must_be_chosen(voice, caplog):
    shard_of("a.wav a.src.txt a.tgt.txt", voice)
    assert "it has no text" in refusal("x.tar", write_text="text")
    assert "--text-column src.txt" in caplog.text
    assert texts_of("x.tar", text_column="tgt.txt") == {"a": "a.tgt.txt"}


def test_a_field_that_comes_too_late_is_not_dropped(voice, monkeypatch):
    monkeypatch.setattr(tar, "_MAX_WAITING", 1)
    shard_of("a.wav b.wav c.wav a.meta.json", voice)
    assert "a.meta.json: it stands too far behind" in refusal("x.tar", write_utt2spk="x")


# Names that repeat


@pytest.fixture
def numbered(clips):
    """Each shard counts its samples from 0. Gives the samples under the keys by path."""
    wanted = {}
    for key, label in zip(clips, ["en/s0", "en/s1", "fr/s0", "fr/s1"], strict=True):
        os.makedirs(f"all/{label[:2]}", exist_ok=True)
        members = {"0.wav": wav_bytes(clips[key]), "0.txt": label.encode()}
        write(f"all/{label}.tar", tar_bytes(members))
        wanted[f"{label}/0"] = clips[key]
    return wanted


def test_the_hint_for_names_that_repeat_across_shards_works(numbered):
    write("list", "".join(f"pipe:cat 'all/{key[:-2]}.tar'\n" for key in numbered))
    for audio in ("all", "all/*/*.tar", "list"):
        message = refusal(audio)
        assert "the key 0 comes twice" in message and "--key-column path" in message
        table, texts, _ = with_lists(audio, key_column="path")
        assert_same(table, expected(numbered))
        assert texts == {key: key[:-2] for key in numbered}
    featkit.extract_fbank("all", "p.JOB.ark", "p.scp", parts=2, key_column="path")
    assert_same(table_of("p.scp"), expected(numbered))
    assert list(extract("all/en/s{0..1}.tar", key_column="path")) == ["s0/0", "s1/0"]


def test_keys_by_path_tell_extensions_apart(voice):
    write("x.tar", tar_bytes({"a.wav": wav_bytes(voice), "a.wave": wav_bytes(voice)}))
    shutil.copy("x.tar", "x.tgz")
    keys = list(extract(write("list", "x.tar\nx.tgz"), key_column="path"))
    assert keys == ["x.tar/a", "x.tar/a.wave", "x.tgz/a", "x.tgz/a.wave"]
    assert "listed once" in refusal(write("list", "x.tar\nx.tar"), key_column="path")


# Shards beside audio files


@pytest.mark.parametrize("ending", ["tar", "tar.gz", "parquet"])
@pytest.mark.parametrize("loose", ["sample.wav", "spk1-utt1.wav"])
def test_a_loose_clip_does_not_hide_the_shards(clips, ending, loose):
    os.makedirs("corpus/data")
    if ending == "parquet":
        need("pyarrow")
        write_parquet("corpus/data/s.parquet", clips)
    else:
        data = tar_bytes(shard_members(clips))
        write(f"corpus/data/s.{ending}", gzip.compress(data) if "gz" in ending else data)
    shutil.copy("clips/spk1-utt1.wav", f"corpus/{loose}")
    message = refusal("corpus")
    assert f"such as corpus/{loose}, and also shards with other audio" in message
    assert_same(extract(re.search("give '(.*?)'", message)[1]), expected(clips))


def test_an_unpacked_archive_or_one_without_audio_is_passed_over(clips):
    os.rename(shutil.make_archive("download", "gztar", ".", "clips"), "clips/download.tar.gz")
    write("clips/code.tar", tar_bytes({"run.sh": b"ls"}))
    write("clips/broken.tgz", b"junk")
    assert_same(extract("clips"), expected(clips))
