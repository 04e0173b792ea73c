"""Headers from a command that state more samples than follow."""

import io
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.encoding import encode
from tests.support.files import features_of, refusal_of, run, wav_bytes, write
from tests.support.kaldi import program
from tests.support.reference import reference_fbank
from tests.support.tolerance import assert_close


def seconds_of(source):
    features_of(source, write_utt2dur="utt2dur")
    return float(Path("utt2dur").read_text().split()[1])


@pytest.mark.parametrize(
    ("container", "command"),
    [
        *((name, "cat cut") for name in ("WAV", "WAVEX", "RF64", "NIST", "AIFF", "AU")),
        *(("WAV", f"sox -t wav cut -t {name} -") for name in ("wav", "sph", "flac", "au")),
        ("WAV", "cat cut | sox -t wav - -b 24 -t wav -"),
        ("NIST", "sox -t sph cut -t wav -"),
    ],
)
def test_a_truncated_source_is_refused_with_a_remedy_that_works(voice, container, command):
    program("sox"), program("ffmpeg")
    soundfile.write("cut", voice, 16000, "PCM_16", format=container)
    os.truncate("cut", os.path.getsize("cut") - 2 * (len(voice) - 16000))
    message = refusal_of(f"{command} |")
    assert f"truncated: its header promises {len(voice)} samples" in message
    assert "the command sent 16000" in message
    remedy = message.partition("last |: ")[2].splitlines()[0]
    assert_close(features_of(f"{command} | {remedy}"), reference_fbank(voice[:16000]))


def test_an_hour_that_is_cut_to_seconds_is_not_taken_for_a_placeholder(voice):
    write("cut.wav", wav_bytes(voice, size=3600 * 32000))
    assert "promises 57600000 samples" in refusal_of("cat cut.wav |")


def test_truncated_adpcm_is_refused(voice):
    soundfile.write("cut.wav", voice, 16000, "IMA_ADPCM")
    os.truncate("cut.wav", os.path.getsize("cut.wav") // 2)
    assert "truncated" in refusal_of("cat cut.wav |")


FFMPEG = "ffmpeg -v error -i a.wav"


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"sox a.wav -t {name} - {effect}"
            for name in ("wav", "sph")
            for effect in ("speed 1.1", "tempo 1.1", "rate 8k", "trim 0 50", "silence 1 0.1 1%")
        ),
        f"{FFMPEG} -f flac - | flac -sdc -",
        f"{FFMPEG} -f wav -",
        # sox scales ffmpeg's placeholder as if it were a length.
        f"{FFMPEG} -ar 48000 -f wav - | sox -t wav - -r 8k -t au -",
        *(
            f"{FFMPEG} {first} -f wav - | sox -t wav - {second} -"
            for first in ("", "-ar 48000 -ac 2 -c:a pcm_f32le")
            for second in (
                *(f"-r {rate} -c 1 -b 16 -e signed -t wav" for rate in (8000, 22050, 44100)),
                *(f"-r 8k -c 1 -b 16 -e signed -t {name}" for name in ("sph", "flac")),
            )
        ),
    ],
)
def test_what_the_usual_programs_send_for_a_whole_file_is_read(voice, command, caplog):
    program("sox"), program("ffmpeg"), program("flac")
    write("a.wav", wav_bytes(voice))
    sent = subprocess.run(command, shell=True, check=True, capture_output=True).stdout
    decode = ["ffmpeg", "-v", "error", "-i", "-", "-f", "au", "-"]
    decoded = subprocess.run(decode, input=sent, check=True, capture_output=True).stdout
    samples, rate = soundfile.read(io.BytesIO(decoded))
    assert round(seconds_of(f"{command} |") * rate) == len(samples)
    assert "promises" not in caplog.text


@pytest.mark.parametrize(
    "command", ["cat a.wav | head -c 32044", "head -c 32044 a.wav", "dd if=a.wav bs=32044 count=1"]
)
def test_a_command_may_cut_the_bytes_on_purpose(voice, command):
    write("a.wav", wav_bytes(voice))
    assert_close(features_of(f"{command} |"), reference_fbank(voice[:16000]))


def test_a_small_shortfall_gets_a_warning_unless_it_is_the_estimate_for_an_mp3(voice):
    write("a.wav", wav_bytes(voice, size=2 * (len(voice) + 1152)))
    write("wav.scp", "u cat a.wav |\n")
    assert f"the command sent {len(voice)}" in run("fbank", "wav.scp", "out.ark").stderr
    write("wav.scp", "u cat a.wav; : a.mp3 |\n")  # Few builds of sox read MP3.
    assert "warning" not in run("fbank", "wav.scp", "out.ark").stderr


def test_a_wild_estimate_is_read_if_the_mp3_that_the_command_names_is_whole(voice):
    write("a.wav", wav_bytes(voice, size=10 * len(voice)))
    encode("a b.mp3", np.tile(voice, 2))
    source = "cat a.wav; : 'a b.mp3' |"
    assert_close(features_of(source), reference_fbank(voice))
    os.truncate("a b.mp3", os.path.getsize("a b.mp3") // 2)
    assert "truncated" in refusal_of(source)
