"""Whether the files of a Kaldi data directory are sorted, and agree on their keys."""

import itertools
import logging
import os
from collections.abc import Iterable

from featkit._audio.segments import SEGMENT_FORM
from featkit._commands.inspection.findings import Findings
from featkit._corpus.data_dir import SPEAKER_LISTS, UTTERANCE_LISTS
from featkit._errors import DataError
from featkit._io.specifiers import to_bytes
from featkit._io.text import KeyedList, split_fields
from featkit._tables.access import TableAccess

_log = logging.getLogger(__name__)


def cross_check(paths: dict[str, str], access: TableAccess, findings: Findings) -> None:
    decisions = os.path.join(os.path.dirname(next(iter(paths.values()))), "vad.scp")
    paths = paths | ({"vad.scp": decisions} if os.path.isfile(decisions) else {})
    lists = {name: _read(path, access, findings) for name, path in paths.items()}
    for name, keys in lists.items():
        _check_order(paths[name], keys)
    for name in sorted(lists.keys() & {"cmvn.scp", "vad.scp"}):
        for key, place in lists[name].items():
            try:
                where = f"{paths[name]}: {key}: {place}"
                if not place.endswith("|") or access.gate.admits(where, is_in_list=True):
                    size = access.at(place).whole().size
                    if name == "vad.scp" and size != (frames := findings.frames.get(key, size)):
                        raise DataError(f"it has {size} decisions, for {frames} frames")
            except DataError as error:
                findings.add(f"{paths[name]}: {key}: {error.message}", key=key)
    by_utterance = {name: lists[name] for name in UTTERANCE_LISTS if name in lists}
    if "segments" in lists:
        by_utterance.pop("wav.scp", None)  # Its keys are recordings.
    speakers = lists.get("utt2spk", {})
    by_speaker = {name: lists[name] for name in SPEAKER_LISTS if name in lists}
    if "utt2spk" in lists:
        by_speaker["utt2spk"] = dict.fromkeys(speakers.values(), "")
    for group in (by_utterance, by_speaker):
        for key in dict.fromkeys(key for keys in group.values() for key in keys):
            if absent := [name for name, keys in group.items() if key not in keys]:
                present = next(name for name in group if name not in absent)
                findings.add(f"{key} is in {present}, but not in {', '.join(absent)}", key=key)

    if {"segments", "wav.scp", "feats.scp"} <= lists.keys():  # Else the audio's survey has seen it.
        for key, rest in lists["segments"].items():
            if (recording := split_fields(rest)[0]) not in lists["wav.scp"]:
                findings.add(f"{key} is cut from {recording}, not in wav.scp", key=key)
    if {"utt2spk", "spk2utt"} <= lists.keys():
        listed = {
            key: owner for owner, keys in lists["spk2utt"].items() for key in split_fields(keys)
        }
        for key in listed | speakers:
            if listed.get(key) != speakers.get(key):
                findings.add(f"utt2spk and spk2utt disagree on the speaker of {key}", key=key)
    for key, count in lists.get("utt2num_frames", {}).items():
        if key in findings.frames and count != str(findings.frames[key]):
            findings.add(
                f"{key} has {findings.frames[key]} frames, but utt2num_frames says {count}", key=key
            )


def _check_order(path: str, keys: Iterable[str]) -> None:
    """Kaldi's programs read these files side by side, and lose what is out of order."""
    for before, key in itertools.pairwise(keys):
        if to_bytes(key) < to_bytes(before):
            cause = f"{path} is not sorted as by `LC_ALL=C sort`: {key} comes after {before}"
            _log.warning("%s, and Kaldi will not accept that", cause)
            return


def _read(path: str, access: TableAccess, findings: Findings) -> dict[str, str]:
    forms = {"wav.scp": "KEY AUDIO", "feats.scp": "KEY PLACE", "segments": SEGMENT_FORM}
    name = os.path.basename(path)
    file = KeyedList(f"scp:{path}", forms.get(name, "KEY VALUE"), access.inputs, access.problems)
    if name == "spk2utt":  # One line holds all of a speaker's keys.
        file.longest_line = max(file.longest_line, os.path.getsize(path))
    file.value_is_optional = name == "text"  # A key alone is an empty transcript.
    try:
        return {key: rest for _, key, rest in file}
    except DataError as error:
        findings.add(error.message)
        return {}
