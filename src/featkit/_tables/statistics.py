"""Global CMVN statistics. Kaldi keeps them as one matrix with no key, and WeNet as JSON."""

import json

import numpy as np

from featkit._errors import DataError
from featkit._rows import Array
from featkit._streams.sinks import Bytes
from featkit._tables import kaldi_values


def encode_global(statistics: Array, form: str) -> list[Bytes]:
    """`form` is json, text or binary."""
    if form == "text":
        return list(kaldi_values.text(statistics))
    if form == "binary":
        return list(kaldi_values.layout(statistics).pieces())
    sums, squares = statistics[:, :-1].tolist()
    fields = {"mean_stat": sums, "var_stat": squares, "frame_num": int(statistics[0, -1])}
    return [json.dumps(fields).encode() + b"\n"]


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
