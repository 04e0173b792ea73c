"""Tables whose times, cells, paths or keys could be misread: each is read rightly, or refused."""

import csv
import os
import re
import shutil
from pathlib import Path

import pytest

import featkit
from tests.corpus.test_dialects import table_text, write_stereo
from tests.support.corpora import expected, json_lines, with_lists
from tests.support.files import assert_same, extract, refusal, wav_bytes, write


@pytest.fixture(autouse=True)
def speech(clips):
    """Writes a.wav and b.wav, each of 1.5 s, and gives the samples of a.wav."""
    first, second, *_ = (samples[:24000] for samples in clips.values())
    write("a.wav", wav_bytes(first))
    write("b.wav", wav_bytes(second))
    return first


def flags_in(hint):
    """The keywords for the flags that a hint gives."""
    found = re.findall(r"--([a-z]+-(?:column|root)) ([^\s;,`]+)", hint)
    return {flag.replace("-", "_"): value.rstrip(".") or "." for flag, value in found}


def text_of(table):
    return table if isinstance(table, str) else json_lines(table)


# Times


@pytest.mark.parametrize(
    "table",
    [
        *(
            f"id,path,{names}\nu,a.wav,0.25,1\n"
            for names in ("start_time,stop_time", "onset,offset", "tmin,tmax", "startTime,endTime")
        ),
        "ID,Filename,Start (s),End Time [sec]\nu,a.wav,0.25,1\n",
        "id,path,offset,onset,duration\nu,a.wav,1,0.25,0.75\n",
        "ID,start,stop,end_time,wav\nu,4000,16000,1.4,a.wav\n",
        [{"id": "u", "audio": {"path": "a.wav", "start": 0.25, "end": 1}}],
        [{"id": "u", "audio": {"path": "a.wav", "offset": 0.25, "duration": 0.75}}],
        [{"id": "u", "audio": {"path": "a.wav", "duration": 1.5}, "start": 0.25, "end": 1}],
    ],
)
def test_times_under_other_names_are_applied(speech, table):
    assert_same(extract(write("m", text_of(table))), expected({"u": speech[4000:16000]}))


@pytest.mark.parametrize(
    "table",
    [
        *(
            f"id,path,{names}\nu,a.wav,0.25,1\n"
            for names in ("t0,t1", "von,bis", "segStart,segEnd", "start,finish", "from,end")
        ),
        "id,path,b,a\nu,a.wav,1,0.25\n",
        "id,path,onset,duration\nu,a.wav,0.25,0.75\n",
        "id,path,where,duration\nu,a.wav,0.25,0.75\n",
        "id;path;in;out\nu;a.wav;0,25;1,0\n",
        [{"id": "u", "path": "a.wav", "segment": {"start": 0.25, "end": 1}}],
        [{"id": "u", "path": "a.wav", "timestamp": [0.25, 1]}],
        [{"id": "u", "audio": {"path": "a.wav", "t0": 0.25, "t1": 1}}],
        [{"key": "u", "wav": "a.wav", "txt": "hi", "t0": 0.25, "t1": 1}],
    ],
)
def test_unknown_times_are_refused_with_the_flags_that_apply_them(speech, table):
    message = refusal(write("m", text_of(table)), skip_bad="all")
    assert re.search("may be (a time|times)", message)
    to_cut, to_ignore = message.split("To ignore")
    assert_same(extract("m", **flags_in(to_cut)), expected({"u": speech[4000:16000]}))
    assert list(extract("m", **flags_in(to_ignore))) == ["u"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("path,a,b\na.wav,250,1000\n", "m:2: its a and b may be times"),
        ("path,a,b\na.wav,4000,16000\n", "write seconds in the columns start and end"),
        ("path,a,b\na.wav,00:00:00.25,00:00:01\n", "write seconds"),
        ("path,TC In,TC Out\na.wav,00:00:00:00,00:00:01:05\n", "write seconds"),
        ("path,span\na.wav,0.25-1.0\n", "write seconds"),
        ("path,start_ms,end_ms\na.wav,250,1000\n", "For another unit, write seconds"),
        ("path,start,end\na.wav,00:00.5,00:01\n", "Write times in seconds"),
        ("path,start,stop\na.wav,250,1000\n", "may count samples or milliseconds"),
        ("path,time,secs\na.wav,1,0.25\nb.wav,0.1,0.5\n", "rename them start and duration"),
        ("id\taudio\tn_frames\ttgt_text\nu\ta.wav:800:1600\t1600\thi\n", "ranges only of zips"),
        ("path,a,b\na.wav,0,1\nb.wav,0,0.5\n", "its a and b may be times"),
        ("path,pos,len\na.wav,1,0.25\nb.wav,0.1,0.5\n", "rename them start and duration"),
        ("path,end_ms\na.wav,1000\n", "its end_ms may be a time"),
        ("id,path,at\nu,a.wav,0.25\nv,a.wav,1\n", "m:3: its at may be a time, since line 2 has"),
        ("id,path,start\nu,a.wav,0.25\nv,a.wav,1\n", "another start, but no end"),
        ("id,path,duration\nu,a.wav,0.5\nv,a.wav,1\n", "another duration, but no start"),
        ("path,start,stop\na.wav,0,1\n", "For seconds, give --end-column stop"),
        ("path,start,stop,end\na.wav,0,16000,1\n", "m:1: it has both stop"),
        ("path,offset,start,end\na.wav,0.1,0.2,1\n", "both its offset and its start"),
        ("path,start,start,end\na.wav,0.1,0.2,1\n", "two columns named start"),
        ([{"audio": {"path": "a.wav", "start": 1}}], "may count seconds or samples"),
        (
            [{"audio_filepath": "a.wav", "start": n / 4, "duration": 1 - n / 4} for n in (1, 2)],
            "m:2: its start may be a time, since line 1 has the same recording",
        ),
    ],
)
def test_other_evidence_of_times_is_refused(table, cause):
    assert cause in refusal(write("m", text_of(table)))


@pytest.mark.parametrize(
    "table",
    [
        "id,path,age,snr,score\nu,a.wav,1,0.5,1.25\nv,a.wav,0,0.25,1\n",
        "id,path,sample_rate,frames,seconds,ms\nu,a.wav,16000,24000,1.5,1500\nv,b.wav,16000,24000,1.5,1500\n",
        "id,path,f0_min,f0_max,F1,F2\nu,a.wav,80,210,500,1500\nv,b.wav,90,250,600,1400\n",
        "id,path,start_date,end_date\nu,a.wav,2020-01-01,2020-01-02\nv,b.wav,2020-01-01,\n",
        ",id,path,x\n0,u,a.wav,0.5\n1,v,b.wav,0.25\n",
        "id,path,t0,t1\nu,a.wav,1234567.5,1234569\nv,b.wav,2345678.5,2345680\n",
        "id,path,caption\nu,a.wav,1\nv,a.wav,a dog\n",
        "id,path,start,end\nu,a.wav,,\nv,b.wav,,\n",
        [{"id": x, "path": "a.wav", "words": [{"word": "a", "start": 0, "end": 1}]} for x in "uv"],
    ],
)
def test_numbers_that_are_no_times_leave_the_files_whole(speech, table):
    found = extract(write("m", text_of(table)))
    assert list(found) == ["u", "v"]
    assert_same({"u": found["u"]}, expected({"u": speech}))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("id,path,start,end\nu,a.wav,,1\nv,b.wav,0,1\n", "m:2: it has no start, although line 3"),
        ("id,path,start,end\nu,a.wav,0,1\nv,b.wav,0,\n", "m:3: it has no end, although line 2"),
        ("id,path,start,end\nu,a.wav,0,1\nv,b.wav,,\n", "m:3: it has no start"),
        ("id,path,start,duration\nu,a.wav,0,1\nv,b.wav,0,\n", "m:3: it has no duration"),
        ("audio_filepath,offset,duration\na.wav,0,1\nb.wav,,1\n", "m:3: it has no offset"),
        ("ID,wav,start,stop\nu,a.wav,0,8000\nv,b.wav,800,\n", "m:3: it has no stop"),
        ([{"path": "a.wav", "start": 0, "end": x} for x in (1, None)], "m:2: it has no end"),
        ([{"path": "a.wav", "start": 0, "end": 1}, {"path": "b.wav", "end": 1}], "m:2: it has no"),
    ],
)
def test_an_empty_start_or_end_is_refused_where_other_rows_have_one(table, cause):
    assert cause in refusal(write("m", text_of(table)), skip_bad="all")


@pytest.mark.parametrize("odd", ["n/a,n/a", "0.25,-1", "1,0.25"])
def test_one_odd_row_does_not_hide_unknown_times(odd):
    shutil.copy("a.wav", "c.wav")
    write("m", f"path,von,bis\na.wav,0.25,1\nb.wav,{odd}\nc.wav,0.5,1\n")
    assert "its von and bis may be times" in refusal("m")


@pytest.mark.parametrize("whole", [",", "0,1.5"])
def test_unknown_times_are_found_below_any_number_of_whole_files(whole):
    rows = "".join(f"u{n},a.wav,{whole},{'en' if n < 600 else 'de'}\n" for n in range(1200))
    write("m", f"id,path,t0,t1,language\n{rows}v,b.wav,0.25,1,de\n")
    assert "m:1202: its t0 and t1 may be times" in refusal("m")


def test_times_in_samples_are_reported_as_such(speech):
    summary = featkit.extract_fbank(write("m", "wav,start,stop\na.wav,250,1000\n"), "out.ark")
    assert ("unit", "samples") in summary.columns
    assert_same(dict(featkit.read("out.ark")), expected({"a-000000016": speech[250:1000]}))


def test_the_edges_of_a_recording_can_be_filled_in(speech):
    write("m", "id,path,start,end\nu,a.wav,0,1\nv,a.wav,0.5,-1\n")
    assert_same(extract("m"), expected({"u": speech[:16000], "v": speech[8000:]}))
    write("m", "id,path,start\nu,a.wav,0\nv,a.wav,0.5\n")
    assert_same(extract("m", end_column="none"), expected({"u": speech, "v": speech[8000:]}))


# Cells and texts


@pytest.mark.parametrize(
    "table",
    [
        "file_name,text,note\na.wav,well,\nb.wav,yes, indeed,\n",
        "file_name,text,\na.wav,well,\nb.wav,yes, indeed\n",
        "path\ttext\tnote\na.wav\twell\t\nb.wav\tyes\tindeed\t\n",
    ],
)
def test_a_row_with_surplus_cells_is_refused(table):
    assert re.search("m:3: it has . columns, and the header", refusal(write("m", table)))


TEXTS = ['He said "no".', '"Yes," she said', "a\ttab", "two\nlines", '"', "plain, with a comma"]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_that_quotes_the_cells_that_need_it_is_unquoted(text, quoting):
    for names in (["path", "text"], ["text", "path"], ["path", "text", "speaker"]):
        rows = [{"path": "a.wav", "text": text}, {"path": "b.wav", "text": "next"}]
        cells = [[row.get(name, "s") for name in names] for row in rows]
        write("m", "\t".join(names) + "\n" + table_text(cells, "\t", quoting=quoting))
        found = {x.key: x.text for x in featkit.open_corpus("m")}
        assert found == {"a": " ".join(text.split()), "b": "next"}


def test_quotes_that_no_writer_needed_stay_text_and_so_do_all_of_common_voices():
    write("m", 'path\ttext\na.wav\t"Well, he said\nb.wav\tso."\n')
    assert with_lists("m")[1] == {"a": '"Well, he said', "b": 'so."'}
    write("m", 'path\ttext\na.wav\t"Yes."\nb.wav\t"Go", he said, "now"\n')
    assert with_lists("m")[1] == {"a": '"Yes."', "b": '"Go", he said, "now"'}
    write("m", 'client_id\tpath\tsentence\nx\ta.wav\t"He said ""no""."\n')
    assert with_lists("m")[1] == {"a": '"He said ""no""."'}


def test_excels_quotes_around_a_comma_are_taken_off():
    write("m", 'path\ttext\r\na.wav\t"hello, there"\r\nb.wav\tplain\r\n')
    assert with_lists("m")[1] == {"a": "hello, there", "b": "plain"}
    write("m", 'path\ttext\na.wav\t"hello, there"\nb.wav\tnot, quoted\n')
    assert with_lists("m")[1] == {"a": '"hello, there"', "b": "not, quoted"}


def test_a_list_of_words_is_joined():
    lists = {"a": ["to", " New York"], "b": [{"word": "hi", "start": 0}, {"word": "all"}]}
    write("m", json_lines({"path": f"{key}.wav", "words": x} for key, x in lists.items()))
    assert with_lists("m")[1] == {"a": "to New York", "b": "hi all"}
    write("m", json_lines([{"path": "a.wav", "text": ["one way", "another way"]}]))
    assert with_lists("m", **flags_in(refusal("m", write_text="t")))[1] == {"a": "one way"}


def test_a_text_that_is_empty_in_every_row_is_refused_where_text_is_wanted():
    write("m", "path,text,sentence\na.wav,,one\nb.wav, ,two\n")
    assert "m: its text is empty in every row" in refusal("m", write_text="t")
    assert with_lists("m", text_column="sentence")[1] == {"a": "one", "b": "two"}
    assert with_lists("m", text=write("words", "a x\nb y\n"))[1] == {"a": "x", "b": "y"}
    assert list(extract("m", write_utt2spk="speakers")) == ["a", "b"]
    assert [utterance.key for utterance in featkit.open_corpus("m")] == ["a", "b"]


# Paths


@pytest.mark.parametrize(
    ("row", "folder"),
    [
        ({"audio_filepath": "a.wav"}, "far"),
        ({"file_name": "a.wav"}, "far"),
        ({"client_id": "x", "path": "a.wav", "sentence": "hi"}, "far/clips"),
        ({"key": "a", "wav": "a.wav", "txt": "hi"}, "."),
        ({"ID": "a", "duration": 1, "wav": "a.wav"}, "."),
        ({"key": "a", "source": "a.wav", "target": "hi"}, "."),
    ],
)
def test_a_path_that_exists_in_two_places_follows_its_dialect(speech, row, folder):
    os.makedirs("far/clips")
    write("far/a.wav", wav_bytes(speech[:8000]))
    write("far/clips/a.wav", wav_bytes(speech[:4000]))
    assert_same(extract(write("far/m", json_lines([row]))), extract(f"{folder}/a.wav"))


def test_a_plain_table_is_refused_if_any_of_its_paths_means_two_files(speech):
    os.mkdir("far")
    shutil.copy("a.wav", "far")
    write("far/m", "path\nb.wav\na.wav\n")
    assert list(extract("far/m")) == ["b", "a"]  # A copy is the same audio.
    write("far/a.wav", wav_bytes(speech[:8000]))
    message = refusal("far/m")
    assert "far/m: a.wav is one file in the current folder, and another in far" in message
    write("far/m", "path\na.wav\n")
    assert "--audio-root . or --audio-root far" in refusal("far/m")
    assert_same(extract("far/m", audio_root="."), expected({"a": speech}))
    assert_same(extract("far/m", audio_root="far"), expected({"a": speech[:8000]}))


def test_nemo_takes_each_file_from_beside_its_manifest_if_it_is_there(speech):
    os.mkdir("far")
    write("far/a.wav", wav_bytes(speech[:8000]))
    write("far/m", json_lines({"audio_filepath": name} for name in ("b.wav", "a.wav")))
    assert_same(extract("far/m"), extract("b.wav") | expected({"a": speech[:8000]}))


# Keys


def test_rows_that_differ_only_by_channel_or_duration_get_keys_that_tell_them_apart(speech):
    both = write_stereo("two.wav", speech, speech[::-1])
    write("m", "path,channel\ntwo.wav,0\ntwo.wav,1\n")
    assert_same(extract("m"), expected({"two": both[:, 0], "two-ch1": both[:, 1]}))
    lines = [{"audio_filepath": "a.wav", "offset": 0.25, "duration": x} for x in (0.5, 1)]
    wanted = {"a-000000250": speech[4000:12000], "a-000000250-to000001250": speech[4000:20000]}
    assert_same(extract(write("m", json_lines(lines))), expected(wanted))
    for twice in (lines[0], lines[1]):
        assert "is on line" in refusal(write("m", json_lines([*lines, twice])))


@pytest.mark.parametrize(
    ("table", "flag", "keys"),
    [
        ("id,wav,channel\nu,two.wav,0\nu,two.wav,1\n", "none", ["two", "two-ch1"]),
        ("wav\nx/a b.wav\ny/a b.wav\n", "path", ["x/a_b", "y/a_b"]),
        ("path\nx/a b.wav\ny/a b.wav\n", "path", ["x/a_b.wav", "y/a_b.wav"]),
        (
            "path,start,end\nx/a b.wav,0,1\ny/a b.wav,0,1\ny/a b.wav,0.5,1\n",
            "path",
            ["x/a_b.wav", "y/a_b.wav", "y/a_b.wav-000000500-to000001000"],
        ),
    ],
)
def test_the_hint_for_a_repeated_key_works(speech, table, flag, keys):
    write_stereo("two.wav", speech, speech)
    for folder in "xy":
        Path(folder).mkdir()
        shutil.copy("a.wav", f"{folder}/a b.wav")
    assert f"--key-column {flag}" in refusal(write("m", table))
    assert list(extract("m", key_column=flag)) == keys
