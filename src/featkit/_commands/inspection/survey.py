"""The survey of audio before extraction. It reads every sample, as the extraction would."""

import os
from collections import Counter, defaultdict
from typing import Any

from featkit._audio.recordings import RecordingUses
from featkit._commands.inspection.comparison import TableComparison
from featkit._commands.inspection.directory import check_data_dir
from featkit._commands.inspection.findings import (
    BlockStatistics,
    Findings,
    by_frequency,
    no_such_key,
)
from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.lists import AnnotationRequest, CorpusLists
from featkit._corpus.probes import holds_audio
from featkit._corpus.utterances import Utterance, UtteranceList
from featkit._engines.cpu.backend import CpuBackend
from featkit._errors import DataError, UsageError
from featkit._extraction.provenance import refuse_mixed_front_ends, stored_provenance
from featkit._frontend.options import INT16_SCALE
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.resolver import resolve
from featkit._frontend.settings import JobOptions
from featkit._io.permission import ALLOW_COMMANDS_HINT
from featkit._io.specifiers import PathName, optional_name, parse_rspecifier
from featkit._io.text import InputProblems
from featkit._options.declare import pop_fields
from featkit._options.job import ManifestOptions
from featkit._options.keywords import also_takes
from featkit._rows import Rows, read_whole
from featkit._run.audio import AudioReader
from featkit._run.run import Result, Run
from featkit._run.tables import TableReader
from featkit._tables.catalog import Catalog
from featkit._tables.frame_times import FrameRate, find_frame_rate, unpadded_frames
from featkit._tables.provenance import Provenance
from featkit._tables.readers import open_catalog


def survey_audio(
    run: Run, corpus: CorpusLists, key: str | None, options: ManifestOptions, findings: Findings
) -> dict[str, Any]:
    settings = resolve(None, (), vars(options), run.inputs, allow_commands=False)
    report, run.warnings.said["channels"] = dict[str, Any](), "The report counts them."
    counts = {title: Counter[Any]() for title in ("sample_rates", "channels", "encodings")}

    def look(result: Result, pipeline: Pipeline, measures: list[BlockStatistics]) -> list[str]:
        audio, samples = result.origin, result.value
        findings.seconds.append(result.seconds)
        findings.values.add(measures, 1 if samples.dtype.itemsize == 2 else INT16_SCALE)
        for title, fact in zip(counts, (audio.rate, audio.channels, audio.encoding), strict=True):
            counts[title][fact] += 1
        if key is not None:
            matrix = pipeline.long(key, samples, CpuBackend())
            matrix = matrix if isinstance(samples, Rows) else read_whole(matrix)
            report.update(key=key, shape=list(matrix.shape), matrix=matrix)
        return []

    is_stream, chunks = corpus.start(findings.until_damage)
    located = corpus.located(chunks, lambda key, error: findings.add(error.message, key))
    listed = UtteranceList(() if is_stream else located)
    run.ledger.total = len(listed) or None
    reader = AudioReader(
        run, corpus.places, listed.uses if key is None else RecordingUses(), settings, None
    )
    chunks = located if is_stream else listed.chunks()
    chosen = (x for chunk in chunks for x in chunk if key in (None, x.key))
    findings.survey(run, reader.split(chosen), reader, look)
    if key is not None:
        findings.keep_only(key)
        if not report and not findings.problems:
            raise no_such_key(corpus.places.audio, key, (utterance.key for utterance in listed))
    tallies = {title: by_frequency(counter) for title, counter in counts.items()}
    values = findings.values.report()
    if corpus.other_files:
        tallies["other_files"] = by_frequency(corpus.other_files)
    return {"kind": "audio", **findings.lengths(), **tallies, "values": values, **report}


# MERGED: The survey of a table of features.


def survey_features(
    run: Run,
    catalog: Catalog,
    key: str | None,
    rate: FrameRate,
    other: TableComparison | None,
    findings: Findings,
) -> dict[str, Any]:
    encodings, dtypes, report = Counter[str](), Counter[str](), dict[str, Any]()
    by_dimension: dict[str, list[str]] = defaultdict(list)
    padding = 0

    def look(result: Result, _: None, measures: list[BlockStatistics]) -> list[str]:
        nonlocal rate, padding
        name, where, value = result.utterance.key, result.utterance.source.where, result.value
        if rate.is_assumed and (seconds := result.origin.frame_seconds):
            rate = FrameRate.of(seconds, "the first header")
        findings.frames[name], problems = result.frames, []
        of_audio = unpadded_frames(result.origin)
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
    entries = other.ticking_off(entries) if other else entries
    utterances = (Utterance(entry.key, catalog.with_frame_facts(entry)) for entry in entries)
    findings.survey(run, utterances, TableReader(), look)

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
        for lone in other.unseen_keys:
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


# MERGED: What is in a table or a corpus, and whether it is sound.


def survey(
    source: PathName,
    key: str | None = None,
    *,
    against: PathName | None = None,
    tolerance: float | None = None,
    segments: PathName | None = None,
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    trust_pickle: bool = False,
    printed_to: str = "",
    **flags: Any,
) -> dict[str, Any]:
    """As `inspect`, but a long matrix is left as rows. The file that it is `printed_to` is no
    input."""
    name, findings = os.fspath(source), Findings()
    if tolerance is not None and (against is None or not tolerance >= 0):
        raise UsageError("--tolerance is a difference of zero or more, and only for --against")
    options = ManifestOptions(**pop_fields(flags, ManifestOptions))
    with Run(JobOptions(**flags), InputProblems(findings.add)) as run:
        run.outputs.will_replace(printed_to)
        access, lists = run.begin(trust_pickle=trust_pickle), data_dir_files(name)
        not_run = set[str]()
        if key is None and against is None:  # Those two cannot do without the data.
            access.gate.refused_places = not_run
        if lists and "feats.scp" not in lists:
            name, segments = lists["wav.scp"], segments or lists.get("segments")
        if segments is not None or (
            "feats.scp" not in lists
            and (options != ManifestOptions() or holds_audio(name, access, options))
        ):
            if against is not None:
                raise UsageError(f"--against compares features, and {name} is audio")
            corpus = CorpusLists(
                parse_rspecifier(name),
                optional_name(segments),
                access,
                options,
                AnnotationRequest(),
            )
            report = survey_audio(run, corpus, key, options, findings)
        else:
            catalog, other = open_catalog(name, access), None
            provenance = stored_provenance(catalog, name, run.inputs)
            rate = find_frame_rate(frame_rate, frame_shift, name, run.inputs, provenance=provenance)
            if against is not None:
                other = TableComparison(
                    open_catalog(os.fspath(against), access), tolerance, run.pool.map
                )
            report = survey_features(run, catalog, key, rate, other, findings)
            try:
                refuse_mixed_front_ends(catalog, run.inputs)
            except DataError as error:
                findings.add(error.message)
            report["front_end"] = provenance and _front_end(provenance)
        if lists and key is None:
            check_data_dir(lists, access, findings)
    if not_run:
        findings.add(_unchecked(not_run))
    report |= {"commands_not_run": len(not_run), "problems": findings.problems}
    return {"source": os.fspath(source), **report}


def _front_end(provenance: Provenance) -> dict[str, Any]:
    fields = {name: getattr(provenance, name) for name in ("features", "preset", "config")}
    return fields | {"changes": list(provenance.changes), "is_padded": bool(provenance.padding)}


def _unchecked(commands: set[str]) -> str:
    count = f"{len(commands):,} shell commands were" if len(commands) > 1 else "1 shell command was"
    return f"{count} not run, so the data behind that is unchecked: {min(commands)}. {ALLOW_COMMANDS_HINT}"


@also_takes(
    survey, ManifestOptions, JobOptions, without=("skip_bad", "rejects", "no_sync", "printed_to")
)
def inspect(source: PathName, key: str | None = None, **flags: Any) -> dict[str, Any]:
    """What `featkit inspect --json` prints. With a key, its features are under "matrix" too.

    >>> import featkit
    >>> report = featkit.inspect("clips")
    >>> report["kind"], report["utterances"], report["sample_rates"], report["problems"]
    ('audio', 4, {'16000': 4}, [])
    """
    report = survey(source, key, **flags)
    return report | ({"matrix": read_whole(report["matrix"])} if "matrix" in report else {})
