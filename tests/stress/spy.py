"""Runs in each process of a job before featkit does. It logs the system calls that concern the
job's folder, as lines of JSON, and can fail one of them."""

import errno
import fcntl
import json
import os
import re
import shutil  # noqa: F401  It chooses its calls by their identity when it is imported.
import threading

_ON_DESCRIPTORS = "write writev pwrite pwritev ftruncate fsync fchmod fstat dup close"
_ON_PATHS = "open mkdir rmdir unlink rename replace chmod stat listdir utime symlink"
_flock = fcntl.flock


def likeness(call, path):
    """The same for a call in another run, and for those on the many files of a folder."""
    return f"{call} {re.sub(r'[0-9a-f]{16}|[0-9]{2,}', 'N', path)}"


def _whole(place, folder=None):
    if isinstance(place, int):
        return os.readlink(f"/proc/self/fd/{place}")
    path = os.path.join("" if folder is None else _whole(folder), os.fsdecode(place))
    return os.path.abspath(path)


def _led_to(link, target):
    return os.path.join(os.path.dirname(link), target)


def install(root, log, *, as_on_nfs=False, failing=None):
    """`failing` is a likeness, and which of the calls that have it."""
    from featkit._io import disk

    def is_due(call, path):
        if not failing or likeness(call, path) != failing[0]:
            return False
        with open(f"{log}.count", "ab", buffering=0) as count:
            count.write(b".")
            return count.tell() == failing[1]

    def spied(call, function, places, arguments, keywords):
        try:
            paths = [_whole(place, keywords.get("dir_fd")) for place in places]
        except (OSError, TypeError):
            paths = [""]
        # The thread for write-back promises nothing.
        if not f"{paths[0]}/".startswith(f"{root}/") or threading.current_thread().daemon:
            return function(*arguments, **keywords)
        paths = [os.path.relpath(path, root) for path in paths]
        if call == "open" and arguments[1] & os.O_CREAT:
            call = "create"
        with open(log, "a") as lines:
            _flock(lines, fcntl.LOCK_EX)  # So that the log has the true order of all processes.
            if is_due(call, paths[0]):
                print(json.dumps(["failed", *paths]), file=lines)
                if call == "close":  # It frees the descriptor even so.
                    function(*arguments)
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            result = function(*arguments, **keywords)
            print(json.dumps([call, *paths]), file=lines)
        return result

    def watch(call, function):
        if call == "symlink":
            return lambda to, link: spied(call, function, [link, _led_to(link, to)], (to, link), {})
        count = 2 if call in ("rename", "replace") else 1
        return lambda *given, **named: spied(call, function, given[:count] or ".", given, named)

    def system_call(name, *given, real=disk.system_call):
        if name == "renameat2" and as_on_nfs:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        places = given[1:4:2] if name == "renameat2" else given[:1]
        return spied(name, real, places, (name, *given), {})

    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    for call in f"{_ON_DESCRIPTORS} {_ON_PATHS}".split():
        setattr(os, call, watch(call, getattr(os, call)))
    disk.system_call = system_call
    if as_on_nfs:
        fcntl.flock = no_locks
