"""Tell the user why parts are made again, and which are kept without proof."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from featkit._options.declare import as_flag, format_option_value
from featkit._parts.maker import PartMaker
from featkit._parts.plan import Part
from featkit._parts.records import PartRecord

_log = logging.getLogger(__name__)


def unproved(job: PartMaker, planned: Sequence[Part], found: Mapping[int, PartRecord]) -> set[int]:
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


def tell_of_mended(job: PartMaker, planned: Sequence[Part], numbers: Mapping[str, int]) -> None:
    """`numbers` are the parts of utterances that were skipped."""
    wanted = set(numbers.values())
    if parts := [part for part in planned if part.number in wanted]:
        _log.info("making %s again: %s can be read now", _archives(job, parts), min(numbers))


def tell_what_is_replaced(job: PartMaker, due: Sequence[Part]) -> None:
    by_options, by_reason = defaultdict[str, list[Part]](list), defaultdict[str, list[Part]](list)
    for part in due:
        old = job.files.read_record(part.number)
        if old and old.options != job.options:
            by_options[_changes(job, old.options)].append(part)
        elif old:
            by_reason[_reason(job, part, old)].append(part)
        elif os.path.exists(job.files.archive(part.number)):
            by_reason["its record is missing, damaged or of a later featkit"].append(part)
    for changes, parts in by_options.items():
        _log.warning("replacing %s: the last run had another %s", _archives(job, parts), changes)
    for reason, parts in by_reason.items():
        _log.info("making %s again: %s", _archives(job, parts), reason)


def _reason(job: PartMaker, part: Part, old: PartRecord) -> str:
    if old.parts != job.parts:
        return f"the last run had {old.parts} parts, and this one has {job.parts}"
    if old.inputs != part.inputs:
        return "its lines of the lists have changed, or the size or time of its audio"
    if old.is_outdated(part.utterances, has_statistics=job.files.has_statistics):
        return f"featkit {old.featkit} made it, and its values have since been corrected"
    if old.identity not in ("", part.identity):
        return "audio of the same size and time was replaced, moved or touched"
    if old.identity or not job.files.is_intact(part.number, old):
        return "its own files were removed, changed, copied or touched"
    return "its record, of an earlier featkit, cannot vouch for its audio"


def _changes(job: PartMaker, old: Mapping[str, Any]) -> str:
    if (kind := old.get("features")) != (new_kind := job.options.get("features")):
        return f"kind of features ({kind}, now {new_kind})"
    usual = job.work.defaults()
    was, now = (
        usual | dict(x) | {"compress": "compression_method" in x} for x in (old, job.options)
    )
    return ", ".join(
        as_flag(name) + _change(*(_shown(own.get(name, "")) for own in (was, now)))
        for name in sorted(was | now)
        if was.get(name) != now.get(name)
    )


def _change(was: str, now: str) -> str:
    return f" ({was}, now {now})" if was != now else ""


def _shown(value: Any) -> str:
    text = format_option_value(value) or "none"
    return text if len(text) <= 40 else f"{text[:40]}..."  # Statistics are options too.


def _archives(job: PartMaker, parts: Sequence[Part]) -> str:
    more = f" and {len(parts) - 1} more" if parts[1:] else ""
    return job.files.archive(parts[0].number) + more
