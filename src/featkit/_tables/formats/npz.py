"""NumPy's .npz files: a zip file with one .npy file for each key.

`zipfile` reads only the directory. The members are read by offset, because `zipfile` keeps a file
position, which forked workers could not share.
"""

import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping

from featkit._errors import DataError, JobError
from featkit._io.cursor import ByteCursor, check_value_size, truncated_error
from featkit._io.replacing import kind_starting_with
from featkit._io.sinks import Sink, SinkFile
from featkit._io.spool import SPOOL_BLOCK_BYTES, Spool
from featkit._io.stores import ByteStore, MemoryStore, StoreAsFile, read_bytes, read_chunks
from featkit._rows import LONG_BYTES, Array, OrderedMap, Rows
from featkit._tables.formats import npy
from featkit._tables.formats.base import (
    FileFormat,
    FileOutput,
    FileWriter,
    file_stem,
    key_of_stem,
    starts_with,
)
from featkit._tables.stored import StoredArray

_MAGIC = b"PK\3\4"
_EMPTY_ZIP_MAGIC = b"PK\5\6"
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_ENCRYPTED_FLAG = 1
_MAX_DEFLATE_RATIO = 1032  # Deflate cannot shrink anything by more.


def list_members(store: ByteStore) -> list[zipfile.ZipInfo]:
    """The files in a zip, without its folders."""
    try:
        with zipfile.ZipFile(StoreAsFile(store)) as file:
            return [member for member in file.infolist() if not member.filename.endswith("/")]
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError) as error:
        raise DataError(f"its zip directory is missing or damaged: {error}") from None


class ZipMemberBytes:
    """The contents of one member, as a `ByteStore`. Reads are not checked against its CRC.

    A deflated member is inflated from its start on every read, so this suits only its header.
    """

    def __init__(self, store: ByteStore, member: zipfile.ZipInfo) -> None:
        is_supported = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if member.flag_bits & _ENCRYPTED_FLAG or not is_supported:
            raise DataError("it is encrypted, or compressed in a way that NumPy does not write")
        check_value_size(member.file_size)
        self.is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
        max_size = member.compress_size * (_MAX_DEFLATE_RATIO if self.is_deflated else 1)
        if not 0 <= member.header_offset < store.size or member.file_size > max_size:
            raise DataError("the zip directory is damaged")

        cursor = ByteCursor(store, member.header_offset)
        name_bytes, extra_bytes = _LOCAL_HEADER.unpack(cursor.read(_LOCAL_HEADER.size))
        cursor.take(name_bytes + extra_bytes)
        self._store, self.start = cursor.take(member.compress_size)
        self._member = member
        self.size = member.file_size

    def read_into(self, offset: int, target: memoryview) -> int:
        target = target[: max(0, self.size - offset)]
        if not self.is_deflated or not len(target):
            return self._store.read_into(self.start + offset, target)
        inflated = b"".join(self._inflate(offset + len(target)))
        return MemoryStore(inflated).read_into(offset, target)

    def verified(self) -> ByteStore:
        """Check the CRC of all the contents, and return them in a form that is cheap to read."""
        store: ByteStore = self
        if self.is_deflated:
            store = Spool(LONG_BYTES).record(self._inflate(self.size))
        elif self.size <= LONG_BYTES:
            store = MemoryStore(read_bytes(self, 0, self.size))
        if store.size < self.size:
            raise truncated_error(self.size, store.size)
        crc = 0
        for chunk in read_chunks(store, 0, self.size):
            crc = zlib.crc32(chunk, crc)
        if crc != self._member.CRC:
            raise DataError("it is damaged: its checksum is wrong")
        return store

    def _inflate(self, count: int) -> Iterator[bytes]:
        """Yield the first `count` bytes of the contents."""
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        # Deflate makes nothing much larger, so this much input is enough.
        input_bytes = min(self._member.compress_size, 2 * count + 4096)
        try:
            for data in read_chunks(self._store, self.start, input_bytes):
                while count and (chunk := inflater.decompress(data, min(count, SPOOL_BLOCK_BYTES))):
                    yield chunk
                    data = inflater.unconsumed_tail
                    count -= len(chunk)
        except zlib.error as error:
            raise DataError(f"it is damaged: {error}") from None


class NpzArrays(Mapping[str, StoredArray]):
    """The arrays of an .npz file. Each is opened when it is looked up."""

    def __init__(
        self, store: ByteStore, members: list[zipfile.ZipInfo], trust_pickle: bool
    ) -> None:
        self._store = store
        self._trust_pickle = trust_pickle
        self._members: dict[str, zipfile.ZipInfo] = {}
        for member in members:
            key = key_of_stem(member.filename.removesuffix(".npy"))
            if key in self._members:
                raise DataError(f"{key} comes twice", "Keys must be unique.")
            self._members[key] = member

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __getitem__(self, key: str) -> StoredArray:
        return _NpzArray(ZipMemberBytes(self._store, self._members[key]), self._trust_pickle)


class _NpzArray(StoredArray):
    """One member. Its CRC is checked unless only its shape, or a few plain rows, are asked for."""

    encoding = "npz"
    is_pcm = True

    def __init__(self, contents: ZipMemberBytes, trust_pickle: bool) -> None:
        self._contents = contents
        self._trust_pickle = trust_pickle
        self._unverified = self._parse(contents)
        self._verified: StoredArray | None = None
        self.shape = self._unverified.shape
        self.dtype = self._unverified.dtype

    def prepare(self, each: OrderedMap) -> None:
        self._verify()

    def read(self, first: int, stop: int) -> Array:
        array = self._verify() if self._contents.is_deflated else self._unverified
        return array.read(first, stop)

    def whole(self) -> Array:
        return self._verify().whole()

    def _verify(self) -> StoredArray:
        if self._verified is None:
            self._verified = self._parse(self._contents.verified())
        return self._verified

    def _parse(self, store: ByteStore) -> StoredArray:
        arrays = npy.read_npy(ByteCursor(store), trust_pickle=self._trust_pickle)
        if list(arrays) != [""]:
            raise DataError("it holds a dictionary, not an array")
        return arrays[""]


class NpzWriter(FileWriter):
    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._zip = zipfile.ZipFile(SinkFile(sink), "w")

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, value in entries:
            is_utf8 = key.encode(errors="replace").decode() == key
            if not is_utf8 or "\0" in key:
                raise JobError(f"{key}: a key in an .npz must be UTF-8 text", "Write an archive.")
            # A new ZipInfo has a fixed date, so the same arrays always give the same bytes.
            member = zipfile.ZipInfo(file_stem(key) + ".npy")
            with self._zip.open(member, "w", force_zip64=True) as file:
                file.writelines(npy.encode_npy(value).pieces())

    def close(self) -> None:
        self._zip.close()


_NPZ_FILE = kind_starting_with("a NumPy .npz file", rb"PK\x05\x06|PK\x03\x04.{26}[^\0]*?\.npy")

FORMAT = FileFormat(
    extensions=(".npz",),
    matches=starts_with(_MAGIC, _EMPTY_ZIP_MAGIC),
    read=lambda store, cursor, policy: NpzArrays(store, list_members(store), policy.trust_pickle),
    file_output=FileOutput((".npz",), NpzWriter, _NPZ_FILE),
)
