"""Tell the user why parts are made again, and which are kept without proof."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from featkit._commands.parts.job import Job
from featkit._commands.parts.plan import Part
from featkit._commands.parts.records import Record
from featkit._options.declare import flag, spell

_log = logging.getLogger(__name__)


def unproved(job: Job, planned: Sequence[Part], found: Mapping[int, Record]) -> set[int]:
    """The finished parts to make again, since their audio may have changed unseen."""
    finished = [part for part in planned if part.number in found]
    provisional = [part for part in finished if found[part.number].provisional]
    if old := [part for part in provisional if not part.hidden]:
        _log.warning(
            "keeping %s of an earlier featkit, which cannot tell whether a link or a folder now "
            "leads to other audio of the same size and time. If so, delete the archives.",
            _archives(job, old),
        )
    # Else all the work of the runs with --part would be done twice.
    kept = [] if job.is_joined_later else [part for part in provisional if part.hidden]
    if kept:
        _log.warning(
            "keeping %s from --part, though %s may give other audio by now",
            *(_archives(job, kept), kept[0].hidden),
        )
    numbers = {part.number for part in finished if part.hidden} - {part.number for part in kept}
    if again := [part for part in finished if part.number in numbers]:
        _log.info(
            "making %s again: it cannot be told whether %s still gives the same audio",
            *(_archives(job, again), again[0].hidden),
        )
    return numbers


def tell_what_is_replaced(job: Job, due: Sequence[Part]) -> None:
    by_options: dict[str, list[Part]] = {}
    swapped = []
    for part in due:
        if not (old := job.files.read_record(part.number)):
            continue
        if old.options != job.options:
            by_options.setdefault(_changes(job, old.options), []).append(part)
        elif old.inputs == part.inputs and old.identity not in ("", part.identity):
            swapped.append(part)
    for changes, parts in by_options.items():
        _log.warning("replacing %s: the last run had another %s", _archives(job, parts), changes)
    if swapped:
        _log.info(
            "making %s again: audio of the same size and time was replaced, moved or touched",
            _archives(job, swapped),
        )


def _changes(job: Job, old: Mapping[str, Any]) -> str:
    if (kind := old.get("features")) != (new_kind := job.options.get("features")):
        return f"kind of features ({kind}, now {new_kind})"
    usual = job.work.defaults()
    was, now = (
        usual | dict(x) | {"compress": "compression_method" in x} for x in (old, job.options)
    )
    return ", ".join(
        f"{flag(name)} ({_shown(was.get(name, ''))}, now {_shown(now.get(name, ''))})"
        for name in sorted(was | now)
        if was.get(name) != now.get(name)
    )


def _shown(value: Any) -> str:
    text = spell(value) or "none"
    return text if len(text) <= 40 else f"{text[:40]}..."  # Statistics are options too.


def _archives(job: Job, parts: Sequence[Part]) -> str:
    more = f" and {len(parts) - 1} more" if parts[1:] else ""
    return job.files.archive(parts[0].number) + more
