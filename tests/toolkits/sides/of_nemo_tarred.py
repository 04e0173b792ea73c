"""NeMo's two readers, on the corpora `tarred` and `classic`. Stores the samples by their text."""

import numpy as np
from common import leave_out

leave_out("nemo.lightning.one_logger_callback")  # its telemetry
leave_out("datasets", "datasets.distributed", "wget", "jiwer", "texterrors", "mediapy")
leave_out("IPython", "IPython.display", "pyannote", "pyannote.core", "pyannote.metrics")
leave_out("pyannote.metrics.diarization")

from nemo.collections.asr.data.audio_to_text import TarredAudioToCharDataset  # noqa: E402
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoTarredIterator  # noqa: E402

SHARDS = "tarred/audio__OP_0..1_CL_.tar"
WHOLE = "tarred/tarred_audio_manifest.json"
SHARDED = "tarred/sharded_manifests/manifest__OP_0..1_CL_.json"

for name, manifest in {"whole": WHOLE, "sharded": SHARDED}.items():
    cuts = LazyNeMoTarredIterator(manifest, SHARDS, shard_seed=0)
    np.savez(f"{name}.npz", **{cut.supervisions[0].text: cut.load_audio()[0] for cut in cuts})

shards, manifest = (path.replace("tarred/", "classic/") for path in (SHARDS, WHOLE))
dataset = TarredAudioToCharDataset(
    shards, manifest, ["a"], 16000, normalize=False, parser="base", return_sample_id=True
)
texts_and_samples = ((dataset.get_manifest_sample(row).text_raw, x) for x, *_, row in dataset)
np.savez("classic.npz", **{text: samples.numpy() for text, samples in texts_and_samples})
