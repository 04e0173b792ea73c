"""Choose a writer by the output's name."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from featkit._errors import DataError, UsageError
from featkit._streams.extensions import AUDIO_EXTENSIONS
from featkit._streams.names import output_command, parse_write
from featkit._streams.outputs import Outputs
from featkit._streams.sinks import Bytes, Sink
from featkit._tables import htk, npy, npz, pickles, torch_files
from featkit._tables.ark import ArkWriter
from featkit._tables.compressed import Packed, compress, decompress
from featkit._tables.filenames import FOLDER_FORM
from featkit._tables.folders import FolderWriter
from featkit._tables.stored import Array

Value = Array | Packed
Compressor = Callable[[Sequence[Array]], Sequence[Value]]


class Writer(Protocol):
    def write(self, entries: Iterable[tuple[str, Any]]) -> None:
        """Store arrays under keys that are new. Their memory is reused afterwards.

        Only a binary archive takes a Packed matrix.
        """


class _LoneNpy:
    def __init__(self, sink: Sink) -> None:
        self._sink, self._count = sink, 0

    def write(self, entries: Iterable[tuple[str, Array]]) -> None:
        for _, array in entries:
            self._count += 1
            self.close()
            self._sink.write(npy.encode(array))

    def close(self) -> None:
        if self._count != 1:
            raise DataError(
                f"{self._sink.name} holds exactly one matrix", "Write npy:DIR or x.npz."
            )


class _FileWriter(Writer, Protocol):
    def close(self) -> None: ...


_FILE_WRITERS: dict[str, Callable[[Sink], _FileWriter]] = {
    ".npy": _LoneNpy,
    ".npz": npz.NpzWriter,
    ".pkl": pickles.PickleWriter,
    ".pickle": pickles.PickleWriter,
    ".pt": torch_files.TorchWriter,
    ".pth": torch_files.TorchWriter,
}


def is_index_only(output: str) -> bool:
    return (
        not parse_write(output).kind
        and not FOLDER_FORM.match(output)
        and _extension(output) == ".scp"
    )


def is_plain_archive(output: str) -> bool:
    """Whether this is a name that says nothing of its format."""
    other = FOLDER_FORM.match(output) or _extension(output) in (*_FILE_WRITERS, ".scp")
    return not other and not parse_write(output).kind


def as_text(output: str) -> str:
    """What `--binary=false` makes of an output. As in Kaldi, a specifier has its own say."""
    return f"ark,t:{output}" if is_plain_archive(output) else output


def open_writer(outputs: Outputs, output: str, index: str | None) -> Writer:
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
    if specifier.kind:
        return ArkWriter(outputs, specifier)
    if form := FOLDER_FORM.fullmatch(output):
        encoders: dict[str, tuple[str, Callable[[Array], list[Bytes]]]] = {
            "npy": (".npy", npy.encode),
            "pickle": (".pkl", lambda array: [pickles.encode(array)]),
            "htk": (".htk", htk.Encoder()),
        }
        return FolderWriter(outputs, form[2], index, *encoders[form[1]])
    if make := _FILE_WRITERS.get(_extension(output)):
        if index is not None:
            raise UsageError(
                f"an index cannot point into {output}", "Write an archive, or npy:DIR."
            )
        writer = make(outputs.archive(output))
        outputs.on_success(writer.close)
        return writer
    if is_index_only(output):
        raise UsageError(
            f"{output} would be an index with no archive", "Name both: out.ark out.scp."
        )
    return ArkWriter(outputs, specifier)


def records_frame_shift(writer: Writer) -> bool:
    return isinstance(writer, FolderWriter) and isinstance(writer.encode, htk.Encoder)


def set_frame_shift(writer: Writer, seconds: float) -> None:
    """For HTK, the only format that records it."""
    if isinstance(writer, FolderWriter) and isinstance(writer.encode, htk.Encoder):
        writer.encode.frame_seconds = seconds


def compressor(writer: Writer, method: int) -> Compressor:
    """What turns matrices that are not empty into this writer's values. Any thread may call it."""
    if not isinstance(writer, ArkWriter):
        raise UsageError("only an archive holds compressed matrices", "Drop --compress.")

    def pack(matrices: Sequence[Array]) -> Sequence[Value]:
        packed = compress(matrices, method)
        # As in Kaldi, text shows the values that compression would leave.
        return packed if writer.is_binary else decompress(packed)

    return pack


def _extension(name: str) -> str:
    return "" if output_command(name) is not None else os.path.splitext(name)[1].lower()
