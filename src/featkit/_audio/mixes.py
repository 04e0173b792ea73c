"""`Mix`: which stretches of which recordings sound together, when, and how loudly.

This is what lhotse's padded and mixed cuts come to. A `Mix` is only the description, and travels in
the `AudioSource` of its utterance, whose `parts` are all the recordings that it needs.
`_corpus/mixes.py` opens it.
"""

from typing import NamedTuple

from featkit._audio.segments import Segment


class MixTrack(NamedTuple):
    """One sound of a mix. Padding is no track, since a mix is silent wherever it has none."""

    sound: "Segment | Mix"  # A segment's channels are the `chosen` ones of its constraints.
    parts: tuple[int, ...]  # which of the source's `parts` hold a segment's recording
    offset: int  # the sample of the mix at which it starts
    snr: float | None  # how many decibels it is below the reference. None leaves it as it is.
    is_audible: bool  # If not, it only serves as the reference.


class Mix(NamedTuple):
    """Tracks that are added up. A track of one channel is added to every channel."""

    rate: int
    channels: int
    length: int  # in samples
    # Where the last track or padding ends. Rounding may put that a sample before or after `length`.
    end_of_tracks: int
    tracks: tuple[MixTrack, ...] = ()
    reference: int | None = None  # the number of the track whose energy the SNRs refer to
    volume: float = 1.0  # a factor for the sum
