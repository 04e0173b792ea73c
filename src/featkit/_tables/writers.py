"""Choose a writer by the output's name."""

import os
from collections.abc import Iterable
from typing import Any

from featkit._errors import UsageError
from featkit._streams import replacing
from featkit._streams.names import WriteSpecifier, output_command, parse_write
from featkit._streams.outputs import Outputs
from featkit._streams.sinks import Bytes
from featkit._tables import kaldi_values
from featkit._tables.ark import ArkWriter, IndexWriter
from featkit._tables.base import TableWriter
from featkit._tables.folders import FolderWriter
from featkit._tables.provenance import Recorder
from featkit._tables.values import FILE_WRITERS, FOLDER_FORM, FOLDERS


class LoneWriter(TableWriter):
    """One of Kaldi's values with no key, as its programs write to a plain name."""

    holds_float16 = False

    def __init__(
        self, outputs: Outputs, name: str, kind: replacing.FileKind = replacing.KALDI_VALUE
    ) -> None:
        replacing.refuse_misleading_name(name, kind)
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


def checked_specifier(output: str, index: str | None, kind: replacing.FileKind) -> WriteSpecifier:
    specifier = parse_write(output)
    if index is not None:
        if specifier.scp is not None:
            raise UsageError(f"there are two indexes, {specifier.scp} and {index}", "Give one.")
        specifier = specifier._replace(scp=index)
    is_stated = bool(specifier.kind) or not is_archive(output)
    replacing.refuse_misleading_name(specifier.name, kind, is_stated=is_stated)
    replacing.refuse_misleading_name(specifier.scp or "", replacing.INDEX)
    return specifier


def open_writer(
    outputs: Outputs,
    output: str,
    index: str | None,
    *,
    kind: replacing.FileKind = replacing.ARCHIVE,
    may_point: bool = False,
) -> TableWriter:
    """If the values are stored somewhere already, an scp alone `may_point` to them.

    `kind` is that of the output, if it is an archive.
    """
    writer = _writer(outputs, output, index, kind, may_point)
    writer.recorder = Recorder(outputs, *writer.sinks)
    return writer


def _writer(
    outputs: Outputs, output: str, index: str | None, kind: replacing.FileKind, may_point: bool
) -> TableWriter:
    specifier = checked_specifier(output, index, kind)
    if is_archive(output):
        may_be_text = specifier.text or _extension(specifier.name) == ".ark"
        if may_be_text and kind is replacing.ARCHIVE:
            kind = replacing.ARCHIVE_OR_INTEGERS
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
