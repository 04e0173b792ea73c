"""Files that people give to featkit, but that it does not read: what each is, and what to do.

Without this table, a zip or a saved error page would be reported as a list with bad lines. Every
list is checked against it, so no signature may match a line of a list, whatever its key. A new
row may need a mark in `_FOREIGN_MARKS` in `file_types.py`.
"""

import os
import re
from typing import NamedTuple


class ForeignType(NamedTuple):
    description: str  # as in "x is a zip archive"
    remedy: str
    signature: bytes = b""  # a regular expression for the start of such a file
    # These name a binary file too, for a format that has no sure signature.
    extensions: tuple[str, ...] = ()


_DOWNLOAD_AGAIN = "A download has saved it in place of the data. Check the address and the login."
_UNPACK = "Unpack it, and give the folder."
_EXPORT = (
    "Export what it holds: audio as files or as Parquet, and features as .npy files or through "
    "featkit.write."
)
_TO_PARQUET = "Convert it to Parquet, with a column of audio or of paths."
_SAVE_AS_CSV = "Save the sheet as CSV, with a header and a column of audio paths."
_TO_SEGMENTS = (
    "It has times, but no audio. Write them as lines of KEY RECORDING START END for --segments, "
    "any words as KEY WORDS for --text, and give the recordings as AUDIO."
)
_ZIP = rb"PK\x03\x04.{26}"  # The name of the first member follows.
_XML_DECLARATION = rb"\s*(<\?xml [^>]*>\s*)?"

# The first that matches counts.
_FOREIGN_TYPES = (
    # Stand-ins for the real file
    ForeignType(
        "a Git LFS pointer, and not the file that it stands for",
        "Fetch the file with `git lfs pull` in its repository.",
        rb"version https://(git-lfs|hawser)\.github\.com/spec/",
    ),
    ForeignType(
        "a git-annex pointer, and not the file that it stands for",
        "Fetch the file with `git annex get`.",
        rb"(/annex/objects|[./]*\.git/annex/objects)/\S+\s*\Z",
    ),
    ForeignType(
        "an HTML page",
        _DOWNLOAD_AGAIN,
        _XML_DECLARATION + rb"(<!--.*?-->\s*)?(?i:<!doctype html|<html[\s>])",
    ),
    ForeignType("a server's error message", _DOWNLOAD_AGAIN, _XML_DECLARATION + rb"<Error>\s*<"),
    # Archives
    ForeignType(
        "an Excel workbook",
        _SAVE_AS_CSV,
        _ZIP + rb"(xl/|.*xl/(workbook|worksheets|_rels|theme))",
        (".xlsx", ".xlsm", ".xlsb", ".xls"),
    ),
    ForeignType(
        "an OpenDocument spreadsheet",
        _SAVE_AS_CSV,
        _ZIP + rb"mimetypeapplication/vnd\.oasis\.opendocument\.spreadsheet",
    ),
    ForeignType(
        "an Office document",
        "Save it as plain text, or as CSV if it is a table.",
        rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1|"
        + _ZIP
        + rb"(\[Content_Types\]\.xml|_rels/|docProps/)",
    ),
    ForeignType("a zip archive", _UNPACK, rb"PK(\x03\x04|\x07\x08)"),
    ForeignType("a 7-Zip archive", _UNPACK, rb"7z\xbc\xaf\x27\x1c"),
    ForeignType("a RAR archive", _UNPACK, rb"Rar!\x1a\x07"),
    # Other stores of data
    # MATLAB's newer files are HDF5 after a header of their own.
    ForeignType("a MATLAB file", _EXPORT, rb"MATLAB [0-9.]+ MAT-file"),
    ForeignType("an HDF5 file", _EXPORT, rb"\x89HDF\r?\n\x1a\n", (".h5", ".hdf5")),
    ForeignType("a NetCDF file", _EXPORT, rb"CDF[\x01\x02\x05]\0"),
    ForeignType(
        "an SQLite database",
        "Export a table that has audio paths: sqlite3 -header -csv FILE 'select * from T' >x.csv",
        rb"SQLite format 3\0",
    ),
    ForeignType("an LMDB database", _EXPORT, rb"\0{8}.{8}\xde\xc0\xef\xbe"),
    ForeignType(
        "a TFRecord file",
        _EXPORT,
        # A length, its checksum, and an Example, which is a list of features that have names.
        rb".{4}\0{4}.{4}(\n[\x80-\xff]{0,4}[\x01-\x7f]){3}[ -~]",
        (".tfrecord", ".tfrecords", ".tfrec"),
    ),
    ForeignType(
        "a safetensors file",
        "If it holds features, save them as .npz: "
        "numpy.savez('x.npz', **safetensors.numpy.load_file(FILE))",
        rb'.{4}\0{4}\{\s*"',
    ),
    ForeignType("an Avro file", _TO_PARQUET, rb"Obj\x01.{0,3}\x14avro\.|Obj\x01.*avro\.schema"),
    ForeignType("an ORC table", _TO_PARQUET, rb"ORC(?![^\0- ]*[ \t])(?=.*\0)", (".orc",)),
    ForeignType("a model", "Give audio or features.", rb"GGUF[\x01-\x09]\0\0\0", (".onnx",)),
    ForeignType(
        "lhotse's store of features, which has no keys",
        "Give the cuts that point into it, such as cuts.jsonl.gz.",
        extensions=(".lca", ".llc"),
    ),
    # Annotations
    ForeignType("a Praat TextGrid", _TO_SEGMENTS, rb'File type = "ooTextFile.{0,40}"TextGrid"'),
    ForeignType("a Praat TextGrid", _TO_SEGMENTS, rb"ooBinaryFile\x08TextGrid"),
    ForeignType("an ELAN annotation", _TO_SEGMENTS, _XML_DECLARATION + rb"<ANNOTATION_DOCUMENT\s"),
    ForeignType(
        "a file of subtitles",
        _TO_SEGMENTS,
        rb"\s*[0-9]+\s+[0-9:]{5,9}[,.][0-9]+ +--> +[0-9]"  # SubRip
        rb"|WEBVTT([ \t]+-[^\n]*|[ \t]*)\r?(\n|\Z)|WEBVTT\s.*[0-9] --> [0-9]"
        rb"|\[Script Info\]\r?\n",
    ),
    ForeignType(
        "an RTTM file of speakers' turns",
        _TO_SEGMENTS,
        rb"(SPEAKER|SPKR-INFO) +\S+ +\S+ +\S+ +\S+ +<NA> +<NA> ",
    ),
    ForeignType("an XML document", "Make a CSV file or a wav.scp of it.", rb"\s*<\?xml version"),
    # Neither audio nor features
    ForeignType("a MIDI score", "Render it to audio first.", rb"MThd\0\0\0\x06"),
    ForeignType("a PDF document", "Is this the right file?", rb"%PDF-[0-9]\.[0-9][\r\n]"),
    ForeignType(
        "a picture", "Is this the right file?", rb"\x89PNG\r?\n|\xff\xd8\xff[\xe0\xe1]..(JFIF|Exif)"
    ),
)

# These are tables of features, and foreign only where something else is expected.
_GIVE_AS_IN = "If it holds features, it may be the IN of convert, inspect, cmvn or pack."
_FEATURE_TYPES = (
    ForeignType("a NumPy .npz file", _GIVE_AS_IN, _ZIP + rb"[^\0]*?\.npy"),
    ForeignType("a file of torch.save", _GIVE_AS_IN, _ZIP + rb"[^\0]*?/data\.pkl"),
    ForeignType(
        "a NumPy .npy file",
        f"{_GIVE_AS_IN} Samples must be saved as audio, such as WAV, which states their rate.",
        rb"\x93NUMPY",
    ),
    ForeignType(
        "a Python pickle",
        f"{_GIVE_AS_IN} Save any audio as files, and any list of them as JSON or CSV.",
        rb"\x80[\x02\x03][\](\}cX\x8a]|\x80[\x04\x05]\x95",
    ),
)

_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")


def foreign_type_of(head: bytes, name: str, *, may_be_features: bool) -> ForeignType | None:
    """Tell a file that featkit does not read by its first bytes, or failing that by its name."""
    if head.startswith(_UTF_16_MARKS):  # Praat saves text so, unless it is all ASCII.
        head = head.decode("utf-16", "ignore").encode()
    head = head.removeprefix(b"\xef\xbb\xbf")
    for feature_type in _FEATURE_TYPES:
        if re.match(feature_type.signature, head, re.DOTALL):
            return None if may_be_features else feature_type
    extension = os.path.splitext(name)[1].lower() if b"\0" in head else ""
    may_be_arrays = extension in (".npz", ".pt", ".pth") or b".npy" in head
    if may_be_features and may_be_arrays and head.startswith(b"PK"):
        return None  # The reader of those looks at all the members.
    for foreign in _FOREIGN_TYPES:
        has_signature = foreign.signature and re.match(foreign.signature, head, re.DOTALL)
        if has_signature or extension in foreign.extensions:
            return foreign
    return None
