"""The extensions by which a file counts as audio, or as another format."""

# Those that are, as a rule, read by range and need no decoding first.
SEEKABLE_EXTENSIONS = frozenset({".wav", ".wave", ".rf64", ".sph", ".nist", ".flac"})
AUDIO_EXTENSIONS = SEEKABLE_EXTENSIONS | {
    *(".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64"),
    *(".wv1", ".wv2", ".m4a", ".m4b", ".mp2", ".ac3", ".wv", ".ape", ".aac", ".amr", ".wma"),
    *(".mp4", ".mkv", ".mka", ".webm", ".mov", ".avi", ".flv", ".mpg", ".mpeg"),
    *(".3gp", ".3gpp", ".3g2", ".3ga", ".m4r", ".m4v", ".f4a", ".f4v", ".adts", ".awb", ".weba"),
    *(".spx", ".ogv", ".ogx", ".mp1", ".mpa", ".mpga", ".eac3", ".ec3", ".dts", ".mpc", ".thd"),
    *(".tta", ".tak", ".shn", ".dsf", ".dff", ".bwf", ".snd", ".voc", ".sox", ".dss", ".qcp"),
    *(".wmv", ".asf", ".ts", ".mts", ".m2ts", ".vob", ".mxf", ".ra", ".rm", ".rmvb", ".oma"),
}

# Well-known formats. A Kaldi archive or a list with such a name would be taken for one.
OTHER_FORMAT_EXTENSIONS = frozenset(
    {
        *(".parquet", ".pq", ".arrow", ".feather", ".orc", ".avro", ".h5", ".hdf5", ".hdf", ".nc"),
        *(".zarr", ".safetensors", ".gguf", ".ckpt", ".onnx", ".pb", ".tfrecord", ".tfrecords"),
        *(".joblib", ".msgpack", ".lmdb", ".mdb", ".db", ".sqlite", ".sqlite3", ".lca", ".llc"),
        *(".htk", ".mat", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".yaml", ".yml", ".xml"),
        *(".xlsx", ".xls", ".png", ".jpg", ".tar", ".tgz", ".zip", ".7z", ".bz2", ".xz", ".zst"),
        *(".lz4", ".gz", ".npy", ".npz", ".pkl", ".pickle", ".pt", ".pth"),
    }
)
