"""The survey of a table of features."""

from collections import Counter, defaultdict
from typing import Any

from featkit._commands.inspection.comparison import Comparison
from featkit._commands.inspection.findings import Findings, by_frequency, no_such_key
from featkit._commands.inspection.values import Measure
from featkit._inputs.frames import FrameRate, frames_of_audio
from featkit._inputs.utterances import Utterance
from featkit._run.run import Result, Run
from featkit._run.tables import TableReader
from featkit._tables.catalogs.base import Catalog


def survey_features(
    run: Run,
    catalog: Catalog,
    key: str | None,
    rate: FrameRate,
    other: Comparison | None,
    findings: Findings,
) -> dict[str, Any]:
    encodings, dtypes, report = Counter[str](), Counter[str](), dict[str, Any]()
    by_dimension: dict[str, list[str]] = defaultdict(list)
    padding = 0

    def look(result: Result, _: None, measures: list[Measure]) -> list[str]:
        nonlocal rate, padding
        name, where, value = result.utterance.key, result.utterance.source.where, result.value
        if rate.is_assumed and (seconds := result.origin.frame_seconds):
            rate = FrameRate.of(seconds, "the first header")
        findings.frames[name], problems = result.frames, []
        of_audio = frames_of_audio(result.origin)
        findings.seconds.append(of_audio * rate.for_entry(result.origin).seconds)
        padding += result.frames - of_audio
        findings.values.add(measures)
        encodings[result.origin.encoding] += 1
        dtypes[value.dtype.name] += 1
        if unfit := sum(measure.unfit for measure in measures):
            problems.append(f"{where}: {unfit} of its values are NaN or infinite")
        if value.size:
            by_dimension["x".join(map(str, value.shape[1:])) or "vector"].append(name)
        else:
            problems.append(f"{where}: it is empty")
        if key is not None:
            report.update(key=key, shape=list(value.shape), matrix=value)
        return problems + (other.compare(name, value, result.origin.encoding) if other else [])

    try:
        entries = catalog.scan() if key is None else [catalog.entry(key)]
    except KeyError:
        raise no_such_key(catalog.name, key or "", catalog.keys()) from None
    run.ledger.total = catalog.known_length()
    utterances = (Utterance(entry.key, catalog.described(entry)) for entry in entries)
    findings.survey(run, other.passing(utterances) if other else utterances, TableReader(), look)

    dimensions = Counter({name: len(keys) for name, keys in by_dimension.items()})
    for name, _ in dimensions.most_common()[1:]:
        usual = dimensions.most_common(1)[0][0]
        for odd in by_dimension[name]:
            findings.add(f"{odd}: its dimension is {name}, where most are {usual}", key=odd)
    for fault in catalog.faults() if key is None else ():
        findings.add(fault.message)
    if not (findings.frames or findings.problems or catalog.known_length()):
        findings.add(f"{catalog.name} is empty")
    if other and key is None:
        for lone in other.unseen:
            findings.add(f"{lone} is only in {other.name}", lone)
    return {
        "kind": "features",
        **findings.lengths(),
        "frames": sum(findings.frames.values()),
        "padding_frames": padding,
        "frame_rate": rate.hertz,
        "frame_rate_origin": rate.origin,
        "dimensions": by_frequency(dimensions),
        "encodings": by_frequency(encodings),
        "dtypes": by_frequency(dtypes),
        "values": findings.values.report(),
        **report,
        **({"comparison": other.report()} if other else {}),
    }
