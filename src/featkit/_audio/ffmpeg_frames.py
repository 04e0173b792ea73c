"""From a container to decoded frames, through FFmpeg's libraries as PyAV brings them.

FFmpeg is made to keep playing, so it passes over damage and tells only its log. Here each packet
is checked, the decoder is strict, and the frames' timestamps are compared with the samples. Damage
raises `BadAudio`. What deserves only a warning, or silence in a gap, travels among the frames as a
`StreamNote`. `ffmpeg.py` turns those frames and notes into blocks.
"""

import contextlib
import errno
import struct
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from featkit._audio.base import FETCH_AGAIN_HINT, BadAudio, too_few_samples_error
from featkit._audio.decoding import DecoderFile, decoder_file
from featkit._errors import DataError, JobError
from featkit._io.stores import ByteStore

# The containers that may be opened. Left out are playlists and the like, which name other files or
# URLs, and formats that FFmpeg would guess from headerless bytes. With no protocol allowed, none of
# these can open anything either.
_ALLOWED_CONTAINERS = (
    "aa,aac,ac3,aiff,amr,ape,apc,asf,ast,au,avi,avr,bonk,caf,codec2,dhav,dsf,dss,dts,dtshd,dv,eac3,"
    "epaf,flac,flv,gxf,iamf,iff,ilbc,ircam,lc3,live_flv,loas,matroska,mlp,mmf,mov,mp3,mpc,mpc8,mpeg,"
    "mpegts,mxf,nistsphere,nsp,nsv,nut,nuv,ogg,oma,osq,pvf,qcp,qoa,rka,rm,sds,shn,sox,swf,tak,"
    "truehd,tta,voc,vqf,w64,wav,wavarc,wsd,wtv,wv,wve,xwma"
)
_OPEN_OPTIONS = {"format_whitelist": _ALLOWED_CONTAINERS, "protocol_whitelist": "none"}
# Before version 19, PyAV refuses a file with a tag that is not UTF-8.
_ACCEPT_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}

_CONTAINERS_WITH_TIMESTAMPS = frozenset(
    {"asf", "flv", "live_flv", "matroska", "mov", "mpeg", "mpegts", "nut", "ogg"}
)
_CONTAINERS_WITH_EXACT_LENGTH = frozenset({"ape", "nistsphere", "tak", "tta", "wv"})
# These are made to be cut anywhere, even within a packet, so damage in them is only a warning.
_BROADCAST_CONTAINERS = frozenset({"mpeg", "mpegts"})
_CODECS_WITH_ESTIMATED_TIMES = ("vorbis", "wma", "speex")
_CODECS_WITH_EQUAL_PACKETS = frozenset({"ac3", "eac3", "mp2"})  # but for two bytes of padding

_MAX_AMR_PAUSE_BYTES = 6
_UNKNOWN_AVI_FRAMES = 2**30  # in a file that was written to a pipe


class StreamNote(NamedTuple):
    """A warning about the audio from this point on, or silence to put in here, or both."""

    remark: str
    silence: float = 0  # in seconds


FrameOrNote = av.AudioFrame | StreamNote

_DAMAGED_PACKET = StreamNote("it has damaged or incomplete packets")


def container_name(data: ByteStore) -> str:
    """Return FFmpeg's name for the container of the data, or "" if FFmpeg knows none."""
    try:
        with decoder_file(data) as file, _open_container(file, None) as container:
            return str(container.format.name)
    except av.FFmpegError:
        return ""


def stated_seconds(data: ByteStore) -> float:
    """Return the duration that the header states or that FFmpeg guesses, or else 0."""
    try:
        with decoder_file(data) as file, _open_container(file, None) as container:
            return (container.duration or 0) / av.time_base if container.streams.audio else 0
    except av.FFmpegError:
        return 0


def _open_container(file: DecoderFile, name: str | None) -> InputContainer:
    options = _OPEN_OPTIONS
    if name == "mov":
        # FFmpeg would start a decoder just to learn what MP4 states, which is a sixth of the time
        # that a short file takes.
        options = options | {"codec_whitelist": "none"}
    opened: InputContainer = av.open(file, "r", name, container_options=options, **_ACCEPT_ANY_TAGS)
    return opened


class ContainerFrames:
    """The decoded frames of the first audio stream of each link, with notes among them.

    A link is one of several Ogg, MP3 or MP4 files that were concatenated. Most files have one.
    `container` and `decoder` are FFmpeg's names. Where they are not given, FFmpeg chooses.
    """

    def __init__(self, links: Sequence[ByteStore], container: str | None, decoder: str) -> None:
        self.encoding = ""  # known by the time of the first frame
        self._links = links
        self._container_name = container
        self._decoder_name = decoder
        # These three are of the link that is being decoded.
        self._file: DecoderFile | None = None
        self._decoded_samples = 0
        self._rate = 1

    def __iter__(self) -> Iterator[FrameOrNote]:
        for link in self._links:
            with decoder_file(link) as self._file:
                try:
                    with _open_container(self._file, self._container_name) as container:
                        yield from self._frames_of(container)
                except av.FFmpegError as error:
                    self.check_unchanged()  # That would explain the error better.
                    raise self._translate(error) from None
                self.check_unchanged()

    def check_unchanged(self) -> None:
        """Raise if the file that is being decoded has changed."""
        if self._file and not self._file.closed:
            self._file.check_unchanged()

    def _translate(self, error: av.FFmpegError) -> DataError:
        if error.errno == errno.ENOMEM:
            return JobError("FFmpeg ran out of memory", "Try fewer --jobs, unless it is damaged.")
        seconds = self._decoded_samples / self._rate
        where = f" after {seconds:.2f} s" if self._decoded_samples else ""
        return BadAudio(f"truncated or damaged{where}: {error.strerror}", FETCH_AGAIN_HINT)

    def _frames_of(self, container: InputContainer) -> Iterator[FrameOrNote]:
        streams = container.streams.audio
        if not streams:
            raise BadAudio("it has no audio stream")
        stream = streams[0]
        if not stream.codec_context:
            raise BadAudio("FFmpeg has no decoder for its audio")
        if len(streams) > 1:
            yield StreamNote(f"it has {len(streams)} audio streams, of which the first is read")
        for other in container.streams:
            if other.index != stream.index:
                other.discard = av.stream.Discard.all

        name = container.format.name.partition(",")[0]  # as in "mov,mp4,m4a"
        codec = stream.codec_context.codec.canonical_name
        self.encoding = self.encoding or _describe_encoding(name, codec)
        frames = self._decode(container, stream, name)
        if stream.time_base:
            tick = float(stream.time_base)
            # A decoder is named only for Ogg files whose times `ogg.py` has checked.
            if name in _CONTAINERS_WITH_TIMESTAMPS and not self._decoder_name:
                are_exact = not codec.startswith(_CODECS_WITH_ESTIMATED_TIMES)
                frames = _follow_timestamps(frames, tick, are_exact)
            video_start = _video_start(container)
            if video_start is not None:
                frames = _align_with_video(frames, tick, video_start)
        yield from frames

    def _decode(
        self, container: InputContainer, stream: av.AudioStream, name: str
    ) -> Iterator[FrameOrNote]:
        decoder = _decoder_of(stream, self._decoder_name)
        self._decoded_samples = 0
        last_timestamp = 0
        for packet in _checked_packets(container, stream, name):
            if isinstance(packet, StreamNote):
                yield packet
                continue
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                is_amr = decoder.name.startswith("amr")
                if is_amr and packet and packet.size <= _MAX_AMR_PAUSE_BYTES:
                    yield StreamNote("its pauses, which AMR leaves out, are read as silence")
                    frames = [_amr_pause(packet.pts, decoder.sample_rate)]
                elif name in _BROADCAST_CONTAINERS:
                    yield _DAMAGED_PACKET
                    continue
                else:
                    raise
            for frame in frames:
                self._decoded_samples += frame.samples
                self._rate = frame.rate
                last_timestamp = frame.pts or last_timestamp
                yield frame
        if note := self._check_length(container, stream, name, last_timestamp):
            yield note

    def _check_length(
        self, container: InputContainer, stream: av.AudioStream, name: str, last_timestamp: int
    ) -> StreamNote | None:
        """Compare what was decoded with the stated length, where a container can be held to that.

        A shortfall is an error if the length is exact, and a warning in AVI and Matroska.
        """
        tick = stream.time_base or 0
        decoded = self._decoded_samples / self._rate
        stated = (stream.duration or 0) * tick
        is_short = False
        if name in _CONTAINERS_WITH_EXACT_LENGTH:
            promised = int(stated * self._rate)
            if self._decoded_samples < promised:
                raise too_few_samples_error(self._decoded_samples, promised, self._rate)
        elif name == "avi":
            is_short = stream.frames < _UNKNOWN_AVI_FRAMES and decoded < stated - 0.05
        elif name == "matroska" and len(container.streams) == 1:
            stated = Fraction(container.duration or 0, av.time_base)
            is_short = last_timestamp * tick < stated - 1
        if not is_short:
            return None
        return StreamNote(f"its header says {float(stated):.2f} s, but {decoded:.2f} s can be read")


def _describe_encoding(container: str, codec: str) -> str:
    """Return a name such as "MP4 AAC", for `Audio.encoding`."""
    if container == "mp3":  # as libsndfile has it
        layer = int(codec[-1])
        return f"MP3 MPEG_LAYER_{'I' * layer}"
    container = {"mov": "mp4", "nistsphere": "sphere"}.get(container, container)
    return (codec if codec.startswith(container) else f"{container} {codec}").upper()


# Decoders


def create_decoder(
    name: str, codec_header: bytes | None, layout: av.AudioLayout | str
) -> av.AudioCodecContext:
    """Return a new, strict decoder of this name, which gives float32 samples."""
    decoder: Any = av.CodecContext.create(
        name, "r"
    )  # PyAV's stubs do not know that it is of audio.
    decoder.extradata = codec_header
    decoder.layout = layout
    decoder.options = {"request_sample_fmt": "flt"}
    return _make_strict(decoder)


def _decoder_of(stream: av.AudioStream, name: str) -> av.AudioCodecContext:
    """Return the decoder of this name if FFmpeg has one, and else the stream's default."""
    default = stream.codec_context
    if name in av.codecs_available:
        return create_decoder(name, default.extradata, default.layout)
    return _make_strict(default)


def _make_strict(decoder: av.AudioCodecContext) -> av.AudioCodecContext:
    """Have the decoder check checksums and fail on errors, and keep it on the calling thread."""
    decoder.options |= {"err_detect": "crccheck+explode"}
    decoder.thread_count = 1
    return decoder


def _amr_pause(timestamp: int | None, rate: int) -> av.AudioFrame:
    """Return 20 ms of silence. FFmpeg has no comfort noise, and rejects frames that ask for it."""
    frame = av.AudioFrame.from_ndarray(np.zeros((1, rate // 50), np.float32), "fltp", "mono")
    frame.rate = rate
    frame.pts = timestamp
    return frame


# Packets


def _checked_packets(
    container: InputContainer, stream: av.AudioStream, name: str
) -> Iterator["av.Packet[Any] | StreamNote | None"]:
    """Yield the stream's packets, and at the end None, which drains a decoder.

    The packets are checked for the losses that FFmpeg would only write to its log.
    """
    codec = stream.codec_context.codec.canonical_name
    second_to_last = last = None
    # PyAV ends with an IndexError if a new stream has appeared on the way.
    with contextlib.suppress(IndexError):
        for packet in container.demux(stream):
            if not packet.size:
                continue
            # PCM of an unknown length always ends with less than FFmpeg asked for.
            if packet.is_corrupt and not codec.startswith("pcm"):
                yield _note_or_refuse_damage(name, "a packet is incomplete")
                continue
            if last is None and codec == "opus":
                _mend_opus_pre_skip(packet, stream.codec_context.extradata or b"")
            second_to_last, last = last, packet
            yield packet
    is_last_short = second_to_last and last and last.size < second_to_last.size - 2
    if is_last_short and codec in _CODECS_WITH_EQUAL_PACKETS:
        yield _note_or_refuse_damage(name, "its last frame is cut short")
    yield None


def _note_or_refuse_damage(container: str, cause: str) -> StreamNote:
    if container not in _BROADCAST_CONTAINERS:
        raise BadAudio(f"truncated or damaged: {cause}", FETCH_AGAIN_HINT)
    return _DAMAGED_PACKET


def _mend_opus_pre_skip(first_packet: "av.Packet[Any]", opus_header: bytes) -> None:
    """Make the decoder drop as many samples at the start as Opus's own header says.

    FFmpeg 5 wrote too short a delay into WebM for audio below 48 kHz, which later versions believe.
    """
    if first_packet.has_sidedata("skip_samples") and len(opus_header) >= 12:
        side_data = first_packet.get_sidedata("skip_samples")
        [container_skip] = struct.unpack_from("<I", side_data)
        [opus_skip] = struct.unpack_from("<H", opus_header, 10)
        if 0 < container_skip < opus_skip:
            struct.pack_into("<I", side_data, 0, opus_skip)
            first_packet.set_sidedata(side_data)


# Timestamps. Samples are kept at the times that their container gives them, so that a segment's
# times mean what they do in a player. A `tick` is the unit of a stream's timestamps, in seconds.

_TIMESTAMP_ROUNDING_SECONDS = 0.0025  # Matroska and FLV count whole milliseconds.
_SHORTEST_GAP_SECONDS = 0.009
_CLOCK_JITTER_SECONDS = 0.1
_MAX_SILENCE_SECONDS = 6 * 3600  # A damaged timestamp must not fill the disk.


def _follow_timestamps(
    items: Iterable[FrameOrNote], tick: float, are_exact: bool
) -> Iterator[FrameOrNote]:
    """Ask for silence where the timestamps skip ahead, and warn where they go back.

    While the timestamps agree with the count of samples, one lost frame is a gap. Once they have
    wavered, as those from a live recorder's own clock do, only a jump of at least 0.1 s and two
    frames counts as a gap.
    """
    origin = None  # the time on the container's clock at which the audio starts
    elapsed = 0.0  # the seconds of audio so far, with the silence
    total_silence = 0.0
    previous_duration = 0.0
    for item in items:
        if isinstance(item, StreamNote):
            yield item
            continue
        duration = item.samples / item.rate
        timestamp = item.pts
        if timestamp is not None:
            if origin is None:
                origin = timestamp * tick - elapsed
            lateness = timestamp * tick - origin - elapsed
            if abs(lateness) > _TIMESTAMP_ROUNDING_SECONDS:
                frame_seconds = max(duration, previous_duration)
                jitter = max(2 * frame_seconds, _CLOCK_JITTER_SECONDS)
                lost_frame = max(0.9 * frame_seconds, _SHORTEST_GAP_SECONDS)
                if lateness >= (lost_frame if are_exact else jitter):
                    total_silence += lateness
                    _check_silence(total_silence)
                    skip = f"its timestamps skip {lateness:.2f} s at {elapsed:.2f} s"
                    yield StreamNote(f"{skip}; this and any later gap is read as silence", lateness)
                    elapsed += lateness
                elif lateness <= -jitter:
                    step_back = f"its timestamps go back by {-lateness:.2f} s at {elapsed:.2f} s"
                    yield StreamNote(f"{step_back}; all samples are kept, one after the other")
                    origin += lateness
                else:
                    are_exact = False
        elapsed += duration
        previous_duration = duration
        yield item


def _align_with_video(
    items: Iterator[FrameOrNote], tick: float, video_start: float
) -> Iterator[FrameOrNote]:
    """Ask for silence before audio that starts after the first picture, from which times count."""
    for item in items:
        if isinstance(item, StreamNote):
            yield item
            continue
        if item.pts is not None:
            delay = item.pts * tick - video_start
            if delay > _TIMESTAMP_ROUNDING_SECONDS:
                _check_silence(delay)
                yield StreamNote("", silence=delay)
        yield item
        break
    yield from items


def _video_start(container: InputContainer) -> float | None:
    """Return the time of the first picture in seconds, or None if the file is no video.

    An album's cover is a stream of one picture too, and does not count.
    """
    starts = [
        float(stream.start_time * stream.time_base)
        for stream in container.streams.video
        if stream.start_time is not None
        and stream.time_base
        and av.stream.Disposition.attached_pic not in stream.disposition
    ]
    return min(starts, default=None)


def _check_silence(seconds: float) -> None:
    if seconds > _MAX_SILENCE_SECONDS:
        cause = f"its timestamps skip more than {_MAX_SILENCE_SECONDS // 3600} hours"
        raise BadAudio(cause, "To close the gaps, convert it to WAV with ffmpeg.")
