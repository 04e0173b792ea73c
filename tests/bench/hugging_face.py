"""The benchmarks of Hugging Face's datasets as AUDIO. Each yields rows of the table."""

import os
import shutil
from pathlib import Path

from tests.bench.measure import (
    FEATKIT,
    Contestant,
    Row,
    at_most,
    check_same_bytes,
    peak_megabytes,
    race,
)

_HOURS = 10
_TARGETS = {"flac": 1.2, "wav": 1.4}
_MAX_MEGABYTES = 500


def _write_forms(wav_scp, folder, *, with_paths=True):
    """Write the files of a wav.scp in each form, and return those by their descriptions."""
    import datasets
    import pyarrow.parquet

    datasets.disable_progress_bars()
    folder.mkdir()
    paths = [Path(line.split()[1]) for line in wav_scp.read_text().splitlines()]
    cells = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    schema = pyarrow.schema({"audio": cells, "text": pyarrow.string()})
    # Most of the Hub is in groups of 100 rows with Snappy, as `datasets` used to write them.
    with (
        pyarrow.parquet.ParquetWriter(folder / "snappy.parquet", schema) as snappy,
        pyarrow.ipc.new_stream(str(folder / "rows.arrow"), schema) as rows,
    ):
        for first in range(0, len(paths), 100):
            group = paths[first : first + 100]
            audio = [
                {"bytes": x.read_bytes(), "path": x.name if with_paths else None} for x in group
            ]
            table = pyarrow.table({"audio": audio, "text": ["SOME WORDS"] * len(audio)}, schema)
            snappy.write_table(table)
            rows.write_table(table)
    dataset = datasets.Dataset.from_file(str(folder / "rows.arrow"))
    dataset = dataset.cast_column("audio", datasets.Audio(sampling_rate=16000))
    dataset.save_to_disk(folder / "saved")
    dataset.to_parquet(folder / "plain.parquet")
    (folder / "rows.arrow").unlink()
    return {
        "a saved dataset": folder / "saved",
        "Parquet from `to_parquet`": folder / "plain.parquet",
        "Parquet with Snappy": folder / "snappy.parquet",
    }


def _fbank(audio, *arguments):
    return [FEATKIT, "fbank", "--device=cpu", audio, *arguments]


def hugging_face(corpora):
    for extension, target in _TARGETS.items():
        wav_scp = corpora.files(_HOURS, extension)
        forms = _write_forms(wav_scp, folder := corpora.folder / "datasets")
        contestants = [
            Contestant(corpora.folder / f"form{number}", _fbank(audio, "out.ark", "out.scp"))
            for number, audio in enumerate([*forms.values(), wav_scp])
        ]
        *ours, theirs = contestants
        with race(1, *contestants):
            for contestant in ours:
                check_same_bytes(contestant, theirs)
        for jobs in (1, 2):
            # All write the same, and the time for that varies by more than their difference.
            for contestant, audio in zip(contestants, [*forms.values(), wav_scp], strict=True):
                contestant.commands = [_fbank(audio, os.devnull, f"--jobs={jobs}")]
            with race(5, *contestants):
                pass
            amount = f"{_HOURS * corpora.scale:g} h of {extension.upper()}"
            for form, contestant in zip(forms, ours, strict=True):
                work = f"{form}, {amount}, {jobs} job{'s' * (jobs > 1)}, to /dev/null"
                beside = "the same files in a wav.scp"
                yield at_most(work, beside, contestant.seconds, theirs.seconds, target)
        shutil.rmtree(folder)


def hugging_face_memory(corpora):
    """The larger corpus is ten links to each file of the smaller, whose keys are rows' numbers."""
    folder = corpora.folder / "datasets"
    forms = _write_forms(corpora.files(_HOURS, "wav"), folder, with_paths=False)
    for form, audio in forms.items():
        files = sorted(audio.glob("*.arrow")) if audio.is_dir() else [audio]
        for copies in (1, 10):
            (links := folder / "links").mkdir()
            for number, file in enumerate(files * copies):
                os.link(file, links / f"shard{number:04d}{file.suffix}")
            command = _fbank(links, os.devnull, "--jobs=2", "--write-text=text")
            peak = peak_megabytes(command, corpora.folder / "featkit")
            shutil.rmtree(links)
            work = f"peak memory, {form}, {copies * _HOURS * corpora.scale:g} h of WAV, 2 jobs"
            size = f"{peak:.0f} MB"
            yield Row(work, "", size, "", size, f"< {_MAX_MEGABYTES} MB", peak < _MAX_MEGABYTES)
    shutil.rmtree(folder)


BENCHMARKS = [hugging_face, hugging_face_memory]
