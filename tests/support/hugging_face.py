"""Hugging Face datasets of the `clips`, made by `datasets` itself, with no torchcodec."""

import io
from pathlib import Path

import soundfile

import featkit
from tests.support.oracles import need


def cells_of(keys):
    return [{"bytes": Path(f"clips/{key}.wav").read_bytes(), "path": f"{key}.wav"} for key in keys]


def make_dataset(columns, audio="audio", **stated):
    """`stated` are the arguments of the `Audio` to which a column is cast, unless that is None."""
    need("datasets")
    import datasets

    datasets.disable_progress_bars()
    dataset = datasets.Dataset.from_dict(columns)
    return dataset.cast_column(audio, datasets.Audio(**stated)) if audio else dataset


def dataset_of(keys, **stated):
    texts, speakers = [f"words of {key}" for key in keys], [key[:4] for key in keys]
    return make_dataset({"audio": cells_of(keys), "text": texts, "speaker_id": speakers}, **stated)


def as_its_owner_reads(dataset, audio="audio"):
    """The features and the text of each row, by the name of its file."""
    import datasets

    rows = dataset.with_format(None).cast_column(audio, datasets.Audio(decode=False))
    features, texts = {}, {}
    for row in rows:
        key = Path(row[audio]["path"]).stem
        samples, _ = soundfile.read(io.BytesIO(row[audio]["bytes"]), dtype="int16")
        features[key], texts[key] = featkit.fbank(samples), row["text"]
    return features, texts


def write_table(name, columns, **settings):
    """With pyarrow alone: x.parquet, or x.arrow as a stream or with `is_file` as a file."""
    need("pyarrow")
    import pyarrow.parquet

    table = pyarrow.table(columns)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(table, name, **settings)
        return name
    new = pyarrow.ipc.new_file if settings.pop("is_file", False) else pyarrow.ipc.new_stream
    rows = settings.pop("rows", None)
    with new(name, table.schema, options=pyarrow.ipc.IpcWriteOptions(**settings)) as writer:
        writer.write_table(table, rows)
    return name


def features_at_random(dataset):
    """Those of an `AudioDataset`, read backwards."""
    items = dataset.__getitems__(range(len(dataset))[::-1])[::-1]
    return {item["key"]: item["feats"] for item in items}
