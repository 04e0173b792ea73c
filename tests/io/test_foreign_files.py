"""An input that featkit does not read is named for what it is."""

import io
import os
import pickle
import sqlite3
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

import featkit
from tests.support.files import extract, refusal, refused, run, table_of, write
from tests.support.oracles import need

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
HTML = "\n<!DOCTYPE html>\n<html><head><title>404 Not Found</title></head></html>\n"
TEXT_GRID = 'File type = "ooTextFile"\nObject class = "TextGrid"\n\nxmin = 0\nxmax = 2.3\n'
# An Example with the feature "audio", after its length and that length's checksum.
EXAMPLE = b"\n\x10\n\x0e\n\x05audio\x12\x05\n\x03\n\x01x"


def zipped(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "contents")
    return data.getvalue()


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table clips (path)")
    return connection.serialize()


FILES = [
    ("a Git LFS pointer", LFS),
    ("a git-annex pointer", "/annex/objects/SHA256E-s123--4d7a.tar\n"),
    ("an HTML page", HTML),
    ("an HTML page", "\ufeff<HTML>\r\n<BODY>Moved</BODY>"),
    ("a server's error", '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>'),
    ("a zip archive", zipped("clips/a.wav")),
    ("an Excel workbook", zipped("[Content_Types].xml", "xl/workbook.xml")),
    ("an SQLite database", database()),
    ("an HDF5 file", b"\x89HDF\r\n\x1a\n" + bytes(88)),
    ("a MATLAB file", b"MATLAB 5.0 MAT-file, Platform: GLNXA64".ljust(124) + b"\0\1IM"),
    ("a TFRecord file", struct.pack("<QI", len(EXAMPLE), 0x25641452) + EXAMPLE + b"1234"),
    ("a safetensors file", struct.pack("<Q", 56) + b'{"a":{"dtype":"F32","shape":[0]}}'.ljust(56)),
    ("an Avro file", b'Obj\x01\x04\x14avro.codec\x08null\x16avro.schema\x10"string"'),
    ("an ORC table", b"ORC\n\x0b\n\x03\0\0\0\x12\x04\x08\x01P\0"),
    ("a Praat TextGrid", TEXT_GRID),
    ("a Praat TextGrid", b"\xfe\xff" + TEXT_GRID.encode("utf-16-be")),
    ("an ELAN annotation", '<?xml version="1.0"?>\n<ANNOTATION_DOCUMENT AUTHOR="">'),
    ("a file of subtitles", "\ufeff1\r\n00:00:01,000 --> 00:00:02,500\r\nHello\r\n"),
    ("a file of subtitles", "WEBVTT\n\n00:01.000 --> 00:02.500\nHello\n"),
    ("a file of subtitles", "[Script Info]\nTitle: a\n"),
    ("an RTTM file", "SPEAKER a 1 0.5 1.2 <NA> <NA> spk1 <NA> <NA>\n"),
    ("a 7-Zip archive", b"7z\xbc\xaf\x27\x1c\0\4"),
    ("a PDF document", "%PDF-1.7\n1 0 obj\n"),
]


@pytest.mark.parametrize(("what", "contents"), FILES, ids=[what for what, _ in FILES])
def test_as_audio_as_in_and_as_segments(clips, what, contents):
    write("x", contents)
    for message in (
        refusal("x"),
        refusal(segments="x"),
        refused(featkit.convert, "x", "out.ark"),
        refused(featkit.compute_cmvn, "x", "out.mat"),
        refused(featkit.inspect, "x"),
    ):
        assert f"x is {what}" in message and len(message.splitlines()) == 2


@pytest.mark.parametrize(("what", "contents"), [("a Git LFS pointer", LFS), ("an HTML page", HTML)])
@pytest.mark.parametrize(
    "ending", ["wav", "flac", "tar", "tar.gz", "parquet", "jsonl.gz", "csv", "scp", "ark"]
)
def test_a_stand_in_under_the_name_of_the_real_file(what, contents, ending):
    assert f" is {what}" in refusal(write(f"x.{ending}", contents))


@pytest.mark.parametrize("ending", ["npy", "npz", "pt", "parquet", "scp", "ark"])
def test_a_stand_in_for_features(ending):
    assert "is a Git LFS pointer" in refused(featkit.convert, write(f"x.{ending}", LFS), "out.ark")


@pytest.mark.parametrize(
    ("name", "contents"), [("a.tar", LFS), ("a.wav", LFS), ("a.zip", zipped("a"))]
)
def test_within_a_folder(name, contents):
    os.mkdir("corpus")
    write("corpus/README.md", "A corpus")
    write(f"corpus/{name}", contents)
    message = refusal("corpus")
    assert f"corpus/{name}" in message and ("git lfs pull" in message or "Unpack it" in message)


def test_through_a_pipe_and_from_a_recordings_command():
    assert (
        "standard input is an HTML page"
        in run("fbank", "-", "x.ark", input=HTML.encode(), status=1).stderr
    )
    write("page", HTML)
    assert "its output is an HTML page" in refusal(write("wav.scp", "a cat page |"))


def test_tables_of_features_are_foreign_only_as_audio():
    table = {"a": np.ones((3, 2), np.float32)}
    np.savez("x.npz", **table)
    np.save("a.npy", table["a"])
    write("x.pkl", pickle.dumps(table))
    for name, what in [("x.npz", ".npz file"), ("a.npy", ".npy file"), ("x.pkl", "Python pickle")]:
        assert what in (message := refusal(name)) and "the IN of convert" in message
        assert (table_of(name)["a"] == 1).all()


def test_the_remedy_for_safetensors_works():
    need("safetensors")
    import safetensors.numpy

    safetensors.numpy.save_file({"a": np.ones((3, 2), np.float32)}, "x.safetensors")
    *_, code = refused(featkit.convert, "x.safetensors", "out.ark").partition(".npz: ")
    exec(code, {"numpy": np, "safetensors": safetensors, "FILE": "x.safetensors"})
    assert table_of("x.npz")["a"].shape == (3, 2)


def test_orc_as_pyarrow_writes_it():
    need("pyarrow")
    import pyarrow.orc

    pyarrow.orc.write_table(pyarrow.table({"path": ["a.wav"]}), "x")
    assert "x is an ORC table" in refusal("x")


@pytest.mark.parametrize(
    "key", ["ORC", "WEBVTT", "SPEAKER", "version", "<html1>", "1", "Obj", "PK"]
)
def test_no_key_makes_a_list_foreign(clips, key):
    write("list", f"{key} clips/spk1-utt1.wav\n")
    write("text", f"{key} <unk> a --> b\n")
    assert list(extract("list", text="text", write_text="text.out")) == [key]
    assert Path("text.out").read_text() == f"{key} <unk> a --> b\n"
    assert list(table_of("out.ark")) == [key]
