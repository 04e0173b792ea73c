"""For the commands whose IN is stored features, or else AUDIO to compute them from."""

import os

from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.forms import form_by_name
from featkit._corpus.probes import holds_audio
from featkit._errors import UsageError
from featkit._frontend.backends import check_device_and_backend
from featkit._frontend.resolver import Request
from featkit._frontend.settings import ExtractionOutputOptions, ExtractionSettings
from featkit._io.specifiers import ReadSpecifier, parse_rspecifier
from featkit._options.declare import as_flag
from featkit._options.job import ManifestOptions
from featkit._run.run import Run
from featkit._tables.access import TableAccess


def audio_in(
    name: str, segments: str | None, given: list[str], access: TableAccess, options: ManifestOptions
) -> tuple[str, str | None] | None:
    """AUDIO and its segments, unless IN is features.

    `given` are the flags that only audio takes. With any, a stream or a data directory is audio.
    """
    lists, path = data_dir_files(name), parse_rspecifier(name).name
    if "wav.scp" in lists and (given or "feats.scp" not in lists):
        return lists["wav.scp"], segments or lists.get("segments")
    is_stored = os.path.isfile(path) or form_by_name(ReadSpecifier("", path)) in ("folder", "range")
    if (not lists and holds_audio(name, access, options)) if is_stored else given or segments:
        return name, segments
    for odd in [*given, *["segments"] * (segments is not None)]:
        raise UsageError(f"{name} holds features, and {as_flag(odd)} is not an option for those")
    return None


def settings_for(command: str, request: Request, run: Run) -> ExtractionSettings:
    check_device_and_backend(request.device, request.backend)
    settings = request.settings(run.inputs)
    if request.is_in_parts:
        raise UsageError(f"{command} makes no parts", "Store the features, and run it on those.")
    for name in ExtractionOutputOptions.fields().keys() & request.given:
        raise UsageError(f"{command} writes no table of features, so it has no {as_flag(name)}")
    return settings
