#!/usr/bin/env bash
# Make meetings for run.sh from mono speech. Needs sox. Usage: simulate.sh SPEECH_DIR MEETINGS
# A file's name up to its first hyphen is its speaker. Up to four speakers meet, and take turns.
set -euo pipefail
export LC_ALL=C
speech=$(CDPATH='' cd -- "$1" && pwd) meetings=$2
mkdir -p -- "$meetings"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Lines of: meeting, round, channel, speaker, path.
find -L "$speech" -type f \( -name '*.flac' -o -name '*.wav' \) | sort | awk -F / '{
  speaker = $NF; sub(/[-.].*/, "", speaker)
  if (!(speaker in seat)) seat[speaker] = seats++
  print int(seat[speaker] / 4), round[speaker]++, seat[speaker] % 4, speaker, $0
}' | sort -k1,1n -k2,2n -k3,3n > "$work/plan"

for meeting in $(cut -d ' ' -f 1 "$work/plan" | uniq); do
  grep "^$meeting " "$work/plan" | while read -r _ round channel speaker path; do
    gains=(0 0 0 0)
    gains[channel]=1
    turn=$work/$meeting-$(printf %06d "$round")-$channel.wav
    sox -R "$path" -r 16000 -b 16 "$turn" remix "${gains[@]}" pad 0 0.5
    echo "$channel $speaker $(sox --i -D "$turn")"
  done | awk '{ printf "%s %s %.2f %.2f\n", $1, $2, time, time + $3 - 0.5; time += $3 }' \
    > "$meetings/meeting$meeting.turns"
  sox "$work/$meeting"-*.wav "$meetings/meeting$meeting.wav"
done
