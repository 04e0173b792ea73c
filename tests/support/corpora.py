"""Manifests and shards for tests."""

import io
import json
import tarfile
from pathlib import Path

import featkit
from tests.support.data_dirs import read_list
from tests.support.files import extract


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def tar_bytes(members, form=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=form) as archive:
        for name, contents in members.items():
            (info := tarfile.TarInfo(name)).size = len(contents)
            archive.addfile(info, io.BytesIO(contents))
    return data.getvalue()


def shard_members(keys):
    """Of the `clips`: each one's audio and its text."""
    files = {}
    for key in keys:
        files[f"{key}.txt"] = f"words of {key}\n".encode()
        files[f"{key}.wav"] = Path(f"clips/{key}.wav").read_bytes()
    return files


def cut_of(key):
    """The first second of one of the `clips`, as lhotse would write it."""
    source = {"type": "file", "channels": [0], "source": f"clips/{key}.wav"}
    span = {"id": key, "start": 0, "duration": 1, "channel": 0}
    recording = {"id": key, "sources": [source], "sampling_rate": 16000}
    supervision = span | {"recording_id": key, "text": "SOME WORDS", "speaker": key[:4]}
    return span | {"supervisions": [supervision], "recording": recording, "type": "MonoCut"}


def write_parquet(name, keys, **settings):
    """As Hugging Face's datasets does."""
    import pyarrow.parquet

    audio = [{"bytes": Path(f"clips/{x}.wav").read_bytes(), "path": f"{x}.wav"} for x in keys]
    columns = {
        "audio": audio,
        "text": [f"words of {x}" for x in keys],
        "speaker_id": [7] * len(keys),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), name, **settings)
    return name


def expected(samples_by_key, **options):
    return {key: featkit.fbank(x, **options) for key, x in samples_by_key.items()}


def with_lists(audio, **options):
    """The features, the transcripts and the speakers."""
    Path("utt2spk.out").unlink(missing_ok=True)  # A job with no speakers would not replace it.
    table = extract(audio, write_text="text.out", write_utt2spk="utt2spk.out", **options)
    return table, read_list("text.out"), read_list("utt2spk.out")
