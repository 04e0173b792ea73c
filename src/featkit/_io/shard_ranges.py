"""Names that stand for numbered shards, such as `shard-{000..127}.tar`."""

import re
from collections.abc import Iterator

# NeMo writes other brackets, and `_OP_0..127_CL_`.
SHARD_RANGE = re.compile(r"(?:[{(\[<]|_OP_)([0-9]{1,9})\.\.([0-9]{1,9})(?:[})\]>]|_CL_)")


def expand_ranges(name: str) -> Iterator[str]:
    """Expand each range as the shell does, with any leading zeros. Other names yield themselves."""
    match = SHARD_RANGE.search(name)
    if not match:
        yield name
        return
    first, last = map(int, match.groups())
    step = 1 if first <= last else -1
    digits = min(map(len, match.groups()))
    for number in range(first, last + step, step):
        for rest in expand_ranges(name[match.end() :]):
            yield f"{name[: match.start()]}{number:0{digits}d}{rest}"
