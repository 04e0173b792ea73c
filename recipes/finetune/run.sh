#!/bin/sh
# Fine-tunes Whisper for a few steps on the CPU, straight from audio with noise and speed.
# Usage: run.sh AUDIO_DIR OUT_DIR [MODEL [train.py's flags]]. It needs torch and transformers.
# If it is stopped, run it again: it goes on from its last checkpoint.
#
# The transcripts are model-labelled: MODEL itself writes them. So this shows the pipeline, and does
# not make the model better. For that, give train.py a manifest with people's transcripts.
set -eu
audio=$1 out=$2 model=${3:-openai/whisper-tiny} here=$(dirname "$0")
shift $(($# < 3 ? 2 : 3))

if [ ! -e "$out/train.jsonl" ]; then
  "$here/../whisper/run.sh" "$audio" "$out/labels" "$model" en
  python "$here/manifest.py" "$audio" "$out/labels/text" "$model" > "$out/train.tmp"
  mv "$out/train.tmp" "$out/train.jsonl"
fi

echo "The transcripts in $out/train.jsonl are model-labelled, by $model." >&2
exec python "$here/train.py" "$out/train.jsonl" "$out" "$model" "$@"
