#!/usr/bin/env bash
# Features of the turns of long meetings, at three speeds. Needs sox. Usage: run.sh MEETINGS OUT_DIR
#
# MEETINGS holds NAME.wav, with a headset on each channel, and NAME.turns, with lines of
# CHANNEL SPEAKER START END. Channels count from 0. simulate.sh makes such a folder.
set -euo pipefail
export LC_ALL=C
meetings=$(CDPATH='' cd -- "$1" && pwd) out=$2
data=$out/turns
mkdir -p -- "$data"

# As in Kaldi's recipes, each channel at each speed is a recording, which a command cuts out.
for turns in "$meetings"/*.turns; do
  name=$(basename "$turns" .turns | tr ' \t' __) wav=${turns%.turns}.wav
  for speed in 0.9 1.0 1.1; do
    NAME=$name WAV="'${wav//\'/\'\\\'\'}'" awk -v speed=$speed '{ sub(/^\357\273\277/, ""); sub(/\r$/, "") } NF {
      speaker = "sp" speed "-" $2
      recording = "sp" speed "-" ENVIRON["NAME"] "-" $1
      key = sprintf("%s-%s-%07d", speaker, ENVIRON["NAME"], $3 * 100 + 0.5)
      # -R makes sox dither the same way each time.
      print "wav.scp", recording, "sox -R", ENVIRON["WAV"], "-t wav - remix", $1 + 1, "speed", speed, "|"
      printf "segments %s %s %.2f %.2f\n", key, recording, $3 / speed, $4 / speed
      print "utt2spk", key, speaker
    }' "$turns"
  done
done | sort -u > "$out/lists"
for list in wav.scp segments utt2spk; do
  sed -n "s/^$list //p" "$out/lists" > "$data/$list"
done
rm -f -- "$out/lists" "$data/spk2utt"

# Each command runs once, however many turns are cut from it.
featkit fbank --data-dir "$data"

# To try other segmentations without the audio, keep whole recordings and slice those.
featkit fbank "$data/wav.scp" "$out/whole.ark" "$out/whole.scp"
featkit slice "$out/whole.scp" "$data/segments" "$out/sliced.ark" "$out/sliced.scp"

# The times are on the frame grid, so both ways give the same features.
featkit inspect "$out/sliced.scp" --against "$data/feats.scp" --tolerance 0
