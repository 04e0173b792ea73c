"""Parquet's footer, which tells other programs the columns, and where their pages are.

Rows come in *groups*. Within a group, the pages of one column are a *chunk*.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from featkit._io.parquet import SNAPPY, UNCOMPRESSED
from featkit._io.thrift import Int8, Int64, ThriftFields, encode_struct
from featkit._tables.parquet.pages import PLAIN_ENCODING, RUNS_ENCODING, EncodedPage, FeatsType

WRITER_NAME = "featkit"

# The values of the enumerations in parquet.thrift
_INT32, _INT64, _FLOAT, _DOUBLE, _BYTE_ARRAY, _FIXED_BYTE_ARRAY = 1, 2, 4, 5, 6, 7
_OPTIONAL, _REPEATED = 1, 2
# A type is annotated twice: for old readers by a number, and for new ones by a struct.
_AS_STRING: ThriftFields = {6: 0, 10: {1: {}}}
_AS_LIST: ThriftFields = {6: 3, 10: {3: {}}}
_AS_FLOAT16: ThriftFields = {10: {15: {}}}
_AS_UINT8, _AS_INT8 = 11, 15  # Those of 16, 32 and 64 bits follow each.


@dataclass(slots=True, repr=False, eq=False)
class ColumnChunk:
    offset: int
    size: int = 0
    unpacked_size: int = 0
    level_count: int = 0

    def count(self, page: EncodedPage) -> None:
        self.size += page.size
        self.unpacked_size += page.unpacked_size
        self.level_count += page.level_count


class WrittenGroup(NamedTuple):
    rows: int
    chunks: Mapping[str, ColumnChunk]


def encode_footer(
    columns: Sequence[str],
    feats: FeatsType,
    groups: Sequence[WrittenGroup],
    metadata: Mapping[str, str],
) -> bytes:
    """`columns` are the names, in their order. All but `feats` hold text."""
    schema: list[ThriftFields] = [{4: "schema", 5: len(columns)}]
    for name in columns:
        if name == "feats":
            schema += _feats_schema(feats)
        else:
            schema.append({1: _BYTE_ARRAY, 3: _OPTIONAL, 4: name} | _AS_STRING)
    metadata = {"ARROW:schema": _arrow_schema(columns, feats, metadata), **metadata}
    return encode_struct(
        {
            1: 1,  # the version of Parquet
            2: schema,
            3: Int64(sum(group.rows for group in groups)),
            4: [_describe_group(group, columns, feats) for group in groups],
            5: [{1: name, 2: value} for name, value in metadata.items()],
            6: WRITER_NAME,
        }
    )


def _feats_schema(feats: FeatsType) -> list[ThriftFields]:
    """The tree of the column's types, from the top down. A list is two nodes of it."""
    nodes: list[ThriftFields] = []
    for name in ("feats", "element")[: 1 + len(feats.frame_shape)]:
        nodes += {3: _OPTIONAL, 4: name, 5: 1} | _AS_LIST, {3: _REPEATED, 4: "list", 5: 1}
    number = _number_type(feats) | {3: _OPTIONAL, 4: "element"}
    return [*nodes, dict(sorted(number.items()))]


def _number_type(feats: FeatsType) -> ThriftFields:
    size = feats.dtype.itemsize
    if feats.dtype.kind != "f":
        is_signed = feats.dtype.kind == "i"
        return {
            1: _INT64 if size == 8 else _INT32,
            6: (_AS_INT8 if is_signed else _AS_UINT8) + (1, 2, 4, 8).index(size),
            10: {10: {1: Int8(8 * size), 2: is_signed}},
        }
    if size == 2:
        return {1: _FIXED_BYTE_ARRAY, 2: size} | _AS_FLOAT16
    return {1: _FLOAT if size == 4 else _DOUBLE}


def _describe_group(group: WrittenGroup, columns: Sequence[str], feats: FeatsType) -> ThriftFields:
    described = []
    for name in columns:
        chunk = group.chunks[name]
        path, value_type, codec = [name], _BYTE_ARRAY, UNCOMPRESSED
        if name == "feats":
            path += ["list", "element"] * (1 + len(feats.frame_shape))
            value_type, codec = _number_type(feats)[1], SNAPPY
        fields = {
            1: value_type,
            2: [PLAIN_ENCODING, RUNS_ENCODING],
            3: path,
            4: codec,
            5: Int64(chunk.level_count),
            6: Int64(chunk.unpacked_size),
            7: Int64(chunk.size),
            9: Int64(chunk.offset),
        }
        described.append({2: Int64(0), 3: fields})  # The first is required, and no longer used.
    unpacked_size = sum(group.chunks[name].unpacked_size for name in columns)
    return {1: described, 2: Int64(unpacked_size), 3: Int64(group.rows)}


def _arrow_schema(columns: Sequence[str], feats: FeatsType, metadata: Mapping[str, str]) -> str:
    """The columns' types as Arrow has them. Only this can say that a cell is a 2-D array.

    To `datasets`, matrices are then an `Array2D` with any number of rows. Without that library,
    pyarrow does not know the type's name, and gives lists of lists.
    """
    import pyarrow

    feats_type = pyarrow.list_(pyarrow.from_numpy_dtype(feats.dtype))
    extension: dict[str, Any] | None = None
    if feats.frame_shape:
        feats_type = pyarrow.list_(feats_type)
        extension = {
            "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
            "ARROW:extension:metadata": json.dumps([[None, *feats.frame_shape], feats.dtype.name]),
        }
    feats_field = pyarrow.field("feats", feats_type, metadata=extension)
    fields = [feats_field if x == "feats" else pyarrow.field(x, pyarrow.string()) for x in columns]
    return base64.b64encode(pyarrow.schema(fields, dict(metadata)).serialize()).decode()
