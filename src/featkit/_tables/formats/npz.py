"""NumPy's .npz: a zip file of .npy files."""

import functools
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping

from featkit._errors import DataError, JobError
from featkit._io.cursor import ByteCursor, check_value_size, truncated_error
from featkit._io.sinks import Sink, SinkFile
from featkit._io.spool import SPOOL_BLOCK_BYTES, Spool
from featkit._io.stores import ByteStore, MemoryStore, StoreAsFile, read_bytes, read_chunks
from featkit._rows import LONG_BYTES, Array, OrderedMap, Rows
from featkit._tables.formats import npy
from featkit._tables.formats.base import file_stem, key_of_stem
from featkit._tables.stored import StoredArray
from featkit._tables.writer_base import TableWriter

MAGIC = b"PK\3\4", b"PK\5\6"  # The second is an empty zip's.
_LOCAL_HEADER = struct.Struct("<26xHH")


def members(store: ByteStore) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(StoreAsFile(store)) as file:
            return [member for member in file.infolist() if not member.filename.endswith("/")]
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError) as error:
        raise DataError(f"its zip directory is missing or damaged: {error}") from None


class Npz(Mapping[str, StoredArray]):
    """zipfile reads only the directory. Its file position could not be shared after a fork."""

    def __init__(self, store: ByteStore, listed: list[zipfile.ZipInfo], trust_pickle: bool) -> None:
        self._store, self._trust_pickle = store, trust_pickle
        self._members: dict[str, zipfile.ZipInfo] = {}
        for member in listed:
            key = key_of_stem(member.filename.removesuffix(".npy"))
            if self._members.setdefault(key, member) is not member:
                raise DataError(f"{key} comes twice", "Keys must be unique.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, key: object) -> bool:
        return key in self._members

    def __getitem__(self, key: str) -> StoredArray:
        return _NpzArray(self._store, self._members[key], self._trust_pickle)


class ZipMemberBytes:
    """The bytes of one member. Deflated ones are inflated only as far as they are read."""

    def __init__(self, store: ByteStore, member: zipfile.ZipInfo) -> None:
        if member.flag_bits & 1 or member.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise DataError("it is encrypted, or compressed in a way that NumPy does not write")
        check_value_size(member.file_size)
        # Deflate shrinks nothing by more than 1,032 times.
        most = member.compress_size * (1032 if member.compress_type else 1)
        if not 0 <= member.header_offset < store.size or member.file_size > most:
            raise DataError("the zip directory is damaged")
        cursor = ByteCursor(store, member.header_offset)
        cursor.take(sum(_LOCAL_HEADER.unpack(cursor.read(_LOCAL_HEADER.size))))
        self._store, self.start = cursor.take(member.compress_size)
        self._member, self.size = member, member.file_size

    def read_into(self, offset: int, target: memoryview) -> int:
        target = target[: max(0, self.size - offset)]
        if not self._member.compress_type or not len(target):
            return self._store.read_into(self.start + offset, target)
        start = b"".join(self._inflate(offset + len(target)))
        return MemoryStore(start).read_into(offset, target)

    def _inflate(self, size: int) -> Iterator[bytes]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        # Nor does deflate grow anything by much.
        reach = min(self._member.compress_size, 2 * size + 4096)
        try:
            for data in read_chunks(self._store, self.start, reach):
                while size and (chunk := inflater.decompress(data, min(size, SPOOL_BLOCK_BYTES))):
                    yield chunk
                    data, size = inflater.unconsumed_tail, size - len(chunk)
        except zlib.error as error:
            raise DataError(f"it is damaged: {error}") from None

    def checked(self) -> ByteStore:
        store: ByteStore = self
        if self._member.compress_type:
            store = Spool(LONG_BYTES).record(self._inflate(self.size))
        elif self.size <= LONG_BYTES:
            store = MemoryStore(read_bytes(self, 0, self.size))
        if store.size < self.size:
            raise truncated_error(self.size, store.size)
        chunks = read_chunks(store, 0, self.size)
        if functools.reduce(lambda crc, x: zlib.crc32(x, crc), chunks, 0) != self._member.CRC:
            raise DataError("it is damaged: its checksum is wrong")
        return store


class _NpzArray(StoredArray):
    encoding, is_pcm = "npz", True

    def __init__(self, store: ByteStore, member: zipfile.ZipInfo, trust_pickle: bool) -> None:
        self._contents, self._trust_pickle = ZipMemberBytes(store, member), trust_pickle
        self._unchecked = self._parse(self._contents)
        self._sound: StoredArray | None = None
        self._deflated = bool(member.compress_type)
        self.shape, self.dtype = self._unchecked.shape, self._unchecked.dtype

    def _parse(self, store: ByteStore) -> StoredArray:
        found = npy.read(ByteCursor(store), trust_pickle=self._trust_pickle)
        if list(found) != [""]:
            raise DataError("it holds a dictionary, not an array")
        return found[""]

    def _checked(self) -> StoredArray:
        if self._sound is None:
            self._sound = self._parse(self._contents.checked())
        return self._sound

    def prepare(self, each: OrderedMap) -> None:
        self._checked()

    def read(self, first: int, stop: int) -> Array:
        return (self._checked() if self._deflated else self._unchecked).read(first, stop)

    def whole(self) -> Array:
        return self._checked().whole()


class NpzWriter(TableWriter):
    def __init__(self, sink: Sink) -> None:
        self._file = SinkFile(sink)
        self._zip = zipfile.ZipFile(self._file, "w")

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, array in entries:
            if key.encode(errors="replace").decode() != key or "\0" in key:
                raise JobError(f"{key}: a key in an .npz must be UTF-8 text", "Write an archive.")
            # With ZipInfo's fixed date, the same arrays give the same bytes.
            member = zipfile.ZipInfo(file_stem(key) + ".npy")
            with self._zip.open(member, "w", force_zip64=True) as file:
                file.writelines(npy.layout(array).pieces())

    def close(self) -> None:
        self._zip.close()
