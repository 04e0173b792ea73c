#!/usr/bin/env bash
# The input of Kaldi's x-vector recipes: MFCC, sliding CMVN, and only the voiced frames.
# Usage: run.sh AUDIO OUT_DIR [FLAG...]      Add --skip-bad 1% if some recordings may be silent.
set -euo pipefail
audio=$1 out=$2
shift 2
mkdir -p -- "$out"

vad='--vad-energy-threshold=5.5 --vad-frames-context=2 --vad-proportion-threshold=0.12'
featkit mfcc --sample-frequency 16000 --high-freq 7600 --num-mel-bins 30 --num-ceps 30 \
  --snip-edges=false --compress --write-num-frames "$out/utt2num_frames" \
  --then 'apply-cmvn-sliding --center --cmn-window=300' --then "select-voiced-frames $vad" \
  "$@" -- "$audio" "$out/feats.ark" "$out/feats.scp"
