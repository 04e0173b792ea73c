"""From containers to decoded frames."""

import errno
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from featkit._audio.base import FETCH_AGAIN, BadAudio, too_short
from featkit._audio.decoding import DecoderFile, decoder_file
from featkit._audio.ffmpeg.clock import Note, after_picture, timed
from featkit._audio.ffmpeg.packets import BROADCASTS, DAMAGED_PACKET, checked_packets
from featkit._errors import DataError, JobError
from featkit._io.stores import ByteStore

# Not playlists and the like, which name other files or URLs; nor formats that FFmpeg would guess
# from headerless bytes. With no protocol allowed, none of these can open anything either.
_FORMATS = (
    "aa,aac,ac3,aiff,amr,ape,apc,asf,ast,au,avi,avr,bonk,caf,codec2,dhav,dsf,dss,dts,dtshd,dv,eac3,"
    "epaf,flac,flv,gxf,iamf,iff,ilbc,ircam,lc3,live_flv,loas,matroska,mlp,mmf,mov,mp3,mpc,mpc8,mpeg,"
    "mpegts,mxf,nistsphere,nsp,nsv,nut,nuv,ogg,oma,osq,pvf,qcp,qoa,rka,rm,sds,shn,sox,swf,tak,"
    "truehd,tta,voc,vqf,w64,wav,wavarc,wsd,wtv,wv,wve,xwma"
)
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# Before version 19, PyAV refuses a file with a tag that is not UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
_WITH_TIMESTAMPS = {"asf", "flv", "live_flv", "matroska", "mov", "mpeg", "mpegts", "nut", "ogg"}
_UNEVEN_CODECS = ("vorbis", "wma", "speex")  # FFmpeg only estimates their frames' times.
_AMR_PAUSE_BYTES = 6
_UNKNOWN_FRAMES = 2**30  # in an AVI file that was written to a pipe
_WITH_EXACT_LENGTH = {"ape", "nistsphere", "tak", "tta", "wv"}


def _open(file: DecoderFile, form: str | None) -> InputContainer:
    # FFmpeg would start a decoder just to learn what MP4 states: a sixth of a short file's time.
    options = _OPTIONS | {"codec_whitelist": "none"} if form == "mov" else _OPTIONS
    opened: InputContainer = av.open(file, "r", form, container_options=options, **_ANY_TAGS)
    return opened


def format_of(data: ByteStore) -> str:
    """FFmpeg's name for it, or nothing."""
    try:
        with decoder_file(data) as file, _open(file, None) as container:
            return str(container.format.name)
    except av.FFmpegError:
        return ""


def stated_seconds(data: ByteStore) -> float:
    """What its header says or FFmpeg guesses, or 0."""
    try:
        with decoder_file(data) as file, _open(file, None) as container:
            return (container.duration or 0) / av.time_base if container.streams.audio else 0
    except av.FFmpegError:
        return 0


class ContainerFrames:
    def __init__(self, links: Sequence[ByteStore], form: str | None, codec: str) -> None:
        self._links, self._form, self._codec = links, form, codec
        self._file: DecoderFile | None = None
        self._count, self._rate = 0, 1  # of the link at hand
        self.encoding = ""

    def check_same(self) -> None:
        if self._file and not self._file.closed:
            self._file.check_same()

    def __iter__(self) -> Iterator[av.AudioFrame | Note]:
        for link in self._links:
            with decoder_file(link) as self._file:
                try:
                    with _open(self._file, self._form) as container:
                        yield from self._of(container)
                except av.FFmpegError as error:
                    self.check_same()
                    raise self._fault(error) from None
                self.check_same()

    def _fault(self, error: av.FFmpegError) -> DataError:
        if error.errno == errno.ENOMEM:
            return JobError("FFmpeg ran out of memory", "Try fewer --jobs, unless it is damaged.")
        where = f" after {self._count / self._rate:.2f} s" if self._count else ""
        return BadAudio(f"truncated or damaged{where}: {error.strerror}", FETCH_AGAIN)

    def _of(self, container: InputContainer) -> Iterator[av.AudioFrame | Note]:
        form, streams = container.format.name.partition(",")[0], container.streams.audio
        if not streams:
            raise BadAudio("it has no audio stream")
        if not (stream := streams[0]).codec_context:
            raise BadAudio("FFmpeg has no decoder for its audio")
        if len(streams) > 1:
            yield Note(f"it has {len(streams)} audio streams, of which the first is read")
        for other in container.streams:
            if other.index != stream.index:
                other.discard = av.stream.Discard.all
        codec = stream.codec_context.codec.canonical_name
        self.encoding = self.encoding or _encoding(form, codec)
        frames = self._decoded(container, stream, form)
        if form in _WITH_TIMESTAMPS and not self._codec and stream.time_base:
            frames = timed(frames, float(stream.time_base), not codec.startswith(_UNEVEN_CODECS))
        if stream.time_base and (start := _picture_start(container)) is not None:
            frames = after_picture(frames, float(stream.time_base), start)
        yield from frames

    def _decoded(
        self, container: InputContainer, stream: av.AudioStream, form: str
    ) -> Iterator[av.AudioFrame | Note]:
        decoder, self._count, end = _decoder(stream, self._codec), 0, 0
        for packet in checked_packets(container, stream, form):
            if isinstance(packet, Note):
                yield packet
                continue
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                if packet and packet.size <= _AMR_PAUSE_BYTES and decoder.name.startswith("amr"):
                    yield Note("its pauses, which AMR leaves out, are read as silence")
                    frames = [_amr_pause(packet.pts, decoder.sample_rate)]
                elif form in BROADCASTS:
                    yield DAMAGED_PACKET
                    continue
                else:
                    raise
            for frame in frames:
                self._count, self._rate = self._count + frame.samples, frame.rate
                end = frame.pts or end
                yield frame
        yield from self._shortfall(container, stream, form, end)

    def _shortfall(
        self, container: InputContainer, stream: av.AudioStream, form: str, end: int
    ) -> Iterator[Note]:
        """`end` is the last frame's timestamp."""
        tick = stream.time_base or 0
        read, stated = self._count / self._rate, (stream.duration or 0) * tick
        if form in _WITH_EXACT_LENGTH and self._count < (promised := int(stated * self._rate)):
            raise too_short(self._count, promised, self._rate)
        is_short = form == "avi" and stream.frames < _UNKNOWN_FRAMES and read < stated - 0.05
        if form == "matroska" and len(container.streams) == 1:
            stated = Fraction(container.duration or 0, av.time_base)
            is_short = end * tick < stated - 1
        if is_short:
            yield Note(f"its header says {float(stated):.2f} s, but {read:.2f} s can be read")


def _picture_start(container: InputContainer) -> float | None:
    """In seconds. None if it is no video: an album's cover is a stream of one picture too."""
    starts = [
        float(stream.start_time * stream.time_base)
        for stream in container.streams.video
        if stream.start_time is not None
        and stream.time_base
        and av.stream.Disposition.attached_pic not in stream.disposition
    ]
    return min(starts, default=None)


def _encoding(form: str, codec: str) -> str:
    if form == "mp3":  # as libsndfile has it
        return f"MP3 MPEG_LAYER_{'I' * int(codec[-1])}"
    form = {"mov": "mp4", "nistsphere": "sphere"}.get(form, form)
    return (codec if codec.startswith(form) else f"{form} {codec}").upper()


def _decoder(stream: av.AudioStream, name: str) -> av.AudioCodecContext:
    if name in av.codecs_available:
        return decoder_for(name, stream.codec_context.extradata, stream.codec_context.layout)
    return _strict(stream.codec_context)


def decoder_for(name: str, header: bytes | None, layout: Any) -> av.AudioCodecContext:
    decoder: Any = av.CodecContext.create(name, "r")
    decoder.extradata, decoder.layout = header, layout
    decoder.options = {"request_sample_fmt": "flt"}
    return _strict(decoder)


def _strict(decoder: Any) -> av.AudioCodecContext:
    decoder.options |= {"err_detect": "crccheck+explode"}
    decoder.thread_count = 1
    return decoder  # type: ignore[no-any-return]


def _amr_pause(stamp: int | None, rate: int) -> av.AudioFrame:
    """FFmpeg's decoder has no comfort noise, and rejects the frames that ask for it."""
    frame = av.AudioFrame.from_ndarray(np.zeros((1, rate // 50), np.float32), "fltp", "mono")
    frame.rate, frame.pts = rate, stamp
    return frame
