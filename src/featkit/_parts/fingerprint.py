"""The fingerprint of a part's inputs, which tells a later run whether they are still the same.

No audio is read for it. A file is known by its status, as in `make`, but more strictly, so that a
swap for another file of the same size and time is noticed too.

Records store the digests. So the text that goes into them is a stored format: any change to it
makes every finished part stale. It must hold only plain values, and never the `repr` of a class.
"""

import functools
import hashlib
import os
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from featkit._audio.mixes import Mix
from featkit._audio.segments import ManifestConstraints
from featkit._audio.sources import AudioSource
from featkit._corpus.utterances import Utterance
from featkit._io.inputs import InputGuard
from featkit._io.snapshots import STAMP_IDENTITY, FileStamp, lasting_stamp
from featkit._io.specifiers import to_bytes
from featkit._parts.shell_commands import STANDARD_STREAMS, possible_paths, reads_only

# Of `ManifestConstraints`, the first few fields are always digested, and these where they are set.
_ALWAYS_DIGESTED = 5
_DIGESTED_IF_SET = ("stated_times", "has_video")


class PartFingerprint(NamedTuple):
    """What one part is made from. Its record keeps `inputs` and `identity`."""

    inputs: str  # a digest of its lines of the lists, and of the sizes and mtimes of its files
    identity: str  # a digest of those files' ctimes and inodes, which no program can choose
    last_change_ns: int  # when the last of those files was written, renamed or linked
    opaque_source: str  # the first source that may read files unknown to us, or ""


class SourceStamp(NamedTuple):
    """What can be known of one recording's source without reading it."""

    text: str  # its name, and the sizes and mtimes of its files
    files: list[FileStamp]  # the `lasting_stamp` of each of those files
    is_opaque: bool  # whether it may read other files too, as a script or a FIFO does


StampSource = Callable[[AudioSource], SourceStamp]


class FingerprintBuilder:
    """Digests a part's utterances in their order. Text and speakers do not count."""

    def __init__(self, stamp_source: StampSource) -> None:
        self._stamp_source = stamp_source
        self._inputs = hashlib.sha256()
        self._identity = hashlib.sha256()
        self._last_change_ns = 0
        self._opaque_source = ""
        # A source is stamped once, and its segments then name it by number. Only its hash is
        # kept, since a part may have millions of sources.
        self._source_numbers: dict[int, int] = {}

    def add(self, utterances: Iterable[Utterance]) -> None:
        lines: list[str] = []
        files: list[FileStamp] = []
        source_numbers = self._source_numbers
        for key, source, segment, warp, _ in utterances:
            next_number = len(source_numbers)
            number = source_numbers.setdefault(hash(source), next_number)
            if number == next_number:
                text, source_files, is_opaque = self._stamp_source(source)
                lines.append(f"{text}\n")
                files += source_files
                if is_opaque and not self._opaque_source:
                    self._opaque_source = str(source)
            cut = segment and (segment.start, segment.end, segment.channel)
            constraints = ""
            if segment and segment.constraints:
                constraints = _describe_constraints(segment.constraints)
            if source.mix:
                constraints += _describe_mix(source.mix)
            lines.append(f"{key} {number} {cut} {warp}{constraints}\n")
        self._inputs.update(to_bytes("".join(lines)))
        if files:
            identities = [stamp[STAMP_IDENTITY] for stamp in files]  # (ctime, inode)
            self._identity.update(b"".join([b"%d %d\n" % identity for identity in identities]))
            latest_ctime_ns, _ = max(identities)
            self._last_change_ns = max(self._last_change_ns, latest_ctime_ns)

    def finish(self) -> PartFingerprint:
        return PartFingerprint(
            inputs=self._inputs.hexdigest(),
            identity=self._identity.hexdigest(),
            last_change_ns=self._last_change_ns,
            opaque_source=self._opaque_source,
        )


def _describe_constraints(constraints: ManifestConstraints) -> str:
    text = f" {constraints[:_ALWAYS_DIGESTED]}"
    for name in _DIGESTED_IF_SET:
        if value := getattr(constraints, name):
            text += f" {name}={value}"
    return text


def _describe_mix(mix: Mix) -> str:
    """The ids of its tracks do not count. lhotse draws new ones whenever it pads or truncates."""
    text = f" {mix.rate} {mix.length} {mix.end_of_tracks} {mix.reference} {mix.volume}"
    for sound, parts, offset, snr, is_audible in mix.tracks:
        if isinstance(sound, Mix):
            what = _describe_mix(sound)
        else:
            assert sound.constraints
            what = f" {sound.start} {sound.end}{_describe_constraints(sound.constraints)}"
        text += f" [{parts} {offset} {snr} {is_audible}{what}]"
    return text


class SourceStamper:
    """Stamps located sources: files, entries of archives, members of shards and commands.

    `guard` is shown each file that a command names. `on_absent` is told of a command's words that
    name no file now, since one of them may come to exist, as in `cat new.wav || cat old.wav |`.
    """

    def __init__(self, guard: InputGuard, on_absent: Callable[[str], object] | None = None) -> None:
        self._guard = guard
        self._on_absent = on_absent
        # An archive has many entries, and most words of a command are those of the one before.
        self._stat = functools.lru_cache(maxsize=256)(_stat_if_present)
        self.has_seen_opaque = False

    def stamp(self, source: AudioSource) -> SourceStamp:
        text = f"{source.name} {source.size} {source.modified}"
        if source.cast and source.kind not in ("member", "packed"):
            text += f" {source.cast}"
        if source.kind in ("file", "range"):
            return SourceStamp(text, [source.lasting], False)
        if source.parts or source.mix:
            return self._stamp_parts(source.parts)
        if source.kind in ("entry", "member", "packed"):
            # A shard that a command sends has no file. There, `modified` is the audio's checksum.
            status = self._stat(source.name.rpartition(":")[0])
            return SourceStamp(text, [lasting_stamp(status)] if status else [], False)
        if source.kind == "command":
            stamp = self._stamp_command(source.name)
        else:
            stamp = SourceStamp(text, [], is_opaque=True)
        self.has_seen_opaque |= stamp.is_opaque
        return stamp

    def _stamp_parts(self, sources: Iterable[AudioSource]) -> SourceStamp:
        """Stamp a mix, or a recording whose channels come from several sources."""
        stamps = [self.stamp(source) for source in sources]
        return SourceStamp(
            text=" ".join(stamp.text for stamp in stamps),
            files=[file for stamp in stamps for file in stamp.files],
            is_opaque=any(stamp.is_opaque for stamp in stamps),
        )

    def _stamp_command(self, command: str) -> SourceStamp:
        texts = [command]
        files: list[FileStamp] = []
        known_paths = set(STANDARD_STREAMS)
        reads_device = False
        for path in possible_paths(command):
            status = self._stat(path)
            if status is None:
                if self._on_absent:
                    self._on_absent(path)
            elif path in STANDARD_STREAMS or stat.S_ISDIR(status.st_mode):
                continue  # A word may name a folder by chance, as `-t wav` does beside wav/.
            elif stat.S_ISREG(status.st_mode):
                self._guard(status, path)
                texts.append(f"{status.st_size} {status.st_mtime_ns}")
                files.append(lasting_stamp(status))
                known_paths.add(path)
            else:
                reads_device = True
        is_opaque = reads_device or not reads_only(command, known_paths)
        return SourceStamp(" ".join(texts), files, is_opaque)


def _stat_if_present(path: str) -> os.stat_result | None:
    try:
        return os.stat(to_bytes(path))
    except OSError:
        return None
