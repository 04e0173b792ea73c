"""Writing a file for each key."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from featkit._errors import DataError, JobError, UsageError, with_location
from featkit._io import replacing
from featkit._io.outputs import Outputs
from featkit._io.sinks import Bytes
from featkit._io.specifiers import WriteSpecifier, output_command, parse_wspecifier, to_bytes
from featkit._io.spool import Spool
from featkit._rows import Array, Rows
from featkit._tables.ark_writer import ArkWriter, ScpOnlyWriter, key_prefix, open_index
from featkit._tables.formats import kaldi
from featkit._tables.formats.base import file_stem
from featkit._tables.formats.registry import FILE_WRITERS, FOLDER_FORM, FOLDERS
from featkit._tables.provenance import RecordKeeper
from featkit._tables.writer_base import FillRows, FolderForm, TableWriter


class FolderWriter(TableWriter):
    def __init__(self, outputs: Outputs, form: FolderForm, folder: str, index: str | None) -> None:
        self._sink = outputs.folder(folder, re.compile(f".*{re.escape(form.extension)}"))
        self._index = None if index is None else open_index(outputs, index, folder)
        self.sinks = self._sink, self._index
        self._form, self._folder = form, os.fsencode(folder)
        self.holds_frame_shift, self.holds_float16 = form.holds_frame_shift, form.holds_float16

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, value in entries:
            with self._file(key) as name:
                try:
                    pieces = list(self._form.layout(value, self.frame_seconds).pieces())
                except DataError as error:
                    raise with_location(error, key) from None
                self._sink.add(name, pieces)

    @contextlib.contextmanager
    def reserve(self, key: str, like: Rows, spool: Spool) -> Iterator[FillRows]:
        if not self._form.is_by_rows:
            with super().reserve(key, like, spool) as fill:
                yield fill
        else:
            with self._file(key) as name, self._sink.reserve(name) as write_at:
                yield self._form.layout(like, self.frame_seconds).filling(write_at)

    @contextlib.contextmanager
    def _file(self, key: str) -> Iterator[bytes]:
        name = to_bytes(file_stem(key) + self._form.extension)
        if b"\0" in name or not key:
            raise JobError(f"{key}: a file cannot have this name")
        yield name
        if self._index:
            self._index.write([key_prefix(key), os.path.join(self._folder, name), b"\n"])


# MERGED: Choose a writer by the output's name.


class SingleValueWriter(TableWriter):
    """One of Kaldi's values with no key, as its programs write to a plain name."""

    holds_float16 = False

    def __init__(
        self, outputs: Outputs, name: str, kind: replacing.FileKind = replacing.KALDI_VALUE_FILE
    ) -> None:
        replacing.refuse_misleading_name(name, kind)
        self._sink, self._is_text = outputs.archive(name, kind), False

    def prefer_text(self) -> None:
        self._is_text = True

    def write(self, entries: Iterable[tuple[str, Any]]) -> None:
        for _, value in entries:
            pieces: Iterable[Bytes] = (
                kaldi.text(value) if self._is_text else kaldi.layout(value).pieces()
            )
            for piece in filter(len, pieces):
                self._sink.write([piece])


def is_archive(output: str) -> bool:
    other = FOLDER_FORM.match(output) or _extension(output) in (*FILE_WRITERS, ".scp")
    return not other or bool(parse_wspecifier(output).kind)


def checked_specifier(output: str, index: str | None, kind: replacing.FileKind) -> WriteSpecifier:
    specifier = parse_wspecifier(output)
    if index is not None:
        if specifier.scp is not None:
            raise UsageError(f"there are two indexes, {specifier.scp} and {index}", "Give one.")
        specifier = specifier._replace(scp=index)
    is_stated = bool(specifier.kind) or not is_archive(output)
    replacing.refuse_misleading_name(specifier.name, kind, is_stated=is_stated)
    replacing.refuse_misleading_name(specifier.scp or "", replacing.INDEX_FILE)
    return specifier


def open_writer(
    outputs: Outputs,
    output: str,
    index: str | None,
    *,
    kind: replacing.FileKind = replacing.ARCHIVE_FILE,
    may_point: bool = False,
) -> TableWriter:
    """If the values are stored somewhere already, an scp alone `may_point` to them.

    `kind` is that of the output, if it is an archive.
    """
    writer = _writer(outputs, output, index, kind, may_point)
    writer.recorder = RecordKeeper(outputs, *writer.sinks)
    return writer


def _writer(
    outputs: Outputs, output: str, index: str | None, kind: replacing.FileKind, may_point: bool
) -> TableWriter:
    specifier = checked_specifier(output, index, kind)
    if is_archive(output):
        may_be_text = specifier.text or _extension(specifier.name) == ".ark"
        if may_be_text and kind is replacing.ARCHIVE_FILE:
            kind = replacing.ARCHIVE_OR_INTEGERS_FILE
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
    return ScpOnlyWriter(outputs, output)


def _extension(name: str) -> str:
    return "" if output_command(name) is not None else os.path.splitext(name)[1].lower()
