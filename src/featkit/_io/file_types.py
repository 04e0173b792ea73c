"""The extensions by which a file counts as audio, or as another format."""

import contextlib
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from featkit._errors import DataError, EntryError
from featkit._io.inputs import Inputs, display_name

# Those that are, as a rule, read by range and need no decoding first.
SEEKABLE_EXTENSIONS = frozenset({".wav", ".wave", ".rf64", ".sph", ".nist", ".flac"})
AUDIO_EXTENSIONS = SEEKABLE_EXTENSIONS | {
    *(".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64"),
    *(".wv1", ".wv2", ".m4a", ".m4b", ".mp2", ".ac3", ".wv", ".ape", ".aac", ".amr", ".wma"),
    *(".mp4", ".mkv", ".mka", ".webm", ".mov", ".avi", ".flv", ".mpg", ".mpeg"),
    *(".3gp", ".3gpp", ".3g2", ".3ga", ".m4r", ".m4v", ".f4a", ".f4v", ".adts", ".awb", ".weba"),
    *(".spx", ".ogv", ".ogx", ".mp1", ".mpa", ".mpga", ".eac3", ".ec3", ".dts", ".mpc", ".thd"),
    *(".tta", ".tak", ".shn", ".dsf", ".dff", ".bwf", ".snd", ".voc", ".sox", ".dss", ".qcp"),
    *(".wmv", ".asf", ".ts", ".mts", ".m2ts", ".vob", ".mxf", ".ra", ".rm", ".rmvb", ".oma"),
}

# Well-known formats. A Kaldi archive or a list with such a name would be taken for one.
OTHER_FORMAT_EXTENSIONS = frozenset(
    {
        *(".parquet", ".pq", ".arrow", ".feather", ".orc", ".avro", ".h5", ".hdf5", ".hdf", ".nc"),
        *(".zarr", ".safetensors", ".gguf", ".ckpt", ".onnx", ".pb", ".tfrecord", ".tfrecords"),
        *(".joblib", ".msgpack", ".lmdb", ".mdb", ".db", ".sqlite", ".sqlite3", ".lca", ".llc"),
        *(".htk", ".mat", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".yaml", ".yml", ".xml"),
        *(".xlsx", ".xls", ".png", ".jpg", ".tar", ".tgz", ".zip", ".7z", ".bz2", ".xz", ".zst"),
        *(".lz4", ".gz", ".npy", ".npz", ".pkl", ".pickle", ".pt", ".pth"),
    }
)


# MERGED: Look at the start of a file or a pipe before it is read, to tell what it holds.


HEAD_BYTES = 2**16
_GZIP = b"\x1f\x8b\x08"
AUDIO_SIGNATURES = b"RIFF", b"RF64", b"fLaC", b"OggS", b"ID3", b"NIST_1A", b"\xff\xfb", b"\xff\xf3"
_OTHER_PACKINGS = {
    b"BZh91AY&SY": "bzip2 -dc",
    b"\xfd7zXZ\0": "xz -dc",
    b"\x28\xb5\x2f\xfd": "zstd -dc",
}


class PeekedInput(NamedTuple):
    name: str
    head: bytes
    stream: IO[bytes]  # from its start, and unzipped

    @property
    def is_plain_file(self) -> bool:
        return isinstance(self.stream, io.BufferedReader) and self.stream.seekable()


class ContentType(NamedTuple):
    start: re.Pattern[bytes]
    description: str
    extensions: tuple[str, ...] = ()


# Each is read by the module of its name in `_inputs/shards`.
SHARD_TYPES = {
    "tar": ContentType(
        re.compile(rb"(?=.{0,256}\0).{257}ustar", re.DOTALL),
        "a tar archive",
        (".tar", ".tar.gz", ".tgz"),
    ),
    "parquet": ContentType(re.compile(rb"PAR1\x15"), "a Parquet table", (".parquet",)),
}
SHARD_EXTENSIONS = tuple(name for kind in SHARD_TYPES.values() for name in kind.extensions)
_KINDS = SHARD_TYPES | {
    "json": ContentType(re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"'), "a JSON manifest")
}


def content_type_of(head: bytes) -> str:
    """One of `SHARD_TYPES`, or json, or nothing."""
    return next((name for name, kind in _KINDS.items() if kind.start.match(head)), "")


def wrong_type_error(head: bytes, name: str, due: str) -> DataError | None:
    """The error for a file that is plainly something else than what is `due`."""
    if kind := content_type_of(head):
        hint = "It may be the AUDIO of fbank, mfcc, inspect, cmvn or pack, with no scp: or ark:."
        return DataError(f"{name} is {_KINDS[kind].description}, not {due}", hint)
    for magic, program in {_GZIP: "gunzip -c", **_OTHER_PACKINGS}.items():
        if head.startswith(magic):
            hint = f"Read it through a command: '{program} FILE |', for an archive after ark:."
            hint += " As AUDIO it needs only its name." if magic == _GZIP else ""
            return DataError(f"{name} is compressed, and not {due} as it stands", hint)
    return None


@contextlib.contextmanager
def open_and_peek(name: str, inputs: Inputs) -> Iterator[PeekedInput]:
    with inputs.open(name) as stream:
        opened = _peeked(name, stream)
        if not opened.head.startswith(_GZIP):
            yield opened
            return
        import gzip

        try:
            yield _peeked(name, _Rejoined.of(b"", gzip.GzipFile(fileobj=opened.stream)))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            cause = "truncated" if isinstance(error, EOFError) else f"damaged: {error}"
            message = f"{display_name(name)}: its gzip stream is {cause}"
            raise EntryError(message, "Copy or download it again.") from None


def _peeked(name: str, stream: IO[bytes]) -> PeekedInput:
    can_go_back = name != "-" and stream.seekable()
    head = stream.read(HEAD_BYTES)
    if can_go_back:
        stream.seek(0)
    return PeekedInput(name, head, stream if can_go_back else _Rejoined.of(head, stream))


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    @classmethod
    def of(cls, head: bytes, rest: Any) -> IO[bytes]:
        return io.BufferedReader(cls(head, rest), HEAD_BYTES)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or int(self._rest.readinto1(buffer))
