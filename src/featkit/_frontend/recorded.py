"""The front end that a pack or a data directory says its features came from.

A pack keeps it in its manifest. A data directory keeps it in the files feats_type, frame_shift,
sample_frequency and conf/KIND.conf. A table's own record (see `_tables.provenance`) says more, so
this serves where there is none.
"""

import contextlib
import os
from typing import Any, NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._frontend.kinds import FEATURE_KINDS
from featkit._frontend.settings import ExtractionSettings
from featkit._io.inputs import Inputs
from featkit._io.specifiers import parse_rspecifier
from featkit._io.text import read_lines
from featkit._options.config import config_at_rate
from featkit._tables.pack_format import PACK_MANIFEST, PACK_RECORDS, decode_manifest

RATE_FILE = "sample_frequency"


class RecordedFrontEnd(NamedTuple):
    """A pack's manifest stores these fields under these names."""

    features: str  # the kind, such as fbank
    frame_seconds: float
    config: str  # as --print-config gives it


def as_recorded(settings: ExtractionSettings) -> RecordedFrontEnd:
    """What a pack's manifest is to say about features that were made with these settings."""
    features = settings.features
    config = settings.front.config()
    if features.sample_frequency:  # The pipeline rounds the frame shift to whole samples.
        return RecordedFrontEnd(features.name, settings.front.pipeline().frame_seconds, config)
    return RecordedFrontEnd(features.name, features.frame_seconds, config)


def recorded_front_end(source: str, inputs: Inputs) -> RecordedFrontEnd | None:
    """Read it from a pack, a data directory, or the feats.scp of one.

    Another program's directory may have some of the same files with other contents. So anything
    that is missing or makes no sense gives None, and is no error.
    """
    folder = parse_rspecifier(source).name
    if os.path.basename(folder) == "feats.scp":
        folder = os.path.dirname(folder) or "."
    manifest = _read_pack_manifest(folder, inputs)
    with contextlib.suppress(DataError, ValueError, KeyError, TypeError):
        if manifest:
            found = RecordedFrontEnd(**manifest["front_end"])
        else:
            found = _read_data_directory(folder, inputs)
        config = str(found.config)
        if found.features in FEATURE_KINDS and 0 < found.frame_seconds < 1e6 and "--" in config:
            return found._replace(config=config)
    return None


def _read_pack_manifest(folder: str, inputs: Inputs) -> dict[str, Any] | None:
    path = os.path.join(folder, PACK_MANIFEST)
    if not (os.path.isfile(path) and os.path.isfile(os.path.join(folder, PACK_RECORDS))):
        return None
    with inputs.open(path) as file:
        return decode_manifest(file.read(), path)


def _read_data_directory(folder: str, inputs: Inputs) -> RecordedFrontEnd:
    def text_of(*names: str) -> str:
        path = os.path.join(folder, *names)
        if not os.path.isfile(path):
            return ""
        lines = read_lines(path, inputs, longest=limits.RECORD_CHARACTERS)
        return "\n".join(line for _, line in lines)

    frame_seconds = float(text_of("frame_shift"))
    kind = text_of("feats_type")
    config = text_of("conf", f"{kind}.conf") if kind in FEATURE_KINDS else ""
    sample_rate = text_of(RATE_FILE)
    if sample_rate.isdecimal():
        config = config_at_rate(config, int(sample_rate))
    return RecordedFrontEnd(kind, frame_seconds, config)
