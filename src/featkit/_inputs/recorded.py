"""The front end that a data directory or a pack says its features came from."""

import contextlib
import os
from typing import NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._features.kinds import KINDS
from featkit._options.config import at_rate
from featkit._streams.inputs import Inputs
from featkit._streams.lines import read_lines
from featkit._streams.names import parse_read
from featkit._tables.packs import MANIFEST, RECORDS, manifest

RATE_FILE = "sample_frequency"


class Recorded(NamedTuple):
    features: str
    frame_seconds: float
    config: str


def recorded_front_end(source: str, inputs: Inputs) -> Recorded | None:
    """Of a pack, a data directory or its feats.scp. Other programs' directories have none."""

    def text(*names: str) -> str:
        path = os.path.join(folder, *names)
        lines = read_lines(path, inputs, longest=limits.RECORD_CHARACTERS)
        return "\n".join(x for _, x in lines) if os.path.isfile(path) else ""

    folder = parse_read(source).name
    folder = os.path.dirname(folder) or "." if os.path.basename(folder) == "feats.scp" else folder
    path, pack = os.path.join(folder, MANIFEST), None
    if os.path.isfile(path) and os.path.isfile(os.path.join(folder, RECORDS)):
        with inputs.open(path) as file:
            pack = manifest.decode(file.read(), path)
    with contextlib.suppress(DataError, ValueError, KeyError, TypeError):
        if pack:
            found = Recorded(**pack["front_end"])
        else:
            seconds, kind = float(text("frame_shift")), text("feats_type")
            config = text("conf", f"{kind}.conf") if kind in KINDS else ""
            if (rate := text(RATE_FILE)).isdecimal():
                config = at_rate(config, int(rate))
            found = Recorded(kind, seconds, config)
        if found.features in KINDS and 0 < found.frame_seconds < 1e6 and "--" in str(found.config):
            return found._replace(config=str(found.config))
    return None
