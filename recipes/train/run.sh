#!/bin/sh
# From audio to a speaker classifier, on the CPU. Usage: run.sh AUDIO_DIR OUT_DIR [train.py's flags]
# A file's name up to its first hyphen is its speaker, as in LibriSpeech.
# If it is stopped, run it again: it goes on from its last checkpoint.
set -eu
audio=$1 out=$2
shift 2
mkdir -p "$out"

if [ ! -e "$out/test/manifest.json" ]; then
  featkit fbank --num-mel-bins 40 "$audio" "$out/feats.ark" "$out/feats.scp"
  awk '{ speaker = $1; sub(/-.*/, "", speaker); print $1, speaker }' "$out/feats.scp" > "$out/utt2spk"
  # Each speaker's second utterance, and every fourth from there, is held out.
  awk '++seen[$2] % 4 != 2' "$out/utt2spk" > "$out/train.keys"
  awk '++seen[$2] % 4 == 2' "$out/utt2spk" > "$out/test.keys"
  for set in train test; do
    featkit convert --keys "$out/$set.keys" "$out/feats.scp" "$out/$set.scp"
    featkit pack --labels "$out/utt2spk" "$out/$set.scp" "$out/$set"
  done
fi

exec python "$(dirname "$0")/train.py" "$out" "$@"
