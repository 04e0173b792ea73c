"""What a file holds, judged by its extension or by its first bytes.

featkit tells its inputs apart by their contents, so `open_and_peek` shows the start of a file or a
pipe without using it up. Extensions matter where no contents are at hand: when a folder is searched
for audio, and when an output is named.
"""

import contextlib
import io
import re
import zlib
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, NamedTuple, cast

from featkit._errors import DataError, EntryError
from featkit._io.inputs import Inputs, display_name

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Extensions

# Audio with these extensions can, as a rule, be read by range, with no need to decode it all first.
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

# The extensions of `FORMATS` in `_tables/formats/registry.py`, which this layer cannot import. A
# test keeps the two alike. An scp that names such files is an index, which a rerun may replace.
TABLE_FORMAT_EXTENSIONS = frozenset(
    {".npy", ".npz", ".pt", ".pth", ".pkl", ".pickle", ".p", ".htk", ".mfc", ".fbk", ".plp", ".fea"}
)
# These promise no one format, so a Kaldi archive may have them too.
_VAGUE_EXTENSIONS = frozenset({".p", ".mfc", ".fbk", ".plp", ".fea"})

# Well-known formats other than audio. A Kaldi archive or a list with such a name would mislead.
OTHER_FORMAT_EXTENSIONS = frozenset(
    {
        *(TABLE_FORMAT_EXTENSIONS - _VAGUE_EXTENSIONS),
        *(".parquet", ".pq", ".arrow", ".feather", ".orc", ".avro", ".h5", ".hdf5", ".hdf", ".nc"),
        *(".zarr", ".safetensors", ".gguf", ".ckpt", ".onnx", ".pb", ".tfrecord", ".tfrecords"),
        *(".joblib", ".msgpack", ".lmdb", ".mdb", ".db", ".sqlite", ".sqlite3", ".lca", ".llc"),
        *(".mat", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".yaml", ".yml", ".xml"),
        *(".xlsx", ".xls", ".png", ".jpg", ".tar", ".tgz", ".zip", ".7z", ".bz2", ".xz", ".zst"),
        *(".lz4", ".gz"),
    }
)


# First bytes

HEAD_BYTES = 2**16  # A file's "head" is this much of its start.

# The commonest kinds of audio. They serve to explain a mistake, and not to choose a decoder.
AUDIO_SIGNATURES = b"RIFF", b"RF64", b"fLaC", b"OggS", b"ID3", b"NIST_1A", b"\xff\xfb", b"\xff\xf3"

_GZIP_SIGNATURE = b"\x1f\x8b\x08"
_DECOMPRESSORS = {
    _GZIP_SIGNATURE: "gunzip -c",
    **{b"BZh%d1AY&SY" % level: "bzip2 -dc" for level in range(1, 10)},
    b"\xfd7zXZ\0": "xz -dc",
    b"\x28\xb5\x2f\xfd": "zstd -dc",
    b"\x04\x22\x4d\x18": "lz4 -dc",
}
# Each file in the table of `foreign_files.py` has one of these near its start. Few lists have any,
# so few jobs wait for that table's patterns to be compiled.
_FOREIGN_MARKS = (
    *(b"\0", b"<", b" --> ", b"git-lfs", b"hawser", b"annex/", b"ooTextFile", b"WEBVTT"),
    *(b"[Script Info]", b"%PDF", b"avro.", b"\x80\x02", b"\x80\x03"),
)
_FOREIGN_HEAD_BYTES = 4096


class ContentType(NamedTuple):
    signature: re.Pattern[bytes]  # matches the start of such a file
    description: str  # as in "x is a tar archive"
    extensions: tuple[str, ...] = ()


# A shard is a file that holds many utterances' audio. Each type is read by the module of its name
# in `_corpus/shards`.
SHARD_TYPES = {
    "tar": ContentType(
        re.compile(rb"(?=.{0,256}\0).{257}ustar", re.DOTALL),
        "a tar archive",
        (".tar", ".tar.gz", ".tgz"),
    ),
    "parquet": ContentType(re.compile(rb"PAR1\x15"), "a Parquet table", (".parquet",)),
    # A file with an index at its end, or a stream, whose first message has a mark and a length.
    "arrow": ContentType(
        re.compile(rb"ARROW1\0\0|\xff{4}.{3}\0.\0\0\0", re.DOTALL), "an Arrow table", (".arrow",)
    ),
}
SHARD_EXTENSIONS = tuple(
    extension for shard_type in SHARD_TYPES.values() for extension in shard_type.extensions
)
# Of the manifests that stand beside the shards of NeMo and lhotse. They may be gzipped.
SHARD_MANIFEST_EXTENSIONS = (".json", ".jsonl")
_CONTENT_TYPES = SHARD_TYPES | {
    # An object, or an array of objects, perhaps after a byte-order mark.
    "json": ContentType(re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"'), "a JSON manifest")
}


def content_type_of(head: bytes) -> str:
    """A key of `SHARD_TYPES`, or "json", or "" for anything else."""
    for name, content_type in _CONTENT_TYPES.items():
        if content_type.signature.match(head):
            return name
    return ""


def foreign_file_error(head: bytes, name: str, *, may_be_features: bool) -> DataError | None:
    """An error that says what the file is, if featkit does not read such files at all.

    Unless it `may_be_features`, NumPy's files, torch's and pickles are named too.
    """
    head = head[:_FOREIGN_HEAD_BYTES]
    if not any(mark in head for mark in _FOREIGN_MARKS) or content_type_of(head):
        return None
    from featkit._io.foreign_files import foreign_type_of

    foreign = foreign_type_of(head, name, may_be_features=may_be_features)
    return DataError(f"{name} is {foreign.description}", foreign.remedy) if foreign else None


def wrong_type_error(
    head: bytes, name: str, expected: str, *, may_be_features: bool = True
) -> DataError | None:
    """An error if the file is plainly something other than `expected`, such as "a list"."""
    if content_type := content_type_of(head):
        return DataError(
            f"{name} is {_CONTENT_TYPES[content_type].description}, not {expected}",
            "It may be the AUDIO of fbank, mfcc, inspect, cmvn or pack, with no scp: or ark:.",
        )
    for signature, program in _DECOMPRESSORS.items():
        if head.startswith(signature):
            hint = f"Read it through a command: '{program} FILE |', for an archive after ark:."
            if signature == _GZIP_SIGNATURE:
                hint += " As AUDIO it needs only its name."
            return DataError(f"{name} is compressed, and not {expected} as it stands", hint)
    return foreign_file_error(head, name, may_be_features=may_be_features)


# Looking at the start of an input


class PeekedInput(NamedTuple):
    """An open input whose first bytes are known. Both they and the stream are already unzipped."""

    name: str
    head: bytes
    stream: IO[bytes]  # at its start, so that it gives the head again

    @property
    def is_plain_file(self) -> bool:
        """Whether the bytes can be read again by the name: it is neither a pipe nor gzipped."""
        return isinstance(self.stream, io.BufferedReader) and self.stream.seekable()


@contextlib.contextmanager
def open_and_peek(name: str, inputs: Inputs) -> Iterator[PeekedInput]:
    """Open a file or a pipe, unzip it if it is gzipped, and read its head."""
    with inputs.open(name) as stream:
        peeked = _peek(name, stream)
        if not peeked.head.startswith(_GZIP_SIGNATURE):
            yield peeked
            return
        import gzip

        try:
            # The wrapper hides GzipFile's `seek`, which a pipe beneath it could not follow.
            unzipped = _prepend(b"", gzip.GzipFile(fileobj=peeked.stream))
            yield _peek(name, unzipped)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            cause = "truncated" if isinstance(error, EOFError) else f"damaged: {error}"
            message = f"{display_name(name)}: its gzip stream is {cause}"
            raise EntryError(message, "Copy or download it again.") from None


def _peek(name: str, stream: IO[bytes]) -> PeekedInput:
    # Standard input may be a file that the shell has opened, but need not be at its start.
    can_rewind = name != "-" and stream.seekable()
    head = stream.read(HEAD_BYTES)
    if not can_rewind:
        return PeekedInput(name, head, _prepend(head, cast(io.BufferedIOBase, stream)))
    stream.seek(0)
    return PeekedInput(name, head, stream)


def _prepend(head: bytes, rest: io.BufferedIOBase) -> IO[bytes]:
    """A stream that gives `head` and then `rest`, and cannot seek."""
    return io.BufferedReader(_HeadThenRest(head, rest), HEAD_BYTES)


class _HeadThenRest(io.RawIOBase):
    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        return self._head.readinto(buffer) or self._rest.readinto1(buffer)
