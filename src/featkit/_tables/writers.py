"""Choose a writer by the output's name."""

import os
from collections.abc import Container, Iterable
from typing import Any

from featkit._errors import UsageError
from featkit._streams import replacing
from featkit._streams.extensions import AUDIO_EXTENSIONS
from featkit._streams.names import WriteSpecifier, output_command, parse_write
from featkit._streams.outputs import Outputs
from featkit._streams.sinks import Bytes
from featkit._tables import kaldi_values
from featkit._tables.ark import ArkWriter, IndexWriter
from featkit._tables.base import TableWriter
from featkit._tables.folders import FolderWriter
from featkit._tables.provenance import Recorder
from featkit._tables.values import FILE_WRITERS, FOLDER_FORM, FOLDERS

# A file with such a name would be taken for that format, and featkit writes none of them.
_OTHER_FORMATS = {
    *(".parquet", ".arrow", ".feather", ".orc", ".avro", ".h5", ".hdf5", ".hdf", ".nc", ".zarr"),
    *(".safetensors", ".ckpt", ".onnx", ".tfrecord", ".tfrecords", ".joblib", ".msgpack"),
    *(".lmdb", ".mdb", ".sqlite", ".sqlite3", ".lca", ".llc", ".htk", ".mat"),
    *(".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".xml", ".xlsx", ".xls", ".png", ".jpg"),
    *(".tar", ".tgz", ".zip", ".7z", ".bz2", ".xz", ".zst", ".lz4"),
}


class LoneWriter(TableWriter):
    """One of Kaldi's values with no key, as its programs write to a plain name."""

    holds_float16 = False

    def __init__(
        self, outputs: Outputs, name: str, kind: replacing.FileKind = replacing.KALDI_VALUE
    ) -> None:
        if kind is replacing.KALDI_VALUE and _extension(name) != ".mat":  # as in Kaldi's final.mat
            _refuse_misleading_name(name, _OTHER_FORMATS, kind)
        self._sink, self._is_text = outputs.archive(name, kind), False

    def prefer_text(self) -> None:
        self._is_text = True

    def write(self, entries: Iterable[tuple[str, Any]]) -> None:
        for _, value in entries:
            pieces: Iterable[Bytes] = (
                kaldi_values.text(value) if self._is_text else kaldi_values.layout(value).pieces()
            )
            for piece in filter(len, pieces):
                self._sink.write([piece])


def is_archive(output: str) -> bool:
    other = FOLDER_FORM.match(output) or _extension(output) in (*FILE_WRITERS, ".scp")
    return not other or bool(parse_write(output).kind)


def checked_specifier(output: str, index: str | None) -> WriteSpecifier:
    specifier = parse_write(output)
    if index is not None:
        if specifier.scp is not None:
            raise UsageError(f"there are two indexes, {specifier.scp} and {index}", "Give one.")
        specifier = specifier._replace(scp=index)
    # After ark: the user has said what the file is to be.
    is_plain = not (specifier.kind or FOLDER_FORM.match(output))
    _refuse_misleading_name(specifier.name, _OTHER_FORMATS if is_plain else (), replacing.ARCHIVE)
    _refuse_misleading_name(specifier.scp or "", (*_OTHER_FORMATS, *FILE_WRITERS), replacing.INDEX)
    return specifier


def _refuse_misleading_name(
    name: str, other_formats: Container[str], written: replacing.FileKind
) -> None:
    extension = _extension(name)
    if extension in AUDIO_EXTENSIONS or extension == ".gz" or extension in other_formats:
        # If the file is there, it was probably meant as an input, and that is the thing to say.
        replacing.refuse_to_replace(name, written)
    if extension in AUDIO_EXTENSIONS:
        raise UsageError(
            f"the output {name} has the name of an audio file",
            "To read several audio files, give their folder or a wav.scp.",
        )
    if extension == ".gz":
        raise UsageError(f"{name} would not be gzipped", "Write 'ark:| gzip > x.ark.gz'.")
    if extension in other_formats:
        raise UsageError(
            f"the output {name} would be {written.description}, not a {extension} file",
            "Choose another name. featkit writes x.ark with an index x.scp, x.npz, x.npy, x.pkl, "
            "x.pt, and the folders npy:DIR, pickle:DIR and htk:DIR.",
        )


def open_writer(
    outputs: Outputs, output: str, index: str | None, *, may_point: bool = False
) -> TableWriter:
    """If the values are stored somewhere already, an scp alone `may_point` to them."""
    writer = _writer(outputs, output, index, may_point)
    writer.recorder = Recorder(outputs, *writer.sinks)
    return writer


def _writer(outputs: Outputs, output: str, index: str | None, may_point: bool) -> TableWriter:
    specifier = checked_specifier(output, index)
    if is_archive(output):
        may_be_text = specifier.text or _extension(specifier.name) == ".ark"
        kind = replacing.ARCHIVE_OR_INTEGERS if may_be_text else replacing.ARCHIVE
        return ArkWriter(outputs, specifier, kind)
    if form := FOLDER_FORM.fullmatch(output):
        return FolderWriter(outputs, FOLDERS[form[1]], form[2], index)
    if file := FILE_WRITERS.get(_extension(output)):
        if index is not None:
            hint = "Write an archive, or npy:DIR."
            raise UsageError(f"an index cannot point into {output}", hint)
        writer = file.make(sink := outputs.archive(output, file.replaces))
        writer.sinks = sink, None
        outputs.on_success(writer.close)
        return writer  # type: ignore[no-any-return]
    if index is not None or not may_point:
        hint = "Name both: out.ark out.scp."
        raise UsageError(f"{output} would be an index with no archive", hint)
    return IndexWriter(outputs, output)


def _extension(name: str) -> str:
    return "" if output_command(name) is not None else os.path.splitext(name)[1].lower()
