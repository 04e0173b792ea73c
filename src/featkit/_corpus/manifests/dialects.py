"""The dialects of flat manifests: how each is recognised, and its owner's rules.

To add one, write its `Dialect` here and list it in `DIALECTS`. Give it a test, and a row in
docs/corpora.md.

A "role" is something that featkit looks for in a record, such as its audio, its text or its start.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from featkit._audio.sources import AudioSource, source_in_range
from featkit._corpus.manifests import headerless
from featkit._corpus.reading import (
    ManifestPaths,
    SearchFolder,
    has_extension,
    key_from_file_name,
    key_from_path,
)
from featkit._errors import DataError
from featkit._io.file_types import AUDIO_EXTENSIONS

# The names that mean the same to everybody, by role. The first that a record has counts.
# docs/corpora.md lists them, and a test keeps that list current.
COMMON_NAMES = {
    "key": ("id", "key", "utt_id", "utterance_id"),
    "audio": ("wav", "audio", "audio_path", "wav_path", "path", "file"),
    "text": (
        *("text", "txt", "sentence", "wrd", "words", "transcription", "transcript"),
        *("normalized_text", "raw_text", "raw_transcription"),
    ),
    "speaker": ("speaker", "speaker_id", "spk_id", "spk", "client_id"),
    "start": ("offset", "start", "start_time", "begin", "begin_time"),
    "end": ("end", "end_time"),  # in seconds
    "stop": ("stop",),  # an end in samples, which makes the start one in samples too
    "duration": ("duration",),
    "channel": ("channel", "channel_selector"),
    "opts": ("wav_opts",),  # SpeechBrain's options for reading, which are refused
}
# Names that are a start and an end in seconds only where both stand in one record.
START_END_PAIRS = (
    ("onset", "offset"),
    ("tmin", "tmax"),
    ("start_time", "stop_time"),
    ("starttime", "endtime"),
    ("starttime", "stoptime"),
    ("start_sec", "end_sec"),
)

_RANGE_OF_BYTES = re.compile(r"(.+):([0-9]{1,18}):([0-9]{1,18})")
_TIME_IN_SECONDS = re.compile(
    r"((?:start|begin|end)(?:_time)?|onset|offset|duration)_?[(\[](?:s|secs?|seconds)[)\]]"
)


@dataclass(frozen=True, repr=False, eq=False)
class Dialect:
    """One toolkit's manifests. The defaults are the rules that most of them have."""

    name: str

    # How it is recognised: by all the names of any one mark, or else by how its file starts.
    # A name that has capitals must be spelled just so.
    marks: tuple[tuple[str, ...], ...] = ()
    ruled_out_by: tuple[str, ...] = ()  # any of these names
    find_layout: headerless.LayoutFinder | None = None

    # Its own names for a role. They come before the common ones, or if `only_own` replace them.
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    only_own: tuple[str, ...] = ()

    key_of_path: Callable[[str], str] = key_from_file_name  # for a record that has no key
    source_of_path: Callable[[ManifestPaths, str], AudioSource] = ManifestPaths.source
    # Where a relative path is looked for. The first is the owner's own rule.
    folders: tuple[SearchFolder, ...] = ("working", "manifest", "clips")

    skip_column: str = ""  # A record in which this is true is left out.
    text_file_column: str = ""  # It names a file with the transcript, for a record with no `text`.

    duration_is_bound: bool = False  # It cuts even with no start, and the audio may end sooner.
    # Whether users add columns of times to such a manifest, and expect them to cut the audio.
    may_have_other_times: bool = True
    unquoted_between: str = ""  # the separator between which quotes are ordinary text

    is_strict: bool = False  # No owner decides what is ambiguous, so that is refused.

    def names_of(self, role: str) -> tuple[str, ...]:
        own = self.columns.get(role, ())
        return own if role in self.only_own else own + COMMON_NAMES[role]


def _nemo_source(paths: ManifestPaths, path: str) -> AudioSource:
    return paths.source(os.path.expanduser(path) if path.startswith("~/") else path)


def _ljspeech_source(paths: ManifestPaths, name: str) -> AudioSource:
    return paths.source(headerless.ljspeech_file_name(name))


def _ljspeech_key(name: str) -> str:
    return key_from_path(headerless.ljspeech_file_name(name))


def _fairseq_source(paths: ManifestPaths, path: str) -> AudioSource:
    """`a.zip:OFFSET:LENGTH` is the bytes of a member that the zip stores uncompressed."""
    if found := _RANGE_OF_BYTES.fullmatch(path):
        if has_extension(found[1], *AUDIO_EXTENSIONS):
            cause = f"{path} is a range of an audio file, and fairseq has ranges only of zips"
            raise DataError(cause, "Give the plain path, and samples in columns start and stop.")
        return source_in_range(paths.source(found[1]).name, int(found[2]), int(found[3]))
    return paths.source(path)


def _fairseq_key(path: str) -> str:
    found = _RANGE_OF_BYTES.fullmatch(path)
    return f"{key_from_path(found[1])}-{found[2]}" if found else key_from_path(path)


# As NeMo's classic loader reads it. Its clips may carry the times at which they were cut from
# something else, so only `offset` and `duration` cut.
NEMO = Dialect(
    "NeMo",
    marks=(("audio_filepath",), ("audio_filename",)),
    columns={
        "audio": ("audio_filepath", "audio_filename"),
        "speaker": (*COMMON_NAMES["speaker"], "label"),
        "start": ("offset",),
        "channel": ("channel_selector",),
    },
    only_own=("start", "end", "stop", "channel"),
    key_of_path=key_from_path,  # Its corpora use one file name in many folders.
    source_of_path=_nemo_source,
    folders=("manifest", "clips", "working"),
    skip_column="_skipme",
    text_file_column="text_filepath",
    duration_is_bound=True,
    may_have_other_times=False,
)

WENET = Dialect(
    "WeNet",
    marks=(("key", "wav", "txt"),),
    columns={"key": ("key",), "text": ("txt",), "start": ("start",)},
)

SPEECHBRAIN = Dialect(
    "SpeechBrain",
    marks=(
        ("ID", "duration", "wav"),
        ("wav", "start", "stop"),
        *(("id", "wav", name) for name in ("spk_id", "wrd", "words")),
    ),
    columns={"start": ("start",)},
)

COMMON_VOICE = Dialect(
    "Common Voice",
    marks=(("client_id", "path", "sentence"), ("path", "sentence", "up_votes")),
    folders=("clips", "manifest", "working"),
    may_have_other_times=False,
    unquoted_between="\t",
)

LJSPEECH = Dialect(
    "LJSpeech",
    find_layout=headerless.ljspeech_layout,
    columns={"audio": ("id",), "text": ("normalized_text",)},
    only_own=("key",),
    key_of_path=_ljspeech_key,
    source_of_path=_ljspeech_source,
    folders=("wavs", "manifest"),
    may_have_other_times=False,
    unquoted_between="|",
)

FAIRSEQ = Dialect(
    "fairseq",
    find_layout=headerless.fairseq_layout,
    key_of_path=_fairseq_key,
    source_of_path=_fairseq_source,
    may_have_other_times=False,
    unquoted_between="\t",
)

FAIRSEQ_SPEECH_TO_TEXT = Dialect(
    "fairseq's speech-to-text",
    marks=(("id", "audio", "n_frames", "tgt_text"),),
    columns={"text": (*COMMON_NAMES["text"], "tgt_text")},
    key_of_path=_fairseq_key,
    source_of_path=_fairseq_source,
    may_have_other_times=False,
    unquoted_between="\t",
)

FUNASR = Dialect(
    "FunASR",
    marks=(("key", "source"),),
    # Beside other audio, a `source` only tells where that came from.
    ruled_out_by=(*COMMON_NAMES["audio"], "file_name"),
    columns={"key": ("key",), "audio": ("source",), "text": ("target",)},
)

AUDIO_FOLDER = Dialect(
    "Hugging Face's audio folder",
    marks=(("file_name",), ("audio_file_name",)),
    ruled_out_by=COMMON_NAMES["audio"],
    columns={"audio": ("file_name", "audio_file_name")},
    folders=("manifest", "clips", "working"),
)

PLAIN_TABLE = Dialect(
    "a plain table", columns={"audio": (*COMMON_NAMES["audio"], "filename")}, is_strict=True
)

# A manifest has the first dialect that it matches.
DIALECTS = (
    NEMO,
    WENET,
    SPEECHBRAIN,
    COMMON_VOICE,
    FAIRSEQ,
    LJSPEECH,
    FAIRSEQ_SPEECH_TO_TEXT,
    FUNASR,
    AUDIO_FOLDER,
)


def dialect_of(names: Collection[str]) -> Dialect:
    """Return the dialect of a record that has these names."""
    spellings = {*names, *map(normal_name, names)}
    for dialect in DIALECTS:
        is_marked = any(map(spellings.issuperset, dialect.marks))
        if is_marked and spellings.isdisjoint(dialect.ruled_out_by):
            return dialect
    return PLAIN_TABLE


def normal_name(name: str) -> str:
    """Return the spelling in which names are compared: `Speaker ID` gives `speaker_id`.

    A time may state that it is in seconds: `Start (s)` gives `start`.
    """
    normal = re.sub("[ -]+", "_", name.strip().lower())
    in_seconds = _TIME_IN_SECONDS.fullmatch(normal)
    return in_seconds[1] if in_seconds else normal
