"""Global CMVN statistics, in the files of Kaldi, WeNet, ESPnet and FunASR.

In memory, statistics always have Kaldi's form: a matrix of two rows, with one column more than the
features. The first row holds each column's sum and then the number of frames. The second holds each
column's sum of squares and then 0.

    Kaldi   that matrix, as text or binary
    WeNet   JSON with `mean_stat` (the sums), `var_stat` (the sums of squares) and `frame_num`
    ESPnet  an .npz with `sum`, `sum_square` and `count`
    FunASR  am.mvn: a network in Kaldi's nnet1 text, which adds a shift and multiplies by a scale
"""

import io
import json
import re
from collections.abc import Mapping

import numpy as np

from featkit._errors import DataError
from featkit._io.cursor import ByteCursor
from featkit._io.sinks import Bytes
from featkit._io.stores import ByteStore, read_bytes
from featkit._rows import Array
from featkit._tables.formats import kaldi
from featkit._tables.formats.base import ArraysByKey, FileFormat, ReadPolicy, starts_with
from featkit._tables.stored import LoadedArray

_VARIANCE_FLOOR = 1e-20  # All four programs use this one.
_MAX_TEXT_BYTES = 2**26
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_ESPNET_KEYS = ("sum", "sum_square", "count")
# A layer's name, its sizes, an optional learning rate, and its numbers in brackets.
_NNET_LAYER = (
    rb"<(Splice|AddShift|Rescale)>(?:\s+\d+){0,2}\s*(?:<LearnRateCoef>\s*\S+\s*)?\[([^][]*)]"
)


def encode_global_statistics(statistics: Array, form: str) -> list[Bytes]:
    """The bytes of a file. `form` is wenet, espnet, funasr, or Kaldi's text or binary."""
    if form == "text":
        return list(kaldi.encode_text(statistics))
    if form == "binary":
        return list(kaldi.encode_binary(statistics).pieces())
    sums, squares = statistics[:, :-1]
    count = int(statistics[0, -1])
    if form == "wenet":
        fields = {"mean_stat": sums.tolist(), "var_stat": squares.tolist(), "frame_num": count}
        return [json.dumps(fields).encode() + b"\n"]
    if form == "espnet":
        file = io.BytesIO()
        np.savez(file, count=count, sum=sums, sum_square=squares)
        return [file.getvalue()]
    return [_encode_funasr(sums, squares, count)]


def _encode_funasr(sums: Array, squares: Array, count: int) -> bytes:
    mean = sums / count
    scale = np.maximum(squares / count - mean**2, _VARIANCE_FLOOR) ** -0.5
    sizes = f"{len(sums)} {len(sums)}"
    # FunASR reads the file by lines, so the line breaks matter.
    lines = ["<Nnet>", f"<Splice> {sizes}", "[ 0 ]"]
    for layer, numbers in (("AddShift", -mean), ("Rescale", scale)):
        vector = " ".join(f"{number:.9g}" for number in numbers)
        lines += [f"<{layer}> {sizes}", f"<LearnRateCoef> 0 [ {vector} ]"]
    return "\n".join([*lines, "</Nnet>\n"]).encode()


def is_wenet_statistics(head: bytes) -> bool:
    """Whether JSON that starts with `head` is WeNet's statistics, as opposed to a manifest."""
    return any(name in head for name in (b'"mean_stat"', b'"var_stat"', b'"frame_num"'))


def _read_wenet(store: ByteStore, cursor: ByteCursor, policy: ReadPolicy) -> ArraysByKey:
    text = read_bytes(store, 0, _MAX_TEXT_BYTES)
    try:
        fields = json.loads(text)
        rows = [*fields["mean_stat"], fields["frame_num"]], [*fields["var_stat"], 0]
        statistics = np.array(rows, np.float64)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(
            f"it is not WeNet's statistics: {type(error).__name__}: {error!s:.100}",
            "They are JSON with mean_stat, var_stat and frame_num.",
        ) from None
    return {"": LoadedArray(statistics, "json")}


def _is_nnet(head: bytes, size: int) -> bool:
    return head.removeprefix(_BYTE_ORDER_MARK).lstrip().startswith(b"<Nnet>")


def _read_funasr(store: ByteStore, cursor: ByteCursor, policy: ReadPolicy) -> ArraysByKey:
    """FunASR stores no count, so this gives statistics of one frame that have the same effect."""
    text = read_bytes(store, 0, _MAX_TEXT_BYTES)
    try:
        shift, scale = _parse_shift_and_scale(text)
    except ValueError as error:
        raise DataError(f"it is not FunASR's am.mvn: {error!s:.100}") from None
    statistics = np.array([[*-shift, 1], [*(scale**-2 + shift**2), 0]])
    return {"": LoadedArray(statistics, "nnet")}


def _parse_shift_and_scale(text: bytes) -> tuple[Array, Array]:
    layers = [(name, numbers.split()) for name, numbers in re.findall(_NNET_LAYER, text)]
    layers = [layer for layer in layers if layer != (b"Splice", [b"0"])]  # That one does nothing.
    outside_layers = re.sub(_NNET_LAYER, b"", text)
    unexplained = re.sub(rb"</?Nnet>|<!EndOfComponent>|" + _BYTE_ORDER_MARK, b"", outside_layers)
    if [name for name, _ in layers] != [b"AddShift", b"Rescale"] or unexplained.strip():
        raise ValueError("it should hold just an <AddShift> and then a <Rescale>")
    (_, shift_words), (_, scale_words) = layers
    if len(shift_words) != len(scale_words):
        raise ValueError("its two vectors differ in length")
    shift = np.array([float(word) for word in shift_words])
    scale = np.array([float(word) for word in scale_words])
    if not ((abs(shift) < 1e15) & (scale > 1e-15) & (scale < 1e15)).all():
        raise ValueError("a scale is not positive, or a number is absurd")
    return shift, scale


def is_espnet_statistics(arrays: Mapping[str, object]) -> bool:
    """Whether the arrays of an .npz are ESPnet's statistics, as opposed to a table."""
    return len(arrays) == len(_ESPNET_KEYS) and all(key in arrays for key in _ESPNET_KEYS)


def read_espnet(arrays: ArraysByKey) -> LoadedArray:
    sums, squares, count = (arrays[key].whole() for key in _ESPNET_KEYS)
    are_real = all(array.dtype.kind in "iuf" for array in (sums, squares, count))
    if not (are_real and sums.ndim == 1 and sums.shape == squares.shape and count.size == 1):
        raise DataError("ESPnet's statistics are a count and two vectors of one length")
    return LoadedArray(np.array([[*sums, count.item()], [*squares, 0]], np.float64), "npz")


WENET_FORMAT = FileFormat(
    extensions=(".json",),
    matches=starts_with(b'{"', b"{\n", b"{\r"),  # WeNet's own file, global_cmvn, has no extension.
    read=_read_wenet,
    is_known_by_extension=True,
)
FUNASR_FORMAT = FileFormat(
    extensions=(".mvn",), matches=_is_nnet, read=_read_funasr, is_known_by_extension=True
)
