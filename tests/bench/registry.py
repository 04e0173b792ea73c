"""Every benchmark, by its name."""

from tests.bench import (
    decoding,
    directories,
    fbank,
    flac,
    front_ends,
    kaldi,
    large,
    long,
    manifests,
    on_the_fly,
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
