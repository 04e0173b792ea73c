"""For the commands whose IN is stored features, or else AUDIO to compute them from."""

import os

from featkit._errors import UsageError
from featkit._features.backends import check_names
from featkit._inputs.data_dir import lists_in
from featkit._inputs.forms import form_by_name
from featkit._inputs.options import ManifestOptions
from featkit._inputs.probes import holds_audio
from featkit._options.declare import flag
from featkit._run.request import Request
from featkit._run.run import Run
from featkit._run.settings import ExtractionOutput, Settings
from featkit._streams.names import ReadSpecifier, parse_read
from featkit._tables.access import Access


def audio_in(
    name: str, segments: str | None, given: list[str], access: Access, options: ManifestOptions
) -> tuple[str, str | None] | None:
    """AUDIO and its segments, unless IN is features.

    `given` are the flags that only audio takes. With any, a stream or a data directory is audio.
    """
    lists, path = lists_in(name), parse_read(name).name
    if "wav.scp" in lists and (given or "feats.scp" not in lists):
        return lists["wav.scp"], segments or lists.get("segments")
    is_stored = os.path.isfile(path) or form_by_name(ReadSpecifier("", path)) in ("folder", "range")
    if (not lists and holds_audio(name, access, options)) if is_stored else given or segments:
        return name, segments
    for odd in [*given, *["segments"] * (segments is not None)]:
        raise UsageError(f"{name} holds features, and {flag(odd)} is not an option for those")
    return None


def settings_for(command: str, request: Request, run: Run) -> Settings:
    check_names(request.device, request.backend)
    settings = request.settings(run.inputs)
    if request.is_in_parts:
        raise UsageError(f"{command} makes no parts", "Store the features, and run it on those.")
    for name in ExtractionOutput.fields().keys() & request.given:
        raise UsageError(f"{command} writes no table of features, so it has no {flag(name)}")
    return settings
