"""The survey of audio before extraction. It reads every sample, as the extraction would."""

from collections import Counter
from typing import Any

from featkit._audio.recordings import Uses
from featkit._commands.inspection.findings import Findings, by_frequency, no_such_key
from featkit._commands.inspection.values import Measure
from featkit._features.cpu.backend import CpuBackend
from featkit._features.options import INT16_SCALE
from featkit._features.pipeline import Pipeline
from featkit._inputs.corpus import Corpus
from featkit._inputs.options import ManifestOptions
from featkit._inputs.utterances import UtteranceList
from featkit._rows import Rows, whole
from featkit._run.audio import AudioReader
from featkit._run.configs import resolve
from featkit._run.run import Result, Run


def survey_audio(
    run: Run, corpus: Corpus, key: str | None, options: ManifestOptions, findings: Findings
) -> dict[str, Any]:
    settings = resolve(None, (), vars(options), run.inputs, allow_commands=False)
    report, run.warnings.said["channels"] = dict[str, Any](), "The report counts them."
    counts = {title: Counter[Any]() for title in ("sample_rates", "channels", "encodings")}

    def look(result: Result, pipeline: Pipeline, measures: list[Measure]) -> list[str]:
        audio, samples = result.origin, result.value
        findings.seconds.append(result.seconds)
        findings.values.add(measures, 1 if samples.dtype.itemsize == 2 else INT16_SCALE)
        for title, fact in zip(counts, (audio.rate, audio.channels, audio.encoding), strict=True):
            counts[title][fact] += 1
        if key is not None:
            matrix = pipeline.long(key, samples, CpuBackend())
            matrix = matrix if isinstance(samples, Rows) else whole(matrix)
            report.update(key=key, shape=list(matrix.shape), matrix=matrix)
        return []

    is_stream, chunks = corpus.start(findings.until_damage)
    located = corpus.located(chunks, lambda key, error: findings.add(error.message, key))
    listed = UtteranceList(() if is_stream else located)
    run.ledger.total = len(listed) or None
    reader = AudioReader(run, corpus.places, listed.uses if key is None else Uses(), settings, None)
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
