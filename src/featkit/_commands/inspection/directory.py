"""The checks of a Kaldi data directory: whether its lists are sorted, and agree with each other."""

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

_Lines = dict[str, str]  # from each key of a list to the rest of its line
_Lists = dict[str, _Lines]  # by the name of the file, such as utt2spk

_LINE_FORMS = {"wav.scp": "KEY AUDIO", "feats.scp": "KEY PLACE", "segments": SEGMENT_FORM}

_log = logging.getLogger(__name__)


def check_data_dir(paths: dict[str, str], access: TableAccess, findings: Findings) -> None:
    """Add what is wrong to the findings, which already hold each matrix's number of frames.

    `paths` maps the name of each list in the directory to its path.
    """
    paths = _with_vad_scp(paths)
    lists = {name: _read_list(path, access, findings) for name, path in paths.items()}
    for name, lines in lists.items():
        _warn_if_unsorted(paths[name], lines)
    for name in ("cmvn.scp", "vad.scp"):
        if name in lists:
            _check_entries(paths[name], lists[name], access, findings)
    _check_same_keys(_lists_by_utterance(lists), findings)
    _check_same_keys(_lists_by_speaker(lists), findings)
    # Without feats.scp the audio itself was surveyed, and that has found such segments.
    if {"segments", "wav.scp", "feats.scp"} <= lists.keys():
        _check_recordings(lists["segments"], lists["wav.scp"], findings)
    if {"utt2spk", "spk2utt"} <= lists.keys():
        _check_speakers(lists["utt2spk"], lists["spk2utt"], findings)
    _check_frame_counts(lists.get("utt2num_frames", {}), findings)


def _with_vad_scp(paths: dict[str, str]) -> dict[str, str]:
    folder = os.path.dirname(next(iter(paths.values())))
    vad_scp = os.path.join(folder, "vad.scp")
    return paths | {"vad.scp": vad_scp} if os.path.isfile(vad_scp) else paths


def _read_list(path: str, access: TableAccess, findings: Findings) -> _Lines:
    name = os.path.basename(path)
    form = _LINE_FORMS.get(name, "KEY VALUE")
    file = KeyedList(f"scp:{path}", form, access.inputs, access.problems)
    if name == "spk2utt":  # One line holds all of a speaker's keys.
        file.longest_line = max(file.longest_line, os.path.getsize(path))
    file.value_is_optional = name == "text"  # A key alone is an empty transcript.
    try:
        return {key: rest for _, key, rest in file}
    except DataError as error:
        findings.add(error.message)
        return {}


def _warn_if_unsorted(path: str, keys: Iterable[str]) -> None:
    """Kaldi's programs read these files side by side, and lose whatever is out of order."""
    for previous, key in itertools.pairwise(keys):
        if to_bytes(key) < to_bytes(previous):
            cause = f"{path} is not sorted as by `LC_ALL=C sort`: {key} comes after {previous}"
            _log.warning("%s, and Kaldi will not accept that", cause)
            return


def _check_entries(path: str, places: _Lines, access: TableAccess, findings: Findings) -> None:
    """Read each value that an scp points to. One of vad.scp must have a decision for each frame."""
    is_vad = os.path.basename(path) == "vad.scp"
    for key, place in places.items():
        try:
            is_command = place.endswith("|")
            if is_command and not access.gate.admits(f"{path}: {key}: {place}", is_in_list=True):
                continue
            size = access.at(place).whole().size
            frames = findings.frames.get(key, size)
            if is_vad and size != frames:
                raise DataError(f"it has {size} decisions, for {frames} frames")
        except DataError as error:
            findings.add(f"{path}: {key}: {error.message}", key)


def _lists_by_utterance(lists: _Lists) -> _Lists:
    chosen = {name: lists[name] for name in UTTERANCE_LISTS if name in lists}
    if "segments" in lists:
        chosen.pop("wav.scp", None)  # Then its keys are recordings.
    return chosen


def _lists_by_speaker(lists: _Lists) -> _Lists:
    chosen = {name: lists[name] for name in SPEAKER_LISTS if name in lists}
    if "utt2spk" in lists:
        chosen["utt2spk"] = dict.fromkeys(lists["utt2spk"].values(), "")
    return chosen


def _check_same_keys(lists: _Lists, findings: Findings) -> None:
    all_keys = dict.fromkeys(key for lines in lists.values() for key in lines)
    for key in all_keys:
        lacking = [name for name, lines in lists.items() if key not in lines]
        if lacking:
            having = next(name for name in lists if name not in lacking)
            findings.add(f"{key} is in {having}, but not in {', '.join(lacking)}", key)


def _check_recordings(segments: _Lines, wav_scp: _Lines, findings: Findings) -> None:
    for key, rest in segments.items():
        recording, *_ = split_fields(rest)
        if recording not in wav_scp:
            findings.add(f"{key} is cut from {recording}, not in wav.scp", key)


def _check_speakers(utt2spk: _Lines, spk2utt: _Lines, findings: Findings) -> None:
    by_spk2utt = {key: speaker for speaker, keys in spk2utt.items() for key in split_fields(keys)}
    for key in by_spk2utt | utt2spk:
        if by_spk2utt.get(key) != utt2spk.get(key):
            findings.add(f"utt2spk and spk2utt disagree on the speaker of {key}", key)


def _check_frame_counts(utt2num_frames: _Lines, findings: Findings) -> None:
    for key, listed in utt2num_frames.items():
        frames = findings.frames.get(key)
        if frames is not None and listed != str(frames):
            findings.add(f"{key} has {frames} frames, but utt2num_frames says {listed}", key)
