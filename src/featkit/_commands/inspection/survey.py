"""The survey of a corpus or of a table of features, which reads every value as a job would.

The result is a report of JSON's types. Every report has "source", "kind", "utterances", "hours",
"seconds", "histogram", "values", "commands_not_run" and "problems". Each kind adds its own counts.
"""

import difflib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from featkit._commands.inspection.comparison import TableComparison
from featkit._commands.inspection.directory import check_data_dir
from featkit._commands.inspection.findings import Findings, Measured, measure_all
from featkit._corpus.clips import CorpusClip, CorpusOptions
from featkit._corpus.corpus import Corpus
from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.lists import AnnotationRequest, CorpusLists
from featkit._corpus.live import AudioInput, LiveAudio, audio_name
from featkit._corpus.probes import holds_audio
from featkit._corpus.utterances import UtteranceList
from featkit._engines.constants import INT16_SCALE
from featkit._errors import DataError, UsageError
from featkit._extraction.extractor import BatchExtractor
from featkit._extraction.provenance import refuse_mixed_front_ends, stored_provenance
from featkit._frontend.settings import FrontEndSpec
from featkit._io.permission import ALLOW_COMMANDS_HINT
from featkit._io.specifiers import PathName, optional_name, parse_rspecifier
from featkit._io.text import InputProblems
from featkit._job.job import Job
from featkit._job.ledger import Failures
from featkit._job.table_source import StoredMatrix, TableSource
from featkit._options.declare import pop_fields
from featkit._options.job import JobOptions, ManifestOptions
from featkit._options.keywords import also_takes
from featkit._rows import Array, Rows, read_whole
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.frame_times import FrameRate, find_frame_rate, unpadded_frames
from featkit._tables.provenance import Provenance
from featkit._tables.readers import open_catalog

Report = dict[str, Any]

_MOST_KEYS_TO_SUGGEST_FROM = 10_000


def survey(
    source: AudioInput,
    key: str | None = None,
    *,
    audio: bool = False,
    against: PathName | None = None,
    tolerance: float | None = None,
    segments: PathName | None = None,
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    trust_pickle: bool = False,
    printed_to: str = "",
    **flags: Any,
) -> Report:
    """Do what `inspect` does, but leave a long "matrix" as `Rows`.

    `printed_to` is the file that the caller will print the report to. It is refused as an input.
    """
    name = given_name = audio_name(source)
    if tolerance is not None and (against is None or not tolerance >= 0):
        raise UsageError("--tolerance is a difference of zero or more, and only for --against")
    manifests = ManifestOptions(**pop_fields(flags, ManifestOptions))
    findings = Findings()
    commands_not_run: set[str] = set()

    with Job(JobOptions(**flags), InputProblems(findings.add)) as job:
        job.outputs.will_replace(printed_to)
        access = job.begin(trust_pickle=trust_pickle)
        # A command that may not run is only counted, unless a key or a comparison needs its data.
        if key is None and against is None:
            access.gate.refused_places = commands_not_run

        lists = data_dir_files(name)
        reads_feats_scp = "feats.scp" in lists and not (audio and "wav.scp" in lists)
        if lists and not reads_feats_scp:
            name, segments = lists["wav.scp"], segments or lists.get("segments")
        is_told_audio = audio or segments is not None
        if is_told_audio or (not reads_feats_scp and _is_audio(name, access, manifests)):
            if against is not None:
                raise UsageError(f"--against compares features, and {name} is audio")
            corpus_lists = CorpusLists(
                parse_rspecifier(name),
                optional_name(segments),
                access,
                manifests,
                AnnotationRequest(),
            )
            report = _survey_audio(job, corpus_lists, manifests, key, findings)
        else:
            catalog = open_catalog(name, access)
            provenance = stored_provenance(catalog, name, job.inputs)
            rate = find_frame_rate(frame_rate, frame_shift, name, job.inputs, provenance=provenance)
            comparison = None
            if against is not None:
                other = open_catalog(os.fspath(against), access)
                comparison = TableComparison(other, tolerance, job.pool.map)
            report = _FeatureSurvey(job, catalog, key, rate, comparison, findings).run()
            report["front_end"] = _report_front_end(provenance) if provenance else None
        if lists and key is None:
            check_data_dir(lists, access, findings)

    if commands_not_run:
        findings.add(_describe_commands_not_run(commands_not_run))
    return {
        "source": str(given_name),
        **report,
        "commands_not_run": len(commands_not_run),
        "problems": findings.problems,
    }


@also_takes(
    survey, ManifestOptions, JobOptions, without=("skip_bad", "rejects", "no_sync", "printed_to")
)
def inspect(source: AudioInput, key: str | None = None, **flags: Any) -> dict[str, Any]:
    """What `featkit inspect --json` prints. With a key, its features are under "matrix" too.

    >>> import featkit
    >>> report = featkit.inspect("clips")
    >>> report["kind"], report["utterances"], report["sample_rates"], report["problems"]
    ('audio', 4, {'16000': 4}, [])
    """
    report = survey(source, key, **flags)
    if "matrix" in report:
        report["matrix"] = read_whole(report["matrix"])
    return report


def _is_audio(name: str, access: TableAccess, manifests: ManifestOptions) -> bool:
    """An option for manifests says so, and otherwise the input's first bytes do."""
    is_told = isinstance(name, LiveAudio) or manifests != ManifestOptions()
    return is_told or holds_audio(name, access, manifests)


def _survey_audio(
    job: Job, lists: CorpusLists, manifests: ManifestOptions, key: str | None, findings: Findings
) -> Report:
    """Read the audio as `featkit fbank` with no options would, and so find what that would."""
    extractor = BatchExtractor(FrontEndSpec.default().features, job.warnings)
    extractor.keeps_samples = True
    job.warnings.said["channels"] = "The report counts them."  # This silences that warning.

    is_stream, chunks = lists.start(findings.until_damage)
    chunks = lists.located(chunks, lambda key, error: findings.add(error.message, key))
    listed = UtteranceList(() if is_stream else chunks)
    job.ledger.total = len(listed) or None
    utterances = itertools.chain.from_iterable(chunks) if is_stream else listed
    chosen = utterances if key is None else (each for each in utterances if each.key == key)
    corpus = Corpus(job, [chosen], lists.locator, CorpusOptions(manifests=manifests))

    rates, channels, encodings = Counter[int](), Counter[int](), Counter[str]()
    of_key: Report = {}
    failures: list[tuple[str, DataError]] = []
    for measured in measure_all(job, corpus.clips(extractor), extractor.samples, failures.extend):
        clip, samples, blocks = measured
        findings.seconds.append(clip.seconds)
        findings.values.add(blocks, scale=1 if samples.dtype.itemsize == 2 else INT16_SCALE)
        rates[clip.audio.rate] += 1
        channels[clip.audio.channels] += 1
        encodings[clip.audio.encoding] += 1
        if key is not None:
            of_key = _report_matrix(key, _default_features(extractor, clip, samples))
    for failed_key, error in failures:
        findings.add(error.message, failed_key)
    findings.add_damage()

    if key is not None:
        findings.keep_only(key)
        if not of_key and not findings.problems:
            raise _no_such_key(lists.locator.audio, key, (utterance.key for utterance in listed))
    report = {
        "kind": "audio",
        **findings.report_lengths(),
        "sample_rates": _by_frequency(rates),
        "channels": _by_frequency(channels),
        "encodings": _by_frequency(encodings),
    }
    if lists.dialect.name:
        report |= {"dialect": lists.dialect.name, "columns": dict(lists.dialect.columns)}
    if lists.other_files:
        report["other_files"] = _by_frequency(lists.other_files)
    return report | {"values": findings.values.report()} | of_key


def _default_features(
    extractor: BatchExtractor, clip: CorpusClip, samples: Array | Rows
) -> Array | Rows:
    """The features to draw for one key of a corpus."""
    pipeline = extractor.pipeline(clip.rate, clip.utterance.warp)
    features = pipeline.compute_long(clip.key, samples, extractor.backend)
    # Short samples are in memory that the job will use again, so their features cannot stay lazy.
    return features if isinstance(samples, Rows) else read_whole(features)


class _KeyProblem(NamedTuple):
    key: str
    message: str


class _FeatureSurvey:
    """The survey of a table, or of its one `key`."""

    def __init__(
        self,
        job: Job,
        catalog: Catalog,
        key: str | None,
        rate: FrameRate,
        comparison: TableComparison | None,
        findings: Findings,
    ) -> None:
        self._job = job
        self._catalog = catalog
        self._key = key
        self._rate = rate
        self._comparison = comparison
        self._findings = findings
        self._position_of: dict[str, int] = {}  # of each key in the table
        self._keys_by_dimension: dict[str, list[str]] = defaultdict(list)
        self._encodings: Counter[str] = Counter()
        self._dtypes: Counter[str] = Counter()
        self._padding_frames = 0
        self._of_key: Report = {}

    def run(self) -> Report:
        self._read_matrices()
        self._check_dimensions()
        self._check_table()
        findings = self._findings
        report = {
            "kind": "features",
            **findings.report_lengths(),
            "frames": sum(findings.frames.values()),
            "padding_frames": self._padding_frames,
            "frame_rate": self._rate.hertz,
            "frame_rate_origin": self._rate.origin,
            "dimensions": _by_frequency(self._dimensions()),
            "encodings": _by_frequency(self._encodings),
            "dtypes": _by_frequency(self._dtypes),
            "values": findings.values.report(),
            **self._of_key,
        }
        if self._catalog.description:
            report["stored_as"] = self._catalog.description
        if self._comparison:
            report["comparison"] = self._comparison.report()
        return report

    def _read_matrices(self) -> None:
        catalog, key = self._catalog, self._key
        try:
            entries = catalog.scan() if key is None else [catalog.entry(key)]
        except KeyError:
            raise _no_such_key(catalog.name, key or "", catalog.keys()) from None
        self._job.ledger.total = catalog.known_length()
        source = TableSource(self._findings.until_damage(self._noting(entries)))
        problems: list[_KeyProblem] = []

        def on_failures(failures: Failures) -> None:
            problems.extend(_KeyProblem(key, error.message) for key, error in failures)

        for measured in measure_all(self._job, source, lambda matrix, _: matrix.rows, on_failures):
            self._count(measured)
            for message in self._problems_of(measured):
                problems.append(_KeyProblem(measured.utterance.key, message))
        # A batch's failures come after its other problems, so restore the table's order.
        problems.sort(key=lambda problem: self._position_of[problem.key])
        for problem_key, message in problems:
            self._findings.add(message, problem_key)
        self._findings.add_damage()

    def _noting(self, entries: Iterable[TableEntry]) -> Iterator[TableEntry]:
        """Pass the entries on, and note each key, whether or not its matrix can be read."""
        for entry in entries:
            self._position_of.setdefault(entry.key, len(self._position_of))
            yield self._catalog.with_frame_facts(entry)

    def _count(self, measured: Measured[StoredMatrix]) -> None:
        matrix, values, blocks = measured
        findings = self._findings
        if self._rate.is_assumed and matrix.frame_seconds:
            self._rate = FrameRate.of(matrix.frame_seconds, "the first header")
        audio_frames = unpadded_frames(matrix.stored)
        frames = findings.frames[matrix.key] = matrix.frames
        findings.seconds.append(audio_frames * self._rate.for_entry(matrix.stored).seconds)
        findings.values.add(blocks)
        self._padding_frames += frames - audio_frames
        self._encodings[matrix.stored.encoding] += 1
        self._dtypes[values.dtype.name] += 1
        if values.size:
            dimension = "x".join(map(str, values.shape[1:])) or "vector"
            self._keys_by_dimension[dimension].append(matrix.key)
        if self._key is not None:
            self._of_key = _report_matrix(self._key, values)

    def _problems_of(self, measured: Measured[StoredMatrix]) -> Iterator[str]:
        matrix, values, blocks = measured
        if not_finite := sum(block.not_finite for block in blocks):
            yield f"{matrix.entry.where}: {not_finite} of its values are NaN or infinite"
        if not values.size:
            yield f"{matrix.entry.where}: it is empty"
        if self._comparison:
            yield from self._comparison.compare(matrix.key, values, matrix.stored.encoding)

    def _dimensions(self) -> Counter[str]:
        return Counter({name: len(keys) for name, keys in self._keys_by_dimension.items()})

    def _check_dimensions(self) -> None:
        by_frequency = list(_by_frequency(self._dimensions()))
        for dimension in by_frequency[1:]:
            for key in self._keys_by_dimension[dimension]:
                cause = f"{key}: its dimension is {dimension}, where most are {by_frequency[0]}"
                self._findings.add(cause, key)

    def _check_table(self) -> None:
        """Find what is wrong with the table as a whole, and not with a matrix that was read."""
        catalog, findings = self._catalog, self._findings
        if self._key is None:
            for error in catalog.faults():
                findings.add(error.message)
        if not (findings.frames or findings.problems or catalog.known_length()):
            findings.add(f"{catalog.name} is empty")
        if self._comparison and self._key is None:
            for key in self._comparison.keys:
                if key not in self._position_of:
                    findings.add(f"{key} is only in {self._comparison.name}", key)
        try:
            refuse_mixed_front_ends(catalog, self._job.inputs)
        except DataError as error:
            findings.add(error.message)


def _report_matrix(key: str, matrix: Array | Rows) -> Report:
    return {"key": key, "shape": list(matrix.shape), "matrix": matrix}


def _report_front_end(provenance: Provenance) -> Report:
    return {
        "features": provenance.features,
        "preset": provenance.preset,
        "config": provenance.config,
        "changes": list(provenance.changes),
        "is_padded": bool(provenance.padding),
    }


def _by_frequency(counts: Counter[Any]) -> dict[str, int]:
    """The counts as a JSON object, with the most frequent value first."""
    return {str(value): count for value, count in counts.most_common()}


def _describe_commands_not_run(commands: set[str]) -> str:
    count = f"{len(commands):,} shell commands were" if len(commands) > 1 else "1 shell command was"
    cause = f"{count} not run, so the data behind that is unchecked: {min(commands)}"
    return f"{cause}. {ALLOW_COMMANDS_HINT}"


def _no_such_key(name: str, key: str, keys: Iterable[str]) -> DataError:
    candidates = list(itertools.islice(keys, _MOST_KEYS_TO_SUGGEST_FROM))
    closest = difflib.get_close_matches(key, candidates, n=1)
    return DataError(f"{name} has no key {key}", f"Did you mean {closest[0]}?" if closest else "")
