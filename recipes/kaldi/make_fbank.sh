#!/usr/bin/env bash
# Takes the place of Kaldi's steps/make_fbank.sh or, under the name make_mfcc.sh, of that script.
# It also leaves cmvn.scp, so steps/compute_cmvn_stats.sh need not run after it.
case ${0##*/} in *mfcc*) kind=mfcc ;; *) kind=fbank ;; esac

usage() {
  cat >&2 <<USAGE
Usage: $0 [OPTIONS] DATA_DIR [LOG_DIR [FEAT_DIR]]
LOG_DIR is DATA_DIR/log by default, and FEAT_DIR is DATA_DIR/data.

  --$kind-config FILE     default: conf/$kind.conf
  --nj N                  the number of parts; default: 4
  --cmd COMMAND           run.pl, queue.pl or slurm.pl, with its options; default: run.pl if
                          there is one, and else all parts are made by one process
  --compress true|false   default: true
  --write-utt2num-frames true|false, --write-utt2dur true|false
                          accepted; both files are always written
USAGE
  exit "$1"
}

[ ! -f path.sh ] || . ./path.sh
set -e
nj=4 compress=true config=conf/$kind.conf cmd=$(command -v run.pl >/dev/null && echo run.pl || true)
while [[ ${1-} == -* ]]; do
  [[ $1 != *=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
  case ${1//_/-} in
    --nj) nj=$2 ;;
    --cmd) cmd=$2 ;;
    --compress) compress=$2 ;;
    "--$kind-config") config=$2 ;;
    --write-utt2num-frames | --write-utt2dur) ;;
    -h | --help) usage 0 ;;
    *) echo "$0: there is no option $1" >&2; usage 1 ;;
  esac
  shift 2 || usage 1
done
(($# >= 1 && $# <= 3)) || usage 1
data=$1 logs=${2:-$1/log} feats=${3:-$1/data}

# Kaldi's habits: segments under 0.1 s are dropped, and up to 5% may be lost.
extract=(featkit "$kind" --config="$config" --compress="$compress" --min-segment-length=0.1
  --skip-bad=5% --data-dir="$data" --feat-dir="$feats" --parts="$nj")
log=$logs/make_${kind}_$(basename -- "$data")
mkdir -p -- "$logs"
if [ -n "$cmd" ]; then
  # shellcheck disable=SC2086  # It holds its options too.
  $cmd JOB="1:$nj" "$log.JOB.log" "${extract[@]}" --part=JOB
fi
"${extract[@]}" --rejects="$log.rejects"

# Unlike --skip-bad, Kaldi counts the short segments among the lost.
lost=$(wc -l < "$log.rejects") all=$(($(wc -l < "$data/feats.scp") + lost))
if ((lost > all / 20)); then
  echo "$0: $lost of $all utterances have no features, which is over 5%. See $log.rejects." >&2
  exit 1
fi
