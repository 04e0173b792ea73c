"""The survey of a table of features."""

import difflib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from featkit._commands.inspection.comparison import Comparison
from featkit._commands.inspection.findings import Findings, Values, by_frequency
from featkit._commands.table_job import skippable
from featkit._errors import DataError, EntryError
from featkit._inputs.frames import FrameRate
from featkit._tables.catalogs.base import Catalog, Entry


def survey_features(
    catalog: Catalog, key: str | None, rate: FrameRate, other: Comparison | None, findings: Findings
) -> dict[str, Any]:
    values, total = Values(), catalog.known_length()
    report: dict[str, Any] = {}
    encodings: Counter[str] = Counter()
    dtypes: Counter[str] = Counter()
    by_dimension: dict[str, list[str]] = defaultdict(list)
    for entry in _entries(catalog, key, findings):
        findings.step(total)
        try:
            stored = entry.open()
            array = entry.read(stored)
        except DataError as error:
            findings.note(entry.key, skippable(error))
            if other:
                other.pass_over(entry.key)
            continue
        findings.frames[entry.key] = len(array) if array.ndim else 1
        if rate.is_assumed and (seconds := stored.frame_seconds):
            rate = FrameRate(1 / seconds, seconds * 1000, seconds, "the first header")
        findings.measure(findings.frames[entry.key] * rate.seconds)
        encodings[stored.encoding] += 1
        dtypes[array.dtype.name] += 1
        if unfit := values.add(array):
            findings.add(f"{entry.where}: {unfit} of its values are NaN or infinite", key=entry.key)
        if array.size:
            by_dimension["x".join(map(str, array.shape[1:])) or "vector"].append(entry.key)
        else:
            findings.add(f"{entry.where}: it is empty", key=entry.key)
        if other:
            other.compare(entry.key, array, stored.encoding)
        if key is not None:
            report = {"key": key, "shape": list(array.shape), "matrix": array}

    dimensions = Counter({name: len(keys) for name, keys in by_dimension.items()})
    for name, _ in dimensions.most_common()[1:]:
        usual = dimensions.most_common(1)[0][0]
        for odd in by_dimension[name]:
            findings.add(f"{odd}: its dimension is {name}, where most are {usual}", key=odd)
    for fault in catalog.faults() if key is None else ():
        findings.note("", fault)
    if not findings.frames and not findings.problems:
        findings.add(f"{catalog.name} is empty")
    return {
        "kind": "features",
        **findings.lengths(),
        "frames": sum(findings.frames.values()),
        "frame_rate": rate.hertz,
        "frame_rate_origin": rate.origin,
        "dimensions": by_frequency(dimensions),
        "encodings": by_frequency(encodings),
        "dtypes": by_frequency(dtypes),
        "values": values.report(),
        **report,
        **({"comparison": other.report(whole=key is None)} if other else {}),
    }


def _entries(catalog: Catalog, key: str | None, findings: Findings) -> Iterator[Entry]:
    if key is None:
        try:
            yield from catalog.scan()
        except EntryError as error:  # What came before it in the archive still counts.
            findings.note(error.key, error)
        return
    try:
        yield catalog.entry(key)
    except KeyError:
        raise no_such_key(catalog.name, key, catalog.keys()) from None


def no_such_key(name: str, key: str, keys: Iterable[str]) -> DataError:
    nearest = difflib.get_close_matches(key, list(itertools.islice(keys, 10_000)), n=1)
    return DataError(f"{name} has no key {key}", f"Did you mean {nearest[0]}?" if nearest else "")
