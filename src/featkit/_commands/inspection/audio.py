"""The survey of audio before extraction. It reads every sample, as the extraction would."""

from collections import Counter
from typing import Any

from featkit._commands.inspection.findings import Findings, by_frequency, no_such_key
from featkit._commands.inspection.values import Measure
from featkit._features.cpu.backend import CpuBackend
from featkit._features.options import INT16_SCALE
from featkit._features.pipeline import Pipeline
from featkit._inputs.corpus import Corpus
from featkit._inputs.utterances import UtteranceList
from featkit._rows import Rows, whole
from featkit._run.audio import AudioReader
from featkit._run.run import Result, Run
from featkit._run.settings import resolve
from featkit._streams.names import parse_read
from featkit._tables.access import Access


def survey_audio(
    run: Run, name: str, segments: str | None, key: str | None, access: Access, findings: Findings
) -> dict[str, Any]:
    settings = resolve(None, (), {"channel": 0}, run.inputs, allow_commands=False)
    corpus, report = Corpus(parse_read(name), segments, ("", ""), access), dict[str, Any]()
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

    located = corpus.located(corpus.chunks(), lambda key, error: findings.add(error.message, key))
    listed = UtteranceList(() if corpus.is_stream else findings.until_damage(located))
    run.ledger.total = len(listed) or None
    reader = AudioReader(run, corpus.places, listed.uses if key is None else {}, settings, None)
    chunks = located if corpus.is_stream else listed.chunks()
    chosen = (x for chunk in chunks for x in chunk if key in (None, x.key))
    findings.survey(run, chosen, reader, look)
    if key is not None:
        findings.keep_only(key)
        if not report and not findings.problems:
            raise no_such_key(name, key, (utterance.key for utterance in listed))
    tallies = {title: by_frequency(counter) for title, counter in counts.items()}
    values = findings.values.report()
    return {"kind": "audio", **findings.lengths(), **tallies, "values": values, **report}
