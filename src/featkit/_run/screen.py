"""Before any audio is read: which utterances can be done, and about how long they are."""

import operator
from collections.abc import Iterable, Iterator

from featkit._audio.segments import TO_THE_END
from featkit._columns import columns_of, none_missing
from featkit._corpus.lists import CorpusLists
from featkit._corpus.utterances import USUAL_SECONDS, UtteranceChunk
from featkit._job.ledger import Failures
from featkit._run.run import Run

BYTES_A_SECOND = 32_000
# How much a file grows when it is decoded, by its name. Any other is taken to be lossy.
_GROWTH = {".wav": 1, ".WAV": 1, ".sph": 1, "flac": 2}


def screened(
    run: Run, corpus: CorpusLists, chunks: Iterable[UtteranceChunk], known: Failures = ()
) -> Iterator[UtteranceChunk]:
    """Those that can be done. At the end, the others are left out together with the `known`."""
    bad, count = list(known), 0
    for chunk in corpus.located(chunks, lambda *failure: bad.append(failure)):
        count += len(chunk)
        yield chunk
    run.ledger.total = run.ledger.total or count + len(bad)
    if run.problems.count and len(bad) > run.ledger.allowance():
        for _, error in bad:
            run.problems.add(error.message, error.hint)
    run.problems.raise_if_any()
    run.leave_out(bad)


def seconds_of(chunk: UtteranceChunk) -> list[float]:
    """A guess for each, or 0."""
    _, sources, segments, *_ = columns_of(chunk)
    if none_missing(segments) and TO_THE_END not in (cuts := columns_of(segments))[3]:
        return list(map(operator.sub, cuts[3], cuts[2]))
    names, _, kinds, sizes, *_ = columns_of(sources)
    return [
        cut.end - cut.start
        if cut and cut.end != TO_THE_END
        else size * (_GROWTH.get(name[-4:], 4) if kind == "file" else 1) / BYTES_A_SECOND
        for name, kind, size, cut in zip(names, kinds, sizes, segments, strict=True)
    ]


def guess_seconds(chunks: Iterable[UtteranceChunk]) -> float:
    return sum(seconds or USUAL_SECONDS for chunk in chunks for seconds in seconds_of(chunk))
