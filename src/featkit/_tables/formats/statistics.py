"""Global CMVN statistics, in the files of Kaldi, WeNet, ESPnet and FunASR.

In memory they are Kaldi's: two rows, the sums and then the count, and the sums of squares.
"""

import io
import json
import re
from collections.abc import Mapping

import numpy as np

from featkit._errors import DataError
from featkit._io.sinks import Bytes
from featkit._rows import Array
from featkit._tables.formats import kaldi
from featkit._tables.stored import StoredArray

LEAST_VARIANCE = 1e-20  # All four programs have this floor.

_ESPNET_KEYS = ("sum", "sum_square", "count")
_LAYER = re.compile(
    rb"<(Splice|AddShift|Rescale)>(?:\s+\d+){0,2}\s*(?:<LearnRateCoef>\s*\S+\s*)?\[([^][]*)]"
)


def encode_global_statistics(statistics: Array, form: str) -> list[Bytes]:
    """`form` is wenet, espnet, funasr, or Kaldi's text or binary."""
    if form == "text":
        return list(kaldi.text(statistics))
    if form == "binary":
        return list(kaldi.layout(statistics).pieces())
    (sums, squares), count = statistics[:, :-1], int(statistics[0, -1])
    if form == "wenet":
        fields = {"mean_stat": sums.tolist(), "var_stat": squares.tolist(), "frame_num": count}
        return [json.dumps(fields).encode() + b"\n"]
    if form == "espnet":
        np.savez(file := io.BytesIO(), count=count, sum=sums, sum_square=squares)
        return [file.getvalue()]
    mean, size = sums / count, f"{len(sums)} {len(sums)}"
    scale = np.maximum(squares / count - mean**2, LEAST_VARIANCE) ** -0.5
    lines = ["<Nnet>", f"<Splice> {size}", "[ 0 ]"]
    for layer, numbers in (("AddShift", -mean), ("Rescale", scale)):  # FunASR reads it by lines.
        spelt = " ".join(f"{number:.9g}" for number in numbers)
        lines += [f"<{layer}> {size}", f"<LearnRateCoef> 0 [ {spelt} ]"]
    return ["\n".join([*lines, "</Nnet>\n"]).encode()]


def is_wenet_statistics(head: bytes) -> bool:
    """As opposed to a manifest."""
    return any(name in head for name in (b'"mean_stat"', b'"var_stat"', b'"frame_num"'))


def from_json(data: bytes) -> Array:
    try:
        fields = json.loads(data)
        rows = [*fields["mean_stat"], fields["frame_num"]], [*fields["var_stat"], 0]
        statistics = np.array(rows, np.float64)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(
            f"it is not WeNet's statistics: {type(error).__name__}: {error!s:.100}",
            "They are JSON with mean_stat, var_stat and frame_num.",
        ) from None
    return statistics


def from_nnet(data: bytes) -> Array:
    """FunASR keeps no count, so these are the statistics of one frame that give its transform."""
    layers = [(name, numbers.split()) for name, numbers in _LAYER.findall(data)]
    layers = [layer for layer in layers if layer != (b"Splice", [b"0"])]
    rest = re.sub(rb"</?Nnet>|<!EndOfComponent>|\xef\xbb\xbf", b"", _LAYER.sub(b"", data))
    try:
        if [name for name, _ in layers] != [b"AddShift", b"Rescale"] or rest.strip():
            raise ValueError("it should hold just an <AddShift> and then a <Rescale>")
        if len(layers[0][1]) != len(layers[1][1]):
            raise ValueError("its two vectors differ in length")
        shift, scale = (np.array([*map(float, numbers)]) for _, numbers in layers)
        if not ((abs(shift) < 1e15) & (scale > 1e-15) & (scale < 1e15)).all():
            raise ValueError("a scale is not positive, or a number is absurd")
    except ValueError as error:
        raise DataError(f"it is not FunASR's am.mvn: {error!s:.100}") from None
    return np.array([[*-shift, 1], [*(scale**-2 + shift**2), 0]])


def is_espnets(arrays: Mapping[str, object]) -> bool:
    return len(arrays) == len(_ESPNET_KEYS) and all(key in arrays for key in _ESPNET_KEYS)


def from_espnet(arrays: Mapping[str, StoredArray]) -> Array:
    sums, squares, count = (arrays[key].whole() for key in _ESPNET_KEYS)
    is_real = all(array.dtype.kind in "iuf" for array in (sums, squares, count))
    if not (is_real and sums.ndim == 1 and sums.shape == squares.shape and count.size == 1):
        raise DataError("ESPnet's statistics are a count and two vectors of one length")
    return np.array([[*sums, count.item()], [*squares, 0]], np.float64)
