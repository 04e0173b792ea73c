#!/usr/bin/env bash
# The input of Kaldi's x-vector recipes: MFCC, sliding CMVN, and only the voiced frames.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "Usage: [VAD='OPTIONS OF compute-vad'] $0 AUDIO OUT_DIR [FLAGS OF featkit mfcc]" >&2
  exit 2
fi
audio=$1 out=$2
shift 2
mkdir -p -- "$out"

vad="--vad-energy-threshold=5.5 --vad-frames-context=2 --vad-proportion-threshold=0.12 ${VAD:-}"
# The preset has Kaldi's dither, without which digital silence would drag down the threshold.
featkit mfcc --preset kaldi --high-freq 7600 --num-mel-bins 30 --num-ceps 30 --snip-edges=false \
  --then 'apply-cmvn-sliding --center --cmn-window=300' --then "select-voiced-frames $vad" \
  --compress --write-num-frames "$out/utt2num_frames" \
  "$@" -- "$audio" "$out/feats.ark" "$out/feats.scp"
