#!/bin/sh
# From a folder of audio to transcripts. Usage: run.sh AUDIO_DIR OUT_DIR [MODEL [LANGUAGE]]
# MODEL is a Whisper model's folder, or its name at Hugging Face. It needs torch and transformers.
set -eu
audio=$1 out=$2 model=${3:-openai/whisper-tiny} language=${4:-}
mkdir -p "$out"

if [ ! -d "$model" ]; then
  model=$(python -c 'import sys, huggingface_hub as hub
print(hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "*.safetensors"]))' "$model")
fi

featkit fbank --model "$model" --chunk 30 "$audio" "$out/feats.ark" "$out/feats.scp"
python "$(dirname "$0")/transcribe.py" "$model" "$out/feats.scp" "$out/text" --language "$language"
