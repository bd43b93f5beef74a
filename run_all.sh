#!/usr/bin/env bash
# bash run_all.sh demo    train naive and ProReGen on the bundled digits, and draw them side by side
# bash run_all.sh test    run the tests; further arguments go to pytest
# bash run_all.sh check   is this machine ready for the grid, and how long will it take?
# bash run_all.sh         check, then run the grid; a rerun skips finished runs and resumes the rest
# bash run_all.sh list    print its commands, one a line. `list 1` and `list 2` print one wave each.
# bash run_all.sh missing print only those that have no row in docs/results.jsonl, in order of need
#
# The grid is the table in tools/grid.py.
# These narrow it:  DATASET="cmnist ccifar"  FAMILY=gan  SEEDS="0 1"  PRESET=small
# JOBS=4 runs four at once; the default follows the cores and the memory. PYTHON names the python
# that makes .venv, and OWN_PYTHON one that has the packages already, in which case nothing is
# installed. Written for bash 3.2 and BSD tools too.
set -euo pipefail
cd "$(dirname "$0")"
python=.venv/bin/python
[[ ${OSTYPE:-} != msys* && ${OSTYPE:-} != cygwin* ]] || python=.venv/Scripts/python
python=${OWN_PYTHON:-$python}
# Or glibc hands a step's memory back to the system, and the next step has to fault it in again.
# Before 2.35 it takes no larger threshold.
export MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1000000000

fail() {
  echo "error: $*" >&2
  exit 1
}

# The copy of pyproject.toml is made last, so an install that was cut short is done again.
set_up() {
  if [[ ${OWN_PYTHON:-} ]]; then
    "$python" -c 'import torch, scipy, matplotlib, filelock' ||
      fail "$python lacks a package. Run: $python -m pip install -U scipy matplotlib filelock"
    return
  fi
  cmp -s pyproject.toml .venv/installed.toml && return
  local base=${PYTHON:-python3}
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 15))' ||
    fail "$base is not Python 3.15 or later. Name one that is, as in PYTHON=python3.15," \
      "or use a host's own packages, with OWN_PYTHON=python3."
  echo "Installing PyTorch and the rest into .venv, once. It takes a few minutes." >&2
  "$base" -m venv .venv >&2 || fail "$base could not make .venv. On Debian, install" \
    "python3-venv. On Colab or Kaggle, use their own packages, with OWN_PYTHON=python3."
  $python -m pip install --quiet --editable '.[test,report]' >&2 ||
    fail "the install failed. Check the network and the free disk space, and repeat the command."
  cp pyproject.toml .venv/installed.toml
}

case ${1:-all} in
  demo)
    set_up
    ours=("$python" gan.py --preset demo --corr 0.95)
    naive=("$python" baselines.py --method naive --model gan --preset demo --corr 0.95)
    "${ours[@]}"
    "${naive[@]}"
    "$python" -m tools.compare "$("${naive[@]}" --where)" "$("${ours[@]}" --where)" --out runs/demo.png
    ;;
  test)
    set_up
    shift && "$python" -m pytest ${1+"$@"}
    ;;
  all | check | list | missing)
    set_up
    exec "$python" -m tools.run_all "${1:-all}" ${2+"$2"}
    ;;
  *) fail "unknown command $1. Use demo, test, check, list or missing, or none to run every experiment." ;;
esac
