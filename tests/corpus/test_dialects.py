"""Each dialect's own rules. tests/toolkits/test_manifest_owners.py has the owners' readers."""

import csv
import io
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.corpora import expected, json_lines, with_lists
from tests.support.files import assert_same, extract, refusal, run, wav_bytes, write
from tests.support.hugging_face import write_table
from tests.support.oracles import need

A, B = "spk1-utt1", "spk2-utt1"


def table_text(rows, separator=",", **settings):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | settings).writerows(rows)
    return text.getvalue()


def write_stereo(name, left, right):
    length = min(len(left), len(right))
    both = np.stack([left[:length], right[:length]], 1)
    soundfile.write(name, both, 16000)
    return both


# One row of each dialect, with the columns that it should use.
ROWS = {
    "NeMo": (
        {"audio_filepath": "a.wav", "duration": 9, "normalized_text": "hi", "label": "s"},
        {"audio": "audio_filepath", "text": "normalized_text", "speaker": "label"}
        | {"duration": "duration"},
    ),
    "WeNet": (
        {"key": "a", "wav": "a.wav", "txt": "hi"},
        {"key": "key", "audio": "wav", "text": "txt"},
    ),
    "SpeechBrain": (
        {"ID": "a", "duration": 1, "wav": "a.wav", "wrd": "hi"},
        {"key": "ID", "audio": "wav", "text": "wrd"},
    ),
    "Common Voice": (
        {"client_id": "s", "path": "a.wav", "sentence": "hi", "up_votes": 2, "down_votes": 0},
        {"audio": "path", "text": "sentence", "speaker": "client_id"},
    ),
    "fairseq's speech-to-text": (
        {"id": "a", "audio": "a.wav", "n_frames": 7, "tgt_text": "hi"},
        {"key": "id", "audio": "audio", "text": "tgt_text"},
    ),
    "FunASR": (
        {"key": "a", "source": "a.wav", "source_len": 90, "target": "hi", "target_len": 1},
        {"key": "key", "audio": "source", "text": "target"},
    ),
    "Hugging Face's audio folder": (
        {"file_name": "a.wav", "transcription": "hi"},
        {"audio": "file_name", "text": "transcription"},
    ),
    "a plain table": (
        {"key": "a", "source": "radio", "file_name": "old.mp3", "path": "a.wav", "text": "hi"},
        {"key": "key", "audio": "path", "text": "text"},
    ),
}


@pytest.mark.parametrize("dialect", ROWS)
def test_a_dialect_is_named_with_its_columns_however_it_is_saved(clips, dialect):
    shutil.copy(f"clips/{A}.wav", "a.wav")
    row, columns = ROWS[dialect]
    cells = [list(row), list(row.values())]
    report = featkit.inspect(write("m", json_lines([row])))
    assert (report["dialect"], report["columns"], report["problems"]) == (dialect, columns, [])
    for text in (
        json.dumps([row], indent=1),
        table_text(cells, "\t", lineterminator="\r\n"),
        "\ufeff" + table_text(cells, ";", quoting=csv.QUOTE_ALL),
        table_text([[name.upper() for name in row], cells[1]]),
    ):
        summary = featkit.extract_fbank(write("m", text), "out.ark", write_text="text")
        assert (summary.dialect, Path("text").read_text()) == (dialect, "a hi\n")
        assert_same(dict(featkit.read("out.ark")), expected({"a": clips[A]}))


def test_the_commands_say_how_they_read_a_manifest(clips):
    write("m.csv", f"path,start,end,sentence\nclips/{A}.wav,0,1,hi\n")
    columns = "audio=path, text=sentence, start, end"
    for more in (["out.ark"], ["--parts=1", "p.JOB.ark", "p.scp"]):
        assert f"read as a plain table ({columns})" in run("fbank", "m.csv", *more).stderr
    shown = run("inspect", "m.csv").stdout.decode()
    assert "a plain table" in shown and columns in shown
    assert featkit.extract_fbank("wav.scp", "out.ark").dialect == ""


# NeMo


def test_nemos_duration_is_an_upper_bound(clips):
    lines = [
        {"id": "long", "duration": 60},
        {"id": "placeholder", "duration": 100000},
        {"id": "from", "offset": 0.5, "duration": 100000},
        {"id": "beyond", "offset": 0.5, "duration": 60},
        {"id": "null", "offset": None, "duration": None},
    ]
    write("m.json", json_lines({"audio_filepath": f"clips/{A}.wav"} | line for line in lines))
    whole, rest = clips[A], clips[A][8000:]
    wanted = {"long": whole, "placeholder": whole, "from": rest, "beyond": rest, "null": whole}
    assert_same(extract("m.json"), expected(wanted))
    write("m.json", json_lines([{"audio_filepath": f"clips/{A}.wav", "offset": 60, "duration": 1}]))
    assert "starts at 60.00 s, but" in refusal("m.json")


def test_nemo_selects_channels_and_ignores_a_channel(clips):
    both = write_stereo("two.wav", clips[A], clips[B])
    lines = [
        {"id": "mean", "channel_selector": "average"},
        {"id": "right", "channel_selector": 1},
        {"id": "listed", "channel_selector": [1]},
        {"id": "ignored", "channel": 1},
    ]
    write("m.json", json_lines({"audio_filepath": "two.wav"} | line for line in lines))
    table = extract("m.json")
    assert_same({"two": table.pop("mean")}, extract("two.wav", channel="mix"))
    assert_same(table, expected({"right": both[:, 1], "listed": both[:, 1], "ignored": both[:, 0]}))
    assert "contradicts --channel 1" in refusal("m.json", channel=1)


def test_nemos_text_and_speaker_come_before_its_normalized_text_and_label(clips):
    line = {"audio_filepath": f"clips/{A}.wav", "id": "a", "normalized_text": "two", "label": "x"}
    _, texts, speakers = with_lists(write("m", json_lines([line | {"text": "2", "speaker": 7}])))
    assert (texts, speakers) == ({"a": "2"}, {"a": "7"})


def test_nemos_rows_with_skipme_are_left_out_and_counted(clips, caplog):
    marks = {"a": "", "b": "noisy", "c": 0, "d": True, "e": False}
    lines = [{"id": x, "audio_filepath": f"clips/{A}.wav", "_skipme": marks[x]} for x in marks]
    lines.append(lines[0] | {"audio_filepath": "gone.wav", "_skipme": 1})
    for text in (json_lines(lines), table_text([lines[0], *(x.values() for x in lines)])):
        caplog.clear()
        assert list(extract(write("m", text))) == ["a", "c", "e"]
        assert "m: _skipme leaves out 3 of its rows" in caplog.text
    assert "and none remains" in refusal(write("m", json_lines(lines[1:2])))


def test_nemos_text_may_be_in_a_file(clips):
    os.mkdir("far")
    write("far/a.txt", "\ufeffone\r\ntwo\r\n")
    line = {"audio_filepath": f"clips/{A}.wav", "text_filepath": "a.txt", "normalized_text": "no"}
    lines = [line | {"id": "a"}, line | {"id": "b", "text": "own"}]
    assert with_lists(write("far/m", json_lines(lines)))[1] == {"a": "one two", "b": "own"}
    for name in ("gone.txt", "echo hi |", "-", f"{os.getcwd()}/clips/{A}.wav"):
        write("m", json_lines([lines[0] | {"text_filepath": name}]))
        assert "m:1: a has its text in" in refusal("m", write_text="text")
        assert [(x.key, x.text) for x in featkit.open_corpus("m")] == [("a", None)]


@pytest.mark.slow
def test_a_dataset_and_the_written_lists_take_nemos_rules(clips):
    need("torch")
    from featkit.training import AudioDataset

    write_stereo("two.wav", clips[A], clips[B])
    lines = [{"duration": 1000, "channel_selector": "average"}, {"offset": 0.5, "duration": 100000}]
    write("m.json", json_lines({"audio_filepath": "two.wav", "text": ""} | x for x in lines))
    table = extract("m.json", write_segments="segments")
    assert Path("segments").read_text().split()[:3] == ["two", "two", "0"]
    dataset = AudioDataset("m.json", featkit.FrontEnd(), mode="test")
    assert_same({item["key"]: np.asarray(item["feats"]) for item in dataset}, table)
    assert len(AudioDataset("wav.scp", featkit.FrontEnd(), noise="m.json")) == len(clips)


# LJSpeech

LJSPEECH = [["LJ001-0001", '"Dr. Who, in 1', '"Doctor Who, in one'], ["LJ001-0002", 'so."', ""]]
LJSPEECH_TEXTS = {"LJ001-0001": '"Doctor Who, in one', "LJ001-0002": 'so."'}


@pytest.fixture
def ljspeech(clips):
    """Writes the corpus, and gives its features."""
    os.makedirs("LJSpeech-1.1/wavs")
    for key, name in zip((A, B), LJSPEECH_TEXTS, strict=True):
        shutil.copy(f"clips/{key}.wav", f"LJSpeech-1.1/wavs/{name}.wav")
    write("LJSpeech-1.1/metadata.csv", "".join("|".join(row) + "\n" for row in LJSPEECH))
    return expected(dict(zip(LJSPEECH_TEXTS, (clips[A], clips[B]), strict=True)))


def test_ljspeech_has_no_header_and_no_quoting(ljspeech):
    for audio in ("LJSpeech-1.1/metadata.csv", "LJSpeech-1.1"):
        table, texts, _ = with_lists(audio)
        assert_same(table, ljspeech)
        assert texts == LJSPEECH_TEXTS and featkit.inspect(audio)["dialect"] == "LJSpeech"
    assert with_lists(audio, text_column="text")[1] == {row[0]: row[1] for row in LJSPEECH}
    assert list(extract(audio, key_column="path")) == [f"wavs/{key}" for key in ljspeech]


def test_ljspeech_as_people_save_it(ljspeech):
    bars = Path("LJSpeech-1.1/metadata.csv").read_text()
    for text in (
        "\ufeff\n" + bars.replace("\n", "\r\n"),
        "".join(f"{key}|{text}|\n" for key, text in LJSPEECH_TEXTS.items()),  # like commands
        "".join(f"{key}.wav|{text}\n" for key, text in LJSPEECH_TEXTS.items()),
        "ID|Text|Normalised\n" + bars,
        bars.replace("\n", "|\n"),
        table_text(LJSPEECH),
        table_text(LJSPEECH, "\t"),
        table_text(LJSPEECH, "|", quoting=csv.QUOTE_ALL),
    ):
        table, texts, _ = with_lists(write("LJSpeech-1.1/train.txt", text))
        assert_same(table, ljspeech)
        assert texts == LJSPEECH_TEXTS
    assert "m:3: it has 4 columns, and should have 3" in refusal(write("m", bars + "a|b|c|d\n"))


def test_a_speaker_in_ljspeechs_third_column_is_not_taken_for_the_text(ljspeech):
    texts = dict(zip(ljspeech, ["The first of the texts.", "And the second."], strict=True))
    write(name := "LJSpeech-1.1/metadata.csv", "".join(f"{k}|{x}|anna\n" for k, x in texts.items()))
    _, found, speakers = with_lists(name, speaker_column="label")
    assert (found, set(speakers.values())) == (texts, {"anna"})


def test_ljspeechs_layout_is_told_by_its_files_and_not_by_its_ids_alone(clips):
    write("m.txt", f"{A}|one\n{B}|two\n")
    assert with_lists("m.txt", audio_root="clips")[1] == {A: "one", B: "two"}
    write("m.txt", f"wav|text\n{A}.wav|one\n")
    assert with_lists("m.txt", audio_root="clips")[1] == {A: "one"}
    for audio in (f"clips/{A}.wav", f"cat clips/{A}.w?v |"):
        assert_same(
            extract(write("list", f"LJ001-0001\t{audio}\n")), expected({"LJ001-0001": clips[A]})
        )


@pytest.mark.slow
def test_ljspeech_beside_lhotses_recipe(ljspeech):
    need("lhotse")
    from lhotse.recipes import prepare_ljspeech

    write("LJSpeech-1.1/metadata.csv", "".join(f"{k}|x|{v}\n" for k, v in LJSPEECH_TEXTS.items()))
    theirs = prepare_ljspeech("LJSpeech-1.1")
    ours = featkit.open_corpus("LJSpeech-1.1")
    for utterance, supervision in zip(ours, theirs["supervisions"], strict=True):
        assert (utterance.key, utterance.text) == (supervision.id, supervision.normalized_text)
        samples = theirs["recordings"][supervision.recording_id].load_audio()[0]
        np.testing.assert_array_equal(utterance.load()[0], samples)


# Common Voice


@pytest.mark.slow
def test_common_voice_beside_lhotses_recipe(clips):
    need("lhotse")
    from lhotse.recipes import prepare_commonvoice

    shutil.copytree("clips", "cv/en/clips")
    rows = [
        "client_id\tpath\tsentence\tup_votes\tdown_votes\tage\tgender\taccents\tvariant",
        f'x\t{A}.wav\t"He said ""no""."\t2\t0\t\t\t\t',
        f'y\t{B}.wav\t"Well, so\t2\t1\t\t\t\t',
    ]
    write("cv/en/train.tsv", "\n".join(rows) + "\n")
    theirs = prepare_commonvoice("cv", "out", languages="en", splits=["train"])["en"]["train"]
    ours = featkit.open_corpus("cv/en/train.tsv")
    for utterance, x in zip(ours, theirs["supervisions"], strict=True):
        assert (utterance.key, utterance.text, utterance.speaker) == (x.id, x.text, x.speaker)
        samples = theirs["recordings"][x.recording_id].load_audio()[0]
        np.testing.assert_array_equal(utterance.load()[0], samples)


# fairseq


def test_fairseq_has_its_root_on_the_first_line_and_its_words_beside_it(clips):
    rows = [(f"{key}.wav", len(clips[key])) for key in (A, B)]
    wanted = expected({key: clips[key] for key in (A, B)})
    root = os.path.abspath("clips")
    os.mkdir("lists")
    write("lists/train.wrd", "ONE TWO \n\n")
    for text in (
        table_text([[root], *rows], "\t"),
        "\ufeff" + table_text([["clips/"], *rows], "\t", lineterminator="\r\n"),
        table_text([[root, ""], *rows], ","),
        table_text([[root], *rows], "\t", lineterminator=".0\t\n").replace(".0", "", 1),
        table_text([[root], *rows], ";", quoting=csv.QUOTE_ALL),
    ):
        table, texts, _ = with_lists(write("lists/train.tsv", text))
        assert_same(table, wanted)
        assert texts == {A: "ONE TWO", B: ""}
    assert featkit.inspect("lists/train.tsv")["dialect"] == "fairseq"

    write("lists/train.tsv", table_text([["/old/clips"], *rows], "\t"))
    assert "--audio-root" in refusal("lists/train.tsv")
    for audio_root in ("clips", "/old=."):
        assert_same(extract("lists/train.tsv", audio_root=audio_root), wanted)
    for words, cause in (("ONE\n", "ends before the text of"), ("A\nB\nC\n", "has more lines")):
        write("lists/train.wrd", words)
        assert cause in refusal("lists/train.tsv", audio_root="clips", write_text="text")


def test_fairseq_names_a_range_of_bytes_in_a_zip(clips):
    with zipfile.ZipFile("clips/all.zip", "w") as archive:
        for key in (A, B):
            archive.write(f"clips/{key}.wav", key)
    data = Path("clips/all.zip").read_bytes()
    files = [Path(f"clips/{key}.wav").read_bytes() for key in (A, B)]
    ranges = [(data.index(file), len(file)) for file in files]
    write("train.tsv", "clips\n" + "".join(f"all.zip:{at}:{size}\t1\n" for at, size in ranges))
    wanted = expected(
        {f"all-{at}": clips[key] for (at, _), key in zip(ranges, (A, B), strict=True)}
    )
    assert_same(extract("train.tsv"), wanted)
    for made in (2, 0):
        assert featkit.extract_fbank("train.tsv", "p.JOB.ark", "p.scp", parts=2).parts_made == made
        assert_same(dict(featkit.read("p.scp")), wanted)
    write("clips/all.zip", data[: len(data) // 2])
    assert "train.tsv:3" in (message := refusal("train.tsv")) and "but the file has" in message


# Hugging Face's audio folders


def write_audio_folder(metadata):
    """Two splits with a clip each."""
    for split, key in (("train", A), ("test", B)):
        os.makedirs(f"set/{split}/audio")
        shutil.copy(f"clips/{key}.wav", f"set/{split}/audio")
        rows = [{"file_name": f"audio/{key}.wav", "id": 1, "text": f'"{key}", said', "start": 0.5}]
        cells = [list(rows[0]), *(row.values() for row in rows)]
        name = f"set/{split}/{metadata}"
        if "parquet" in metadata:
            write_table(name, {column: [value] for column, value in rows[0].items()})
        else:
            write(name, table_text(cells) if "csv" in metadata else json_lines(rows))


METADATA = pytest.mark.parametrize(
    "metadata", ["metadata.csv", "metadata.jsonl", "metadata.parquet"]
)


@METADATA
def test_an_audio_folder_gives_the_whole_files_that_its_metadata_lists(clips, metadata, caplog):
    write_audio_folder(metadata)
    shutil.copy(f"clips/{A}.wav", "set/test/unlisted.wav")
    table, texts, _ = with_lists("set")
    assert_same(table, expected({A: clips[A], B: clips[B]}))
    assert texts == {key: f'"{key}", said' for key in (A, B)}
    assert "does not list 1 of its audio files, such as set/test/unlisted.wav" in caplog.text
    assert featkit.inspect("set")["other_files"] == {".wav": 1}
    assert_same(extract(f"set/train/{metadata}"), expected({"1": clips[A][8000:]}))

    shutil.copytree("set/train", "set/dev")
    assert "--key-column path" in refusal("set")
    keys = [f"dev/audio/{A}", f"test/audio/{B}", f"train/audio/{A}"]
    assert list(extract("set", key_column="path")) == keys


def test_metadata_that_describes_only_a_corner_of_a_folder_is_passed_over(clips):
    os.mkdir("clips/extra")
    write("clips/extra/x.wav", wav_bytes(clips[A]))
    write("clips/extra/metadata.csv", "file_name,text\nx.wav,hi\n")
    assert list(extract("clips")) == [*clips, "x"]


@pytest.mark.slow
@METADATA
def test_an_audio_folder_beside_datasets(clips, metadata, monkeypatch):
    need("datasets")
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    # It imports its encoder even for a path, which it does not encode.
    for name in ("torchcodec", "torchcodec.encoders"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(AudioEncoder=None))
    shutil.copytree("clips", "set/audio")
    texts = ['"Yes," she said', "two\nlines", "naïve, 你好", "plain"]
    columns = {"file_name": [f"audio/{key}.wav" for key in clips], "text": texts}
    rows = datasets.Dataset.from_dict(columns)
    writers = {".csv": rows.to_csv, ".jsonl": rows.to_json, ".parquet": rows.to_parquet}
    writers[Path(metadata).suffix](f"set/{metadata}")
    theirs = datasets.load_dataset("audiofolder", data_dir="set", cache_dir="cache")["train"]
    theirs = theirs.cast_column("audio", datasets.Audio(decode=False))
    for audio in ("set", f"set/{metadata}"):
        for utterance, row in zip(featkit.open_corpus(audio), theirs, strict=True):
            assert utterance.text == row["text"].replace("\n", " ")
            samples, _ = soundfile.read(row["audio"]["path"], dtype="float32")
            np.testing.assert_array_equal(utterance.load()[0], samples)
