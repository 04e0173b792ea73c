"""Compressed audio for tests, made and decoded by PyAV or ffmpeg, with none of featkit's code."""

import subprocess
import warnings
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

import featkit
from tests.support.oracles import program

CODECS = {
    **dict.fromkeys((".m4a", ".mp4", ".3gp", ".aac", ".ts", ".mkv", ".flv"), "aac"),
    **dict.fromkeys((".opus", ".webm"), "libopus"),
    **dict.fromkeys((".mp3", ".avi"), "libmp3lame"),
    ".wma": "wmav2",
    ".wv": "wavpack",
    ".mpg": "mp2",
}


def encode(name, samples, rate=16000, codec=None, *, bits=48000, retime=None, **options):
    """`samples` are int16, with a column for each channel, or many such arrays in turn.

    `retime` gives each packet's new time for its old one, in seconds, or None to leave it out.
    `options` are the container's.
    """
    suffix, pieces = Path(name).suffix, [samples] if isinstance(samples, np.ndarray) else samples
    with av.open(str(name), "w", options=options) as container:
        stream = container.add_stream(codec or CODECS.get(suffix, suffix[1:]), rate)

        def write(frame):
            for packet in stream.encode(frame):
                if retime:
                    if (time := retime(float(packet.pts * packet.time_base))) is None:
                        continue
                    packet.pts = packet.dts = round(time / packet.time_base)
                container.mux(packet)

        count = 0
        for piece in pieces:
            layout = {1: "mono", 2: "stereo", 6: "5.1"}[piece.size // len(piece)]
            if not count:
                stream.codec_context.layout, stream.codec_context.bit_rate = layout, bits
            frame = av.AudioFrame.from_ndarray(piece.astype("i2").reshape(1, -1), "s16", layout)
            frame.rate, frame.pts, frame.time_base = rate, count, Fraction(1, rate)
            write(frame)
            count += len(piece)
        write(None)
    return name


def ffmpeg(line, **settings):
    arguments = [program("ffmpeg"), "-v", "error", "-y", *line.split()]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, **settings).stdout


def decoded_by_pyav(name):
    """With a column for each channel."""
    with av.open(str(name)) as container:
        floats = av.AudioResampler("fltp")
        frames = [new for frame in container.decode(audio=0) for new in floats.resample(frame)]
        return np.concatenate([frame.to_ndarray() for frame in frames], axis=1).T


def load(audio, warning=None, **options):
    """Its samples. They must come with one warning that has these words, or with none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samples = featkit.load_audio(audio, **options)[0]
    said = [str(each.message) for each in caught]
    assert len(said) == bool(warning) and all(warning in text for text in said), said
    return samples


def load_error(audio, error=featkit.DataError, **options):
    try:
        featkit.load_audio(audio, **options)
    except error as caught:
        return str(caught)
    raise AssertionError("it was read")
