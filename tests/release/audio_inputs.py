"""The audio that both sides read, and its lists. A case sees this folder as `in`."""

import random
from pathlib import Path

import numpy as np
import soundfile

from tests.support.files import CLIPS, clip_samples, wav_bytes

RATE = 16000
# The extension, libsndfile's format and subtype, and the channels.
FORMATS = {
    "wav16": ("wav", "WAV", "PCM_16", 1),
    "wav24": ("wav", "WAV", "PCM_24", 1),
    "float": ("wav", "WAV", "FLOAT", 1),
    "mulaw": ("wav", "WAV", "ULAW", 1),
    "wavstereo": ("wav", "WAV", "PCM_16", 2),
    "flac": ("flac", "FLAC", "PCM_16", 1),
    "flacstereo": ("flac", "FLAC", "PCM_16", 2),
    "mp3": ("mp3", "MP3", "MPEG_LAYER_III", 1),
    "ogg": ("ogg", "OGG", "VORBIS", 1),
    "sphere": ("sph", "NIST", "PCM_16", 1),
}
# No length is round, so that no last piece is a whole number of frames.
LONG_SECONDS = {name: 361.013 + 3.7 * i for i, name in enumerate(FORMATS)} | {"flac": 531.007}
# With a shift of 1 ms its features are long, though its samples are not.
MEDIUM_SECONDS = 31.003
SPEAKERS = "abc"


def speech(seconds, seed):
    """The clips in random stretches at random gains, so that a misplaced piece cannot match."""
    generator, count = random.Random(seed), round(seconds * RATE)
    clips = [clip_samples(path).astype("f4") / 32768 for path in sorted(CLIPS.iterdir())]
    stretches, total = [], 0
    while total < count:
        stretch = generator.choice(clips)[generator.randrange(8000) :]
        stretches.append(stretch * generator.uniform(0.3, 1))
        total += len(stretch)
    return np.concatenate(stretches)[:count]


def lines(entries):
    return "".join(f"{key} {value}\n" for key, value in entries.items())


def speakers_of(keys):
    return {key: SPEAKERS[i % len(SPEAKERS)] for i, key in enumerate(keys)}


def path_of(size, form):
    return f"in/{size}/{size}_{form}.{FORMATS[form][0]}"


def among_short(**entries):
    """Short utterances before, between and after these, so that all share batches."""
    mixed = {"first": path_of("short", "wav16"), "second": path_of("short", "flac")}
    for key, source in entries.items():
        mixed |= {key: source, f"{key}_next": path_of("short", "wav16")}
    return mixed


LISTS = {
    "formats": {form: path_of("short", form) for form in FORMATS},
    "medium": {form: path_of("medium", form) for form in FORMATS},
    "stereo": {form: path_of("medium", form) for form in ("wavstereo", "flacstereo")},
    "commands": {form: f"cat {path_of('short', form)} |" for form in ("wav16", "flac", "sphere")},
    "tiny": {f"t{i:04}": f"in/tiny/{i % 20}.{'flac' if i % 3 else 'wav'}" for i in range(1500)},
    "silent": among_short(silent="in/silent.flac"),
    "rates": among_short(low="in/8000.wav", high="in/44100.flac"),
    "bad": among_short(
        absent="in/absent.wav",
        cut="in/cut.wav",
        empty="in/empty.wav",
        frameless="in/frameless.wav",
        failing="false |",
    ),
    **{f"long_{form}": among_short(long=path_of("long", form)) for form in FORMATS},
    "long_stereo": {
        "first": path_of("short", "wavstereo"),
        "long": path_of("long", "flacstereo"),
        "long_next": path_of("short", "flacstereo"),
    },
    "long_command": among_short(long=f"cat {path_of('long', 'wav16')} |"),
    "long_silent": among_short(long="in/long_silent.flac"),
    "long_nan": among_short(long="in/long_nan.wav"),
    "long_damaged": among_short(long="in/long_damaged.flac"),
    "long_failing": among_short(long=f"cat {path_of('long', 'wav16')} && false |"),
    "long_pair": among_short(long=path_of("long", "wav16"), longer=path_of("long", "flac")),
    "long_recordings": {
        "wav": path_of("long", "wav16"),
        "flac": path_of("long", "flac"),
        "piped": f"cat {path_of('long', 'mulaw')} |",
    },
    "long_spoiled": {"nan": "in/long_nan.wav", "damaged": "in/long_damaged.flac"},
}
ARCHIVES = {
    "archive": {form: path_of("short", form) for form in ("wav16", "wav24", "mulaw", "float")},
    "long_archive": {
        "first": path_of("short", "wav16"),
        "long": path_of("long", "wav16"),
        "last": path_of("short", "wav24"),
    },
}


def _cuts(recordings, *times):
    return {
        f"{recording}_{i:03}": f"{recording} {start:.4f} {end:.4f}"
        for recording in recordings
        for i, (start, end) in enumerate(times)
    }


def _shuffled(entries):
    return dict(random.Random(0).sample(list(entries.items()), len(entries)))


SEGMENTS = {
    "ordered": _cuts(FORMATS, (0, 1.5), (1.2345, 4), (10.0001, 10.0501), (4, 30), (29, 31.3)),
    "tiny": _cuts(("wav16", "flac", "mp3"), *((i * 0.11, i * 0.11 + 0.05) for i in range(250))),
    "long": _cuts(("wav", "flac", "piped"), (0, 2), (2, 2.05), (355, 358))
    | _cuts(("wav",), (0, 2), (2, 2.05), (0.7771, 360.5))
    | {"flac_long": "flac 170.0033 -1", "piped_long": "piped 3.3 365"},
    "spoiled": _cuts(("nan", "damaged"), (0, 2), (1, -1), (100, 103)),
}
SEGMENTS |= {f"{name}_shuffled": _shuffled(SEGMENTS[name]) for name in ("ordered", "long")}


def _encode(path, samples, form, rate=RATE):
    _, container, subtype, channels = FORMATS[form]
    if channels == 2:
        samples = np.stack([samples, samples[::-1]], axis=1)
    Path(path).parent.mkdir(exist_ok=True)
    with soundfile.SoundFile(path, "w", rate, channels, subtype, format=container) as file:
        for start in range(0, len(samples), 2**16):  # The Vorbis encoder puts a write on the stack.
            file.write(samples[start : start + 2**16])


def _write_bad(folder):
    whole = wav_bytes(speech(1, "cut") * 32767)
    (folder / "cut.wav").write_bytes(whole[: len(whole) // 2])
    (folder / "empty.wav").write_bytes(b"")
    (folder / "frameless.wav").write_bytes(wav_bytes(np.arange(50)))
    samples = speech(370.3, "spoiled")
    _encode(folder / "long_damaged.flac", samples, "flac")
    flac = bytearray((folder / "long_damaged.flac").read_bytes())
    flac[-40000:-39900] = bytes(range(100))
    (folder / "long_damaged.flac").write_bytes(flac)
    samples[-RATE] = np.nan
    _encode(folder / "long_nan.wav", samples, "float")


def _write_archive(folder, name, entries):
    places = {}
    with open(folder / f"{name}.ark", "wb") as archive:
        for key, path in entries.items():
            archive.write(f"{key} ".encode())
            places[key] = f"in/{name}.ark:{archive.tell()}"
            archive.write((folder.parent / path).read_bytes())
    (folder / f"{name}.scp").write_text(lines(places))


def write_audio(folder):
    for form in FORMATS:
        lengths = {"short": 1.7, "medium": MEDIUM_SECONDS, "long": LONG_SECONDS[form]}
        for size, seconds in lengths.items():
            _encode(folder.parent / path_of(size, form), speech(seconds, size + form), form)
    for i in range(20):
        samples = speech(0.55, i)[-RATE // 20 :]
        _encode(folder / f"tiny/{i}.wav", samples, "wav16")
        _encode(folder / f"tiny/{i}.flac", samples, "flac")
    _encode(folder / "silent.flac", np.zeros(3 * RATE), "flac")
    _encode(folder / "long_silent.flac", np.zeros(400 * RATE + 7), "flac")
    _encode(folder / "8000.wav", speech(2, "low"), "wav16", 8000)
    _encode(folder / "44100.flac", speech(9, "high"), "flac", 44100)
    _write_bad(folder)
    for name, entries in ARCHIVES.items():
        _write_archive(folder, name, entries)
    for name, entries in LISTS.items():
        (folder / f"{name}.scp").write_text(lines(entries))
    for name, entries in SEGMENTS.items():
        (folder / f"{name}.segments").write_text(lines(entries))

    tables = (*LISTS.values(), *ARCHIVES.values(), *SEGMENTS.values())
    keys = sorted({key for table in tables for key in table} | {f"short_{f}" for f in FORMATS})
    warps = dict(zip(SPEAKERS, (0.9, 1.0, 1.12), strict=True))
    (folder / "utt2spk").write_text(lines(speakers_of(keys)))
    (folder / "spk2warp").write_text(lines(warps))
    (folder / "utt2warp").write_text(lines({k: warps[s] for k, s in speakers_of(keys).items()}))
