"""Lists, manifests and shards past a limit are refused quickly, and in little memory."""

import json
import os
import resource
import subprocess

import numpy as np
import pytest

from featkit import _limits as limits
from tests.stress import excess
from tests.support.corpora import cut_of, expected, json_lines, with_lists
from tests.support.files import assert_same, extract, refusal, run, wav_bytes, write
from tests.support.oracles import need, program

OF_CORPORA = ("BLANK", "PROBLEMS", "JSON", "TRANSFORMS", "TAR", "RECORD")


def capped_refusal(*arguments, memory=excess.MEMORY, **settings):
    """The time is the processor's, so that a busy machine does not fail the test."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    said = run(*arguments, "--jobs=1", "out.ark", status=1, preexec_fn=cap, **settings).stderr
    assert not os.path.exists(os.path.join(settings.get("cwd", "."), "out.ark"))
    return said


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    excess.write_inputs(folder := tmp_path_factory.mktemp("excess"))
    return folder


@pytest.mark.slow
@pytest.mark.only_with("linux")
@pytest.mark.parametrize(
    ("arguments", "message"), [x[1:] for x in excess.CASES if x[0].startswith(OF_CORPORA)], ids=str
)
def test_a_corpus_past_a_limit_is_refused(inputs, arguments, message):
    assert message in capped_refusal(*arguments, cwd=inputs)


def test_blank_lines_up_to_the_limit_make_no_difference(clips):
    lines = (f"{key} clips/{key}.wav" + "\n" * limits.BLANK_RUN for key in list(clips)[:2])
    assert list(extract(write("wav.scp", "".join(lines)))) == list(clips)[:2]


def test_json_may_be_nested_just_as_deep_as_the_limit(clips):
    custom = "[" * (limits.JSON_DEPTH - 2) + "]" * (limits.JSON_DEPTH - 2)
    cut = cut_of("spk1-utt1") | {"custom": {"a": json.loads(custom)}}
    extract(write("cuts.jsonl", json_lines([cut])), write_cuts="new.jsonl")
    with open("new.jsonl") as file:
        assert json.load(file)["custom"] == cut["custom"]
    cut["custom"] = {"a": cut["custom"]}
    assert "cuts.jsonl:1: its JSON is nested" in refusal(write("cuts.jsonl", json_lines([cut])))


def test_a_recording_may_have_just_as_many_transforms_as_the_limit(clips):
    cut, inverted = cut_of("spk1-utt1"), {"name": "Volume", "kwargs": {"factor": -1}}
    cut["recording"]["transforms"] = [inverted] * limits.TRANSFORMS
    table = extract(write("cuts.jsonl", json_lines([cut])))
    assert_same(table, expected({"spk1-utt1": clips["spk1-utt1"][:16000]}))
    cut["recording"]["transforms"].append(inverted)
    assert "has 33 transforms" in refusal(write("cuts.jsonl", json_lines([cut])))


def made_by_tar(blocks, *names):
    arguments = [program("tar"), "-C", "clips", "-b", str(blocks), "-cf", "-", *names]
    return subprocess.run(arguments, check=True, capture_output=True).stdout


@pytest.mark.parametrize("blocks", [1, 126, 256, 2048, 32768])
def test_a_tar_with_large_records_is_read(clips, blocks):
    first, *others = (f"{key}.wav" for key in clips)
    write("x.tar", made_by_tar(20, first) + b"".join(made_by_tar(blocks, x) for x in others))
    assert_same(extract("x.tar"), expected(clips))
    assert_same(extract("cat x.tar |"), expected(clips))


def test_padding_that_could_be_an_unfinished_download_is_refused_as_either(clips):
    message = refusal(write("x.tar", made_by_tar(1000, "spk1-utt1.wav")))
    assert "unfinished download or the padding of an unusual `tar -b`" in message


def write_table(columns, **settings):
    need("pyarrow")
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), "x.parquet", compression="zstd", **settings)
    return "x.parquet"


@pytest.mark.slow
@pytest.mark.only_with("linux")
@pytest.mark.parametrize("column", ["text", "id", "audio"])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_huge_cell_of_parquet_is_refused_before_it_is_unpacked(voice, column, use_dictionary):
    columns = {"id": ["a", "b"], "audio": [wav_bytes(voice)] * 2, "text": ["yes", "no"]}
    columns[column][1] = (b"a" if column == "audio" else "a") * excess.MEMORY
    name = write_table(columns, use_dictionary=use_dictionary, write_statistics=False)
    said = capped_refusal("fbank", "--write-text=text", name)
    assert f"x.parquet: a page of its column {column} unpacks to" in said


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_audio_that_is_stored_at_its_size_may_fill_a_larger_page(monkeypatch, version):
    monkeypatch.setattr(limits, "PARQUET_PAGE_BYTES", 10_000)
    noise = np.random.default_rng(0).integers(-999, 999, (3, 16000), np.int16)
    columns = {"id": [*"abc"], "audio": [*map(wav_bytes, noise)], "text": ["x", "y", "z"]}
    settings = {"data_page_version": version, "write_page_checksum": True}
    table, texts, _ = with_lists(write_table(columns, **settings))
    assert_same(table, expected(dict(zip("abc", noise, strict=True))))
    assert texts == {"a": "x", "b": "y", "c": "z"}
    columns["text"] = [["word"] * 2000] * 3
    assert "a page of its column text" in refusal(write_table(columns, **settings))
