#!/bin/sh
# Fine-tunes Whisper for a few steps on the CPU, from a Hugging Face dataset with noise and speed.
# Usage: run.sh AUDIO_DIR OUT_DIR [MODEL [train.py's flags]]. It needs torch, transformers,
# accelerate and datasets. If it is stopped, run it again: it goes on from its last checkpoint.
#
# The transcripts are model-labelled: MODEL itself writes them. So this shows the pipeline, and does
# not make the model better. For that, give train.py a dataset with people's transcripts.
set -eu
audio=$1 out=$2 model=${3:-openai/whisper-tiny} here=$(dirname "$0")
shift $(($# < 3 ? 2 : 3))

if [ ! -e "$out/dataset" ]; then
  "$here/../whisper/run.sh" "$audio" "$out/labels" "$model" en
  python "$here/dataset.py" "$audio" "$out/labels/text" "$model" "$out/dataset.tmp"
  mv "$out/dataset.tmp" "$out/dataset"
fi

echo "The transcripts in $out/dataset are model-labelled, by $model." >&2
exec python "$here/train.py" "$out/dataset" "$out" "$model" "$@"
