"""The table of our own parsers. A new parser is one more row."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tests.fuzz import (
    audio,
    corpora,
    flac,
    hugging_face,
    lhotse_features,
    parquet,
    records,
    tables,
    texts,
)


class Target(NamedTuple):
    """Both run in an empty folder, `seeds` first. `parse` may raise featkit's own errors; any
    other exception, a warning or a failed assertion is a finding."""

    seeds: Callable[[], Iterable[bytes]]
    parse: Callable[[bytes], object]


TARGETS = {
    "wav": Target(audio.wav_seeds, audio.parse_wav),
    "sphere": Target(audio.sphere_seeds, audio.parse_sphere),
    "mp3": Target(audio.mp3_seeds, audio.parse_mp3),
    "ogg": Target(audio.ogg_seeds, audio.parse_ogg),
    "containers": Target(audio.container_seeds, audio.parse_container),
    "flac": Target(flac.seeds, flac.parse),
    "audio-ark": Target(audio.archive_seeds, audio.parse_archive),
    "ark": Target(tables.ark_seeds, tables.parse_ark),
    "scp": Target(tables.scp_seeds, tables.parse_scp),
    "npy-npz": Target(tables.numpy_seeds, tables.parse_numpy),
    "pickle": Target(tables.pickle_seeds, tables.parse_pickle),
    "htk-json": Target(tables.htk_json_seeds, tables.parse_htk_json),
    "pack": Target(tables.pack_seeds, tables.parse_pack),
    "parquet": Target(parquet.seeds, parquet.parse),
    "lilcom": Target(lhotse_features.lilcom_seeds, lhotse_features.parse_lilcom),
    "stored-cuts": Target(lhotse_features.cut_seeds, lhotse_features.parse_cuts),
    "lists": Target(texts.list_seeds, texts.parse_list),
    "steps": Target(texts.step_seeds, texts.parse_step),
    "manifests": Target(corpora.manifest_seeds, corpora.parse),
    "tar": Target(corpora.tar_seeds, corpora.parse),
    "arrow": Target(hugging_face.arrow_seeds, corpora.parse),
    "parquet-audio": Target(hugging_face.parquet_seeds, corpora.parse),
    "snappy": Target(hugging_face.snappy_seeds, hugging_face.parse_snappy),
    "part-record": Target(records.seeds, records.parse),
    "loader-state": Target(texts.state_seeds, texts.parse_state),
}
