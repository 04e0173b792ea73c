#!/bin/sh
# From a few clips to an archive of features and its index. Usage: run.sh [OUT_DIR]
set -eu
clips=$(cd "$(dirname "$0")/clips" && pwd)
out=${1:-build/demo}
mkdir -p "$out"

for clip in "$clips"/*.wav; do
  printf '%s %s\n' "$(basename "$clip" .wav)" "$clip"
done > "$out/wav.scp"

featkit fbank --write-num-frames "$out/utt2num_frames" "$out/wav.scp" "$out/feats.ark" "$out/feats.scp"

head "$out/feats.scp" "$out/utt2num_frames"
