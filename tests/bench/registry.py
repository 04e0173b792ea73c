"""Every benchmark, by its name."""

from tests.bench import (
    cuts,
    decoding,
    directories,
    fbank,
    flac,
    front_ends,
    hugging_face,
    kaldi,
    large,
    lhotse_features,
    long,
    manifests,
    on_the_fly,
    parquet,
    parts,
    resampling,
    syncing,
    tables,
    training,
)

BENCHMARKS = {
    benchmark.__name__: benchmark
    for group in (
        fbank,
        flac,
        kaldi,
        front_ends,
        resampling,
        decoding,
        manifests,
        cuts,
        hugging_face,
        lhotse_features,
        parquet,
        directories,
        tables,
        training,
        on_the_fly,
        long,
        large,
        parts,
        syncing,
    )
    for benchmark in group.BENCHMARKS
}
