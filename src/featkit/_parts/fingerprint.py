"""What tells a later run whether a recording is still the same, without reading it."""

import functools
import os
import stat
from collections.abc import Callable

from featkit._audio.sources import AudioSource
from featkit._io.inputs import InputGuard
from featkit._io.snapshots import lasting_stamp
from featkit._io.specifiers import to_bytes
from featkit._parts.shell_commands import OWN_STREAMS, arguments, reads_only

# Its name, size and time; the lasting stamps of its files; and whether there may be others.
SourceStamp = tuple[str, list[tuple[int, ...]], bool]


class SourceStamper:
    """`absent` hears of the arguments that are no files, but may yet come to be."""

    def __init__(self, guard: InputGuard, absent: Callable[[str], object] | None = None) -> None:
        self._guard, self._absent = guard, absent
        # An archive has many entries, and most words of a command are those of the last.
        self._status = functools.lru_cache(maxsize=256)(_status)
        self.hides_files = False  # whether any so far may

    def of(self, source: AudioSource) -> SourceStamp:
        name, _, kind, size, modified, *_ = source
        text = f"{name} {size} {modified}"
        if kind == "file":
            return text, [source.lasting], False
        if source.parts:
            texts, files, hidden = zip(*map(self.of, source.parts), strict=True)
            return " ".join(texts), [x for own in files for x in own], any(hidden)
        if kind in ("entry", "member", "packed"):
            # Of a shard that a command sends, `modified` is the checksum of the audio.
            return text, [*map(lasting_stamp, self._status(name.rpartition(":")[0]))], False
        stamp = self._of_command(name) if kind == "command" else (text, [], True)
        self.hides_files |= stamp[2]
        return stamp

    def _of_command(self, command: str) -> SourceStamp:
        texts, files, paths, reads_device = [command], [], set(OWN_STREAMS), False
        for path in arguments(command):
            if not (found := self._status(path)):
                if self._absent:
                    self._absent(path)
                continue
            [status] = found
            if path in OWN_STREAMS or stat.S_ISDIR(status.st_mode):  # as in `-t wav`, beside wav/
                continue
            if stat.S_ISREG(status.st_mode):
                self._guard(status, path)
                texts.append(f"{status.st_size} {status.st_mtime_ns}")
                files.append(lasting_stamp(status))
                paths.add(path)
            else:
                reads_device = True
        return " ".join(texts), files, reads_device or not reads_only(command, paths)


def _status(path: str) -> list[os.stat_result]:
    try:
        return [os.stat(to_bytes(path))]
    except OSError:
        return []
