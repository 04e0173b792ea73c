"""How much work an utterance is, in bytes of audio, guessed before any file is opened."""

from collections.abc import Iterable

from featkit._commands.utterances import Utterance
from featkit._inputs.segments import TO_THE_END

_BYTES_A_SECOND = 32_000
_OVERHEAD = 4096
_USUAL_SECONDS = 10
_LOSSLESS = (".wav", ".WAV", ".flac", ".sph")


def weigh(utterance: Utterance, unknown: int) -> int:
    source, segment = utterance.source, utterance.segment
    if segment and segment.end != TO_THE_END:
        return _OVERHEAD + int((segment.end - segment.start) * _BYTES_A_SECOND)
    if not source.size:
        return unknown
    return _OVERHEAD + source.size * (1 if source.tape or source.name.endswith(_LOSSLESS) else 4)


def guess_seconds(utterances: Iterable[Utterance]) -> float:
    unknown = _USUAL_SECONDS * _BYTES_A_SECOND
    return sum(weigh(utterance, unknown) for utterance in utterances) / _BYTES_A_SECOND
