"""Flat manifests: how they are saved, named by flags and refused. See also test_dialects.py."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.records import RecordFile, json_items
from featkit._io.text import InputProblems
from tests.support.corpora import expected, json_lines, tar_bytes, with_lists
from tests.support.data_dirs import read_list
from tests.support.files import assert_same, extract, refusal, refused, run, wav_bytes, write

A, B = "spk1-utt1", "spk2-utt1"


def nemo(key, **more):
    return {"audio_filepath": f"clips/{key}.wav", "text": f"said {key}", **more}


def test_nemo_keys_come_from_the_path_and_the_offset(clips):
    whole = round(len(clips[A]) / 16000, 2) - 0.01
    lines = [
        nemo(A, duration=whole, speaker=3),
        nemo(A, offset=0.25, duration=0.5),
        nemo(B, duration=0.5),
        nemo(B, offset=0.75),
    ]
    table, texts, speakers = with_lists(write("m.json", json_lines(lines)))
    cuts = {
        f"clips/{A}": clips[A],  # A rounded duration is the whole file.
        f"clips/{A}-000000250": clips[A][4000:12000],
        f"clips/{B}": clips[B][:8000],
        f"clips/{B}-000000750": clips[B][12000:],
    }
    assert_same(table, expected(cuts))
    assert list(texts.values()) == [f"said {key}" for key in (A, A, B, B)]
    assert list(speakers.values()) == ["3", *list(cuts)[1:]]


def test_an_end_that_the_file_does_not_have_is_refused(clips):
    message = refusal(write("m.json", json_lines([{"wav": f"clips/{B}.wav", "end": 60}])))
    assert f"m.json:1: {B} ends at 60.00 s, but" in message


def test_relative_paths_start_here_or_at_the_manifest_or_at_the_root(clips):
    wanted = expected({f"clips/{A}": clips[A]})
    os.makedirs("far/away")
    write("far/m.json", json_lines([nemo(A)]))
    assert_same(extract("far/m.json"), wanted)
    shutil.move("clips", "far")
    assert_same(extract("far/m.json"), wanted)
    shutil.move("far/clips", "far/away")
    message = refusal("far/m.json")
    assert "far/m.json:1" in message and "--audio-root" in message
    assert_same(extract("far/m.json", audio_root="far/away"), wanted)
    assert list(extract("wav.scp", audio_root="far/away")) == list(clips)
    write("m.csv", f"id,wav\nclips/{A},/old/disk/{A}.wav")
    assert_same(extract("m.csv", audio_root="/old/disk/=far/away/clips"), wanted)


def test_wenets_list_has_keys_times_and_commands(clips):
    lines = [
        {"key": "a", "wav": f"clips/{A}.wav", "txt": "你好"},
        {
            "key": "b",
            "wav": f"echo >> runs; cat clips/{B}.wav |",
            "txt": "",
            "start": 0,
            "end": 0.5,
        },
        {
            "key": "c",
            "wav": f"echo >> runs; cat clips/{B}.wav |",
            "txt": "x\ny",
            "start": 0.5,
            "end": 1,
        },
    ]
    write("data.list", json_lines(lines))
    assert "is a command" in refusal("data.list", allow_commands=False)
    table, texts, _ = with_lists("data.list")
    assert_same(table, expected({"a": clips[A], "b": clips[B][:8000], "c": clips[B][8000:16000]}))
    assert texts == {"a": "你好", "b": "", "c": "x y"} and Path("runs").read_text() == "\n"


def test_speechbrains_ranges_are_samples_at_the_files_own_rate(clips):
    write("clips/slow.wav", wav_bytes(clips[A], 8000))
    rows = ["ID, duration, wav, start, stop, spk_id, wrd"]
    rows += [
        'a, 1.0, $data_root/slow.wav, 1001, 9003, s1, "yes, ""no"""',
        "b,9,{data_root}/slow.wav,5,5,s2,",
    ]
    by_id = {
        "a": {
            "wav": {"file": "{data_root}/slow.wav", "start": 1001, "stop": 9003},
            "spk_id": "s1",
            "wrd": 'yes, "no"',
        },
        "b": {"wav": {"file": "{data_root}/slow.wav", "start": 5}, "spk_id": "s2", "wrd": ""},
    }
    wanted = expected({"a": clips[A][1001:9003], "b": clips[A][5:]}, sample_rate=8000)
    for text in ("\n".join(rows), json.dumps(by_id, indent=2), json.dumps(by_id)):
        table, texts, speakers = with_lists(
            write("train", text), audio_root="clips", segment_rounding="truncate"
        )
        assert_same(table, wanted)
        assert texts == {"a": 'yes, "no"', "b": ""} and speakers == {"a": "s1", "b": "s2"}


def test_common_voice_has_its_audio_in_clips_and_quotes_that_are_text(clips):
    os.mkdir("cv")
    shutil.move("clips", "cv")
    rows = [
        "client_id\tpath\tsentence\tup_votes\taccents",
        f'x\t{A}.wav\t"Well, he said\t2\t',
        f'y\t{B}.wav\t"Yes."\t0',
    ]
    table, texts, speakers = with_lists(write("cv/train.tsv", "\n".join(rows)))
    assert_same(table, expected({A: clips[A], B: clips[B]}))
    assert texts == {A: '"Well, he said', B: '"Yes."'} and speakers == {A: "x", B: "y"}


TABLE = f"id,wav,start,end,text\na,clips/{A}.wav,0.25,1,one\nb,clips/{B}.wav,0,0.5,two\n"
RECORDS = [
    {"id": "a", "wav": f"clips/{A}.wav", "start": 0.25, "end": 1, "text": "one"},
    {"id": "b", "wav": f"clips/{B}.wav", "start": "0", "end": 0.5, "text": "two"},
]
SAVED = {
    "a BOM and CRLF": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "tabs": TABLE.replace(",", "\t"),
    "bars": TABLE.replace(",", "|"),
    "semicolons and decimal commas": TABLE.replace(",", ";").replace("0.", "0,"),
    "a title and empty rows": "sep=,\nMy corpus,,,,\n\n" + TABLE.replace("one\n", "one\n,,,,\n\n"),
    "capitals": TABLE.replace("id,wav,start,end,text", "ID, Wav ,Start Time,END,Text"),
    "all quoted": "".join('"' + x.replace(",", '"\t"') + '"\n' for x in TABLE.splitlines()),
    "joined by cat": TABLE.replace("\nb,", "\n\ufeffid,wav,start,end,text\nb,"),
    "gzip": gzip.compress(TABLE.encode()),
    "lines with a BOM, CRLF and gaps": "\ufeff\r\n" + json_lines(RECORDS).replace("\n", "\r\n\r\n"),
    "an array": json.dumps(RECORDS, indent=1),
    "objects over many lines": "\n".join(json.dumps(x, indent=1) for x in RECORDS),
    "gzipped lines": gzip.compress(json_lines(RECORDS).encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_manifest_as_people_save_it_reads_as_the_clean_one(clips, how):
    table, texts, _ = with_lists(write("manifest", SAVED[how]))
    assert_same(table, expected({"a": clips[A][4000:16000], "b": clips[B][:8000]}))
    assert texts == {"a": "one", "b": "two"}


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_json_is_the_same_wherever_its_blocks_end(size):
    text = json.dumps({'k"1': {"a": [1, "]}"]}, "k2": {}}, indent=1)
    blocks = (text[at : at + size] for at in range(0, len(text), size))
    found = list(
        json_items(blocks, RecordFile("x", "", Inputs(ChildProcesses()), InputProblems()), "{")
    )
    assert found == [(2, {"id": 'k"1', "a": [1, "]}"]}), (8, {"id": "k2"})]


def test_a_manifest_comes_through_a_pipe(clips):
    run("fbank", "-", "piped.ark", input=SAVED["gzipped lines"])
    assert_same(dict(featkit.read("piped.ark")), extract(write("m.csv", TABLE)))


def test_flags_name_the_columns(clips):
    record = {
        "name": "a",
        "sound": f"clips/{A}.wav",
        "t0": 0.5,
        "t1": 1,
        "meta": {"who": "J S"},
        "asr": "hi",
    }
    write("m.jsonl", json_lines([record]))
    assert "no column of audio, but only name, sound" in refusal("m.jsonl")
    names = {
        "key": "name",
        "audio": "Sound",
        "start": "t0",
        "end": "t1",
        "text": "asr",
        "speaker": "meta.who",
    }
    flags = {f"{role}_column": name for role, name in names.items()}
    table, texts, speakers = with_lists("m.jsonl", **flags)
    assert_same(table, expected({"a": clips[A][8000:16000]}))
    assert (texts, speakers) == ({"a": "hi"}, {"a": "J_S"})
    assert "no said, the --text-column" in refusal("m.jsonl", **flags | {"text_column": "said"})
    assert "m.csv:1: it has no column of audio" in refusal(write("m.csv", "name,sound\na,b.wav\n"))


def test_a_channel_and_a_list_of_files_are_applied(clips):
    length = min(len(clips[A]), len(clips[B]))
    soundfile.write("two.wav", np.stack([clips[A][:length], clips[B][:length]], 1), 16000)
    write("a.wav", wav_bytes(clips[A][:length]))
    write("b.wav", wav_bytes(clips[B][:length]))
    lines = [
        {"id": "x", "wav": "two.wav", "channel": "B"},
        {"id": "y", "wav": ["a.wav", "b.wav"], "channel": 1},
    ]
    assert_same(
        extract(write("m", json_lines(lines))), expected(dict.fromkeys("xy", clips[B][:length]))
    )


BAD_LINES = {
    '{"id": "b", "wav": ': "it is not JSON",
    "[1]": "it is JSON, but no object",
    '{"id": "a", "wav": "x.wav"}': "a is on line 1 too",
    '{"id": "b c", "wav": "x.wav"}': "the key 'b c' contains white space",
    '{"id": "b", "wav": ""}': "its wav names no file",
    '{"id": "b", "wav": "x\\u0000"}': "its audio is 'x\\x00', which is not text",
    '{"id": "b", "wav": "x.wav", "start": 2, "end": 1}': "it ends at 1 s, which is not after",
    '{"id": "b", "wav": "x.wav", "start": -1, "end": 1}': "it starts at -1 s",
    '{"id": "b", "wav": "x.wav", "start": NaN, "end": 1}': "its start is nan, which is not",
    '{"id": "b", "wav": "x.wav", "start": "1,5", "end": 2}': "its start is '1,5'",
    '{"id": "b", "wav": "x.wav", "start": 0, "stop": 1.5}': "its stop is 1.5, which is not a count",
}


def test_bad_lines_are_refused_together_with_their_places_and_never_skipped(clips):
    write("m.jsonl", json_lines(RECORDS[:1]) + "\n".join(BAD_LINES))
    message = refusal("m.jsonl", skip_bad="all")
    for number, cause in enumerate(BAD_LINES.values(), 2):
        assert f"m.jsonl:{number}: {cause}" in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE + "c,x.wav,0,1,three,four\n", "m:4: it has 6 columns, and the header 5"),
        (TABLE + 'c,x.wav,0,1,"three\nd,x.wav,0,1,four\n', "m:4: its quotes do not match"),
        (TABLE + "c,x.wav,0.5\n", "m:4: it ends before its column"),
        ("".join(sorted(TABLE.splitlines(True))), "m:1: it looks like data"),
        ("id,wav\na,$clean/a.wav\nb,$noisy/a.wav\n", "m:3: its path starts from noisy"),
        (f"id,wav,channel\na,clips/{A}.wav,1.0\n", "has no channel 1"),
        (f"id,wav,channel\na,clips/{A}.wav,b\n", "has no channel 1"),
        (f"id,wav,channel\na,clips/{A}.wav,-1\n", "m:2: its channel is '-1'"),
        ('id|wav|text\na|a.wav|"He said\nb|b.wav|so."\n', "m:2: a quote that opens here"),
        ("id,wav,start_ms,end\na,a.wav,5,7\n", "m:1: its start_ms may be a time"),
        ("id;wav;start;stop\na;a.wav;8.000;32.000\n", "With a stop, times are samples"),
        (TABLE.partition("\n")[0], "m lists no utterance"),
        (json.dumps(RECORDS, indent=1)[:-2], "truncated: its closing ] is missing"),
        (json.dumps(RECORDS, indent=1).replace('"two"', "two"), "m:14: it is not JSON"),
        (gzip.compress(TABLE.encode(), mtime=0)[:-9], "m: its gzip stream is truncated"),
        (TABLE.encode("utf-16"), "this is UTF-16"),
    ],
)
def test_a_broken_manifest_is_refused(clips, text, cause):
    assert cause in refusal(write("m", text))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"wav": "https://example.invalid/a.wav"}, "curl -sSfL https://example.invalid/a.wav |"),
        ({"wav_opts": "start:1 stop:2"}, "m:2: b has the wav_opts"),
        ({"channel_selector": "left"}, "m:2: b has the channel_selector 'left'"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name_or_skipped(clips, more, cause):
    write("m", json_lines([RECORDS[0], RECORDS[1] | more]))
    assert cause in refusal("m")
    assert list(extract("m", skip_bad=1)) == ["a"]


def test_a_file_in_the_wrong_place_is_named_for_what_it_is(clips):
    write("m.jsonl", json_lines(RECORDS))
    write("x.tar", tar_bytes({"a.txt": b"a"}))
    assert "m.jsonl is a JSON manifest, not a list" in refusal("scp:m.jsonl")
    assert "x.tar is a tar archive, not a list" in refusal("scp:x.tar")
    assert "x.tar is a tar archive, not a list" in refusal(segments="x.tar")
    assert "m.jsonl is a manifest of audio, not of segments" in refusal(segments="m.jsonl")
    assert "headerless PCM" in refusal(write("speech.bin", clips[A].tobytes()))
    for name, cause in [
        ("m.jsonl", "JSON manifest"),
        ("x.tar", "tar archive"),
        ("wav.scp", "is audio"),
    ]:
        assert cause in refused(featkit.convert, name, "x.ark")


def test_a_wav_scp_with_tabs_may_be_named_like_a_table(clips):
    for name, key in [("wav.tsv", "a"), ("list", "audio"), ("wav.csv", "a,b")]:
        assert list(extract(write(name, f"{key}\tclips/{A}.wav\n"))) == [key]


def test_times_that_tell_where_a_clip_came_from_need_not_cut_it(clips):
    times, wanted = {"id": "a", "start_time": 0.4, "end_time": 1}, expected({"a": clips[A]})
    assert_same(extract(write("m", json_lines([nemo(A) | times]))), wanted)
    write("m", json_lines([{"wav": f"clips/{A}.wav"} | times]))
    assert_same(extract("m", start_column="none", end_column="none"), wanted)


def test_inspect_cmvn_and_parts_take_a_manifest(clips):
    table = extract(write("m.csv", TABLE), write_segments="segments", write_text="text")
    report = featkit.inspect("m.csv")
    assert (report["kind"], report["utterances"], report["hours"]) == ("audio", 2, 1.25 / 3600)
    featkit.compute_cmvn("m.csv", "of_audio")
    featkit.compute_cmvn("out.ark", "of_features")
    assert Path("of_audio").read_bytes() == Path("of_features").read_bytes()
    lists = {"write_segments": "segments2", "write_text": "text2"}
    for made in (2, 0):
        assert (
            featkit.extract_fbank("m.csv", "p.JOB.ark", "p.scp", parts=2, **lists).parts_made
            == made
        )
        assert_same(dict(featkit.read("p.scp")), table)
        assert [*map(read_list, lists.values())] == [read_list("segments"), read_list("text")]
