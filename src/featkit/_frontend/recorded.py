"""The front end that a data directory or a pack says its features came from."""

import contextlib
import os
from typing import NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._frontend.kinds import FEATURE_KINDS
from featkit._io.inputs import Inputs
from featkit._io.specifiers import parse_rspecifier
from featkit._io.text import read_lines
from featkit._options.config import config_at_rate
from featkit._tables import pack_format
from featkit._tables.pack_format import PACK_MANIFEST, PACK_RECORDS

RATE_FILE = "sample_frequency"


class RecordedFrontEnd(NamedTuple):
    features: str
    frame_seconds: float
    config: str


def recorded_front_end(source: str, inputs: Inputs) -> RecordedFrontEnd | None:
    """Of a pack, a data directory or its feats.scp. Other programs' directories have none."""

    def text(*names: str) -> str:
        path = os.path.join(folder, *names)
        lines = read_lines(path, inputs, longest=limits.RECORD_CHARACTERS)
        return "\n".join(x for _, x in lines) if os.path.isfile(path) else ""

    folder = parse_rspecifier(source).name
    folder = os.path.dirname(folder) or "." if os.path.basename(folder) == "feats.scp" else folder
    path, pack = os.path.join(folder, PACK_MANIFEST), None
    if os.path.isfile(path) and os.path.isfile(os.path.join(folder, PACK_RECORDS)):
        with inputs.open(path) as file:
            pack = pack_format.decode_manifest(file.read(), path)
    with contextlib.suppress(DataError, ValueError, KeyError, TypeError):
        if pack:
            found = RecordedFrontEnd(**pack["front_end"])
        else:
            seconds, kind = float(text("frame_shift")), text("feats_type")
            config = text("conf", f"{kind}.conf") if kind in FEATURE_KINDS else ""
            if (rate := text(RATE_FILE)).isdecimal():
                config = config_at_rate(config, int(rate))
            found = RecordedFrontEnd(kind, seconds, config)
        if (
            found.features in FEATURE_KINDS
            and 0 < found.frame_seconds < 1e6
            and "--" in str(found.config)
        ):
            return found._replace(config=str(found.config))
    return None
