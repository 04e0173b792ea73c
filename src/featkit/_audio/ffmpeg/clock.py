"""Keep samples at the times that their container gives them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av

from featkit._audio.base import BadAudio

MOST_SILENCE = 6 * 3600  # seconds. A damaged timestamp must not fill the disk.

_ROUNDING = 0.0025  # seconds. Matroska and FLV count whole milliseconds.
_SHORTEST_GAP = 0.009
_JITTER = 0.1


class Note(NamedTuple):
    remark: str
    silence: float = 0  # seconds to put in here


def after_picture(
    items: Iterator[av.AudioFrame | Note], tick: float, picture_start: float
) -> Iterator[av.AudioFrame | Note]:
    """A video's times count from its first picture, so sound that starts later follows silence."""
    for item in items:
        if not isinstance(item, Note):
            if item.pts is not None and (late := item.pts * tick - picture_start) > _ROUNDING:
                _check_silence(late)
                yield Note("", late)
            yield item
            break
        yield item
    yield from items


def _check_silence(seconds: float) -> None:
    if seconds > MOST_SILENCE:
        cause = f"its timestamps skip more than {MOST_SILENCE // 3600} hours"
        raise BadAudio(cause, "To close the gaps, convert it to WAV with ffmpeg.")


def timed(
    items: Iterable[av.AudioFrame | Note], tick: float, is_exact: bool
) -> Iterator[av.AudioFrame | Note]:
    """While timestamps agree with the count of samples, one lost frame is a gap. Once they have
    wavered, as those from a live recorder's own clock do, it takes a tenth of a second."""
    origin, elapsed, previous, silence = None, 0.0, 0.0, 0.0
    for item in items:
        if isinstance(item, Note):
            yield item
            continue
        length, stamp = item.samples / item.rate, item.pts
        if stamp is not None:
            origin = stamp * tick - elapsed if origin is None else origin
            if abs(late := stamp * tick - origin - elapsed) > _ROUNDING:
                frame = max(length, previous)
                least = max(0.9 * frame, _SHORTEST_GAP) if is_exact else max(2 * frame, _JITTER)
                if late >= least:
                    _check_silence(silence := silence + late)
                    remark = f"its timestamps skip {late:.2f} s at {elapsed:.2f} s"
                    yield Note(f"{remark}; this and any later gap is read as silence", late)
                    elapsed += late
                elif late <= -max(2 * frame, _JITTER):
                    remark = f"its timestamps go back by {-late:.2f} s at {elapsed:.2f} s"
                    yield Note(f"{remark}; all samples are kept, one after the other")
                    origin += late
                else:
                    is_exact = False
        elapsed, previous = elapsed + length, length
        yield item
