#!/bin/sh
# Synthesises clips/ with espeak-ng and sox. The clips are committed, so the demo needs neither.
# After running this, renew the stored Kaldi outputs: python -m tests.support.stored
set -eu
cd "$(dirname "$0")/clips"

speak() {
  # A little noise takes the place of the synthesiser's digital silence.
  espeak-ng -v "$2" --stdout "$3" | sox -R -V1 -t wav - -b 16 "$1.wav" gain -4 rate 16k dither -p 13
}

speak spk1-utt1 en-gb "The ferry leaves at six."
speak spk1-utt2 en-gb "Put the kettle on, please."
speak spk2-utt1 en-us+f3 "Fresh snow hid the path."
speak spk2-utt2 en-us+f3 "Which judge has the key?"
