"""Opening a table for writing: which kind of `TableWriter` a name means.

    npy:DIR, pickle:DIR, htk:DIR        FolderWriter, in this module
    x.npz, x.parquet, x.pt and so on    the format's own FileWriter
    x.scp                               ScpOnlyWriter
    anything else, ark:NAME, a stream   ArkWriter

Every writer gets its files from `Outputs`, so they appear only if the whole job succeeds.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from featkit._errors import DataError, JobError, UsageError, with_location
from featkit._io import replacing
from featkit._io.outputs import Outputs
from featkit._io.replacing import FileKind
from featkit._io.specifiers import WriteSpecifier, output_command, parse_wspecifier, to_bytes
from featkit._io.spool import Spool
from featkit._rows import Array, Rows
from featkit._tables.ark_writer import (
    ArkWriter,
    ScpOnlyWriter,
    key_prefix,
    open_index,
)
from featkit._tables.formats.base import FolderOutput, file_stem
from featkit._tables.provenance import RecordKeeper
from featkit._tables.writer_base import EncodedArray, FillRows, TableWriter


def open_writer(
    outputs: Outputs,
    output: str,
    index: str | None,
    *,
    kind: FileKind = replacing.ARCHIVE_FILE,
    may_point: bool = False,
) -> TableWriter:
    """Open the table that an OUT argument names, and the scp `index` for it.

    `kind` says which existing file the output may replace, if it is an archive. A job whose values
    are stored somewhere already passes `may_point`, which allows an output that is only an scp.
    """
    writer = _choose_writer(outputs, output, index, kind, may_point)
    data_sink, index_output = writer.sinks
    writer.recorder = RecordKeeper(outputs, data_sink, index_output, is_in_data=writer.holds_record)
    return writer


def _choose_writer(
    outputs: Outputs, output: str, index: str | None, kind: FileKind, may_point: bool
) -> TableWriter:
    specifier = checked_specifier(output, index, kind)
    if is_archive(output):
        # A text archive of integers looks just like a list such as utt2num_frames. It is replaced
        # only if the output's name shows that an archive is meant.
        is_plainly_archive = specifier.text or _extension(specifier.name) == ".ark"
        if is_plainly_archive and kind is replacing.ARCHIVE_FILE:
            kind = replacing.ARCHIVE_OR_INTEGERS_FILE
        return ArkWriter(outputs, specifier, kind)

    from featkit._tables.formats.registry import FILE_OUTPUTS, FOLDER_OUTPUTS, FOLDER_SPECIFIER

    if match := FOLDER_SPECIFIER.fullmatch(output):
        return FolderWriter(outputs, FOLDER_OUTPUTS[match["prefix"]], match["folder"], index)

    if file_output := FILE_OUTPUTS.get(_extension(output)):
        if index is not None:
            hint = "Write an archive, or npy:DIR."
            raise UsageError(f"an index cannot point into {output}", hint)
        sink = outputs.archive(output, file_output.replaces)
        writer = file_output.writer(sink)
        writer.sinks = sink, None
        outputs.on_success(writer.close)
        return writer

    if index is not None or not may_point:
        hint = "Name both: out.ark out.scp."
        raise UsageError(f"{output} would be an index with no archive", hint)
    return ScpOnlyWriter(outputs, output)


def is_archive(output: str) -> bool:
    """Whether an OUT argument means a Kaldi archive, as it does unless it names something else."""
    if output.endswith(".ark") and ":" not in output:
        return True  # The commonest output does not wait for the modules of all other formats.
    from featkit._tables.formats.registry import FILE_OUTPUTS, FOLDER_SPECIFIER

    names_other = FOLDER_SPECIFIER.match(output) or _extension(output) in (*FILE_OUTPUTS, ".scp")
    return not names_other or bool(parse_wspecifier(output).kind)


def checked_specifier(output: str, index: str | None, kind: FileKind) -> WriteSpecifier:
    """Join OUT and its index into one specifier, and refuse names that promise another format."""
    specifier = parse_wspecifier(output)
    if index is not None:
        if specifier.scp is not None:
            raise UsageError(f"there are two indexes, {specifier.scp} and {index}", "Give one.")
        specifier = specifier._replace(scp=index)
    is_stated = bool(specifier.kind) or not is_archive(output)
    replacing.refuse_misleading_name(specifier.name, kind, is_stated=is_stated)
    replacing.refuse_misleading_name(specifier.scp or "", replacing.INDEX_FILE)
    return specifier


def _extension(name: str) -> str:
    if output_command(name) is not None:
        return ""
    _, extension = os.path.splitext(name)
    return extension.lower()


class FolderWriter(TableWriter):
    """Writes one file for each key, and optionally an scp that lists the files."""

    def __init__(
        self, outputs: Outputs, form: FolderOutput, folder: str, index: str | None
    ) -> None:
        self._form = form
        self._folder = os.fsencode(folder)
        self._sink = outputs.folder(folder, re.compile(f".*{re.escape(form.extension)}"))
        self._index = None if index is None else open_index(outputs, index, folder)
        self.sinks = self._sink, self._index
        self.holds_frame_shift = form.holds_frame_shift
        self.holds_float16 = form.holds_float16

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, value in entries:
            name = self._file_name(key)
            try:
                pieces = list(self._form.encode(value, self.frame_seconds).pieces())
            except DataError as error:
                raise with_location(error, key) from None
            self._sink.add(name, pieces)
            self._add_to_index(key, name)

    @contextlib.contextmanager
    def reserve(
        self, key: str, like: Array | Rows | EncodedArray, spool: Spool
    ) -> Iterator[FillRows]:
        if isinstance(like, EncodedArray) or not self._form.is_row_by_row:
            with super().reserve(key, like, spool) as fill:
                yield fill
            return
        name = self._file_name(key)
        with self._sink.reserve(name) as write_at:
            yield self._form.encode(like, self.frame_seconds).start_filling(write_at)
        self._add_to_index(key, name)

    def _file_name(self, key: str) -> bytes:
        name = to_bytes(file_stem(key) + self._form.extension)
        if b"\0" in name or not key:
            raise JobError(f"{key}: a file cannot have this name")
        return name

    def _add_to_index(self, key: str, name: bytes) -> None:
        if self._index:
            self._index.write([key_prefix(key), os.path.join(self._folder, name), b"\n"])
