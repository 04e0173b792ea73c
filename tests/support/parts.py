"""A list of short recordings for jobs with parts, and a view of the processes that make them."""

from pathlib import Path

from tests.support.files import wav_bytes, write

KEYS = [f"utt{7 * number % 12:02d}" for number in range(12)]  # not sorted


def make_list(voice):
    """Writes wav.scp and audio/, and gives the samples by key."""
    Path("audio").mkdir()
    samples = {key: voice[900 * i :][: 8000 + 160 * i] for i, key in enumerate(KEYS)}
    for key, own in samples.items():
        write(f"audio/{key}.wav", wav_bytes(own))
    write("wav.scp", "".join(f"{key} audio/{key}.wav\n" for key in KEYS))
    return samples


def written():
    """Every output here whose name starts with `out`."""
    return {path.name: path.read_bytes() for path in sorted(Path().glob("out*"))}


def forget():
    for path in [*Path().glob("out*"), *Path(".featkit").iterdir()]:
        path.unlink()


def drafts():
    return list(Path().rglob("*featkit-tmp"))
