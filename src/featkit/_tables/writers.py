"""Choose a writer by the output's name."""

import os
from collections.abc import Iterable
from typing import Any

from featkit._errors import UsageError
from featkit._streams.extensions import AUDIO_EXTENSIONS
from featkit._streams.names import WriteSpecifier, output_command, parse_write
from featkit._streams.outputs import Outputs
from featkit._streams.sinks import Bytes
from featkit._tables import kaldi_values
from featkit._tables.ark import ArkWriter, IndexWriter
from featkit._tables.base import TableWriter
from featkit._tables.folders import FolderWriter
from featkit._tables.values import FILE_WRITERS, FOLDER_FORM, FOLDERS


class LoneWriter(TableWriter):
    """One of Kaldi's values with no key, as its programs write to a plain name."""

    holds_float16 = False

    def __init__(self, outputs: Outputs, name: str) -> None:
        self._sink, self._is_text = outputs.archive(name), False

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
    for name in (specifier.name, specifier.scp or ""):
        if _extension(name) in AUDIO_EXTENSIONS:
            raise UsageError(
                f"the output {name} has the name of an audio file",
                "To read several audio files, give their folder or a wav.scp.",
            )
    if _extension(specifier.name) == ".gz":
        raise UsageError(f"{output} would not be gzipped", "Write 'ark:| gzip > x.ark.gz'.")
    return specifier


def open_writer(
    outputs: Outputs, output: str, index: str | None, *, may_point: bool = False
) -> TableWriter:
    """If the values are stored somewhere already, an scp alone `may_point` to them."""
    specifier = checked_specifier(output, index)
    if is_archive(output):
        return ArkWriter(outputs, specifier)
    if form := FOLDER_FORM.fullmatch(output):
        return FolderWriter(outputs, FOLDERS[form[1]], form[2], index)
    if make := FILE_WRITERS.get(_extension(output)):
        if index is not None:
            hint = "Write an archive, or npy:DIR."
            raise UsageError(f"an index cannot point into {output}", hint)
        outputs.on_success((writer := make(outputs.archive(output))).close)
        return writer  # type: ignore[no-any-return]
    if index is not None or not may_point:
        hint = "Name both: out.ark out.scp."
        raise UsageError(f"{output} would be an index with no archive", hint)
    return IndexWriter(outputs, output)


def _extension(name: str) -> str:
    return "" if output_command(name) is not None else os.path.splitext(name)[1].lower()
