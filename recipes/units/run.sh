#!/bin/sh
# Stores wav2vec2's hidden states and k-means labels for them, and trains a small model from both.
# Usage: run.sh AUDIO OUT_DIR [MODEL [train.py's flags]]. It needs torch and transformers.
# AUDIO is anything that `featkit fbank` takes. A second run skips the stages that are done.
# UNITS is the number of k-means clusters, as in `UNITS=20 run.sh ...`. The default is 50.
set -eu
audio=$1 out=$2 model=${3:-facebook/wav2vec2-base-960h} here=$(dirname "$0")
units=${UNITS:-50}
shift $(($# < 3 ? 2 : 3))
mkdir -p "$out"

# featkit writes a table whole or not at all, so a file that is there is finished.
[ -e "$out/hidden.scp" ] || python "$here/store_hidden_states.py" "$audio" "$out" "$model"
if [ ! -e "$out/units" ] || [ "$(cat "$out/num_units" 2>/dev/null)" != "$units" ]; then
    rm -f "$out/num_units"
    python "$here/label_by_kmeans.py" "$out" --units "$units"
    echo "$units" >"$out/num_units"
fi
exec python "$here/train.py" "$out" "$@"
