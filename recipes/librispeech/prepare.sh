#!/usr/bin/env bash
# Write wav.scp, utt2spk and, if the corpus has transcripts, text. Usage: prepare.sh CORPUS DATA_DIR
# A file is SPEAKER-CHAPTER-NUMBER.flac, and its transcript is a line of some *.trans.txt.
set -euo pipefail
export LC_ALL=C
corpus=$(CDPATH='' cd -- "$1" && pwd) data=$2
mkdir -p -- "$data"

find -L "$corpus" -type f \( -iname '*.flac' -o -iname '*.wav' \) ! -name '._*' |
  awk -F / '{ key = $NF; sub(/\.[^.]*$/, "", key); print key, $0 }' | sort > "$data/wav.scp"
[ -s "$data/wav.scp" ] || { echo "error: there are no FLAC or WAV files in $1" >&2; exit 1; }

awk '{ speaker = $1; sub(/-.*/, "", speaker); print $1, speaker }' "$data/wav.scp" > "$data/utt2spk"
rm -f -- "$data/spk2utt"  # featkit writes it again.

find -L "$corpus" -type f -name '*.trans.txt' ! -name '._*' \
  -exec awk '{ sub(/^\357\273\277/, ""); sub(/\r$/, "") } NF' {} + | sort > "$data/text"
[ -s "$data/text" ] || rm -- "$data/text"
