#!/usr/bin/env bash
# bash run_all.sh demo    train naive and ProReGen on the bundled digits, and draw them side by side
# bash run_all.sh test    run the tests; further arguments go to pytest
# bash run_all.sh check   is this machine ready for the grid, and how long will it take?
# bash run_all.sh         check, then run the grid; a rerun skips finished runs and resumes the rest
# bash run_all.sh list    print its commands, one a line. `list 1` and `list 2` print one wave each.
# bash run_all.sh missing print only those that have no row in docs/results.jsonl, in order of need
#
# These narrow the grid:  DATASET="cmnist ccifar"  FAMILY=gan  SEEDS="0 1"  PRESET=small
# JOBS=4 runs four at once; the default follows the cores and the card's memory. PYTHON names the
# python that makes .venv, and OWN_PYTHON one that has the packages already, in which case nothing
# is installed. Written for bash 3.2 and BSD tools too.
set -euo pipefail
cd "$(dirname "$0")"
python=.venv/bin/python
[[ ${OSTYPE:-} != msys* && ${OSTYPE:-} != cygwin* ]] || python=.venv/Scripts/python
python=${OWN_PYTHON:-$python}
# Or glibc hands a step's memory back to the system, and the next step has to fault it in again.
# Before 2.35 it takes no larger threshold.
export MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=1000000000

five="0.95 0.98 0.99 0.995 balanced"
usual="ours plus published naive reweight"

the_papers() {
  #   dataset   family strengths                what runs at each
  row cmnist    vae    "$five"                  $usual chvae                  # Figure 2
  row cmnist    gan    "$five"                  $usual
  row cmnist    ddpm   "$five"                  $usual
  row cmnist    gan    0.95                     fid single-stage heads swap   # Tables 1, 12, 14
  row mnistcorr vae    "$five"                  $usual chvae                  # Figure 3
  row mnistcorr gan    "$five"                  $usual causalgan
  row ccifar    gan    "0.7 0.8 0.99 balanced"  $usual                        # Figure 4
  row ccifar    ddpm   "0.9 0.99 balanced"      $usual
  row celeba    gan    "natural 0.99"           $usual
  row celeba    ddpm   "natural 0.99"           $usual                        # Figures 5 and 19
}

our_own() {
  for family in vae gan ddpm; do                # against the number of minority images
    row cmnist  $family "0.95 0.99 0.995"       softer rejudge
    row cmnist  $family "0.999 0.9996"          $usual softer rejudge
    row cmnist  $family "0.99 0.999"            departures
  done
  row ccifar    ddpm   0.99                     shorter
  for family in gan ddpm; do row celeba $family natural uneven; done
  row cmnist    gan    0.99                     frozen
  row celeba    gan    0.99                     frozen
  row cmnist    gan    0.995                    downstream
  row cmnist    edit   0.995                    edit
  row cmnist    vae    once                     continuous
  row mnistcorr edit   0.99                     edit
  row ccifar    edit   "0.8 0.99"               edit
}

# The commands for one name in the grid, with any further flags in $6.
# Each starts with its wave, and needs only earlier waves.
# A run's folder depends on the code, so a later command asks for it with --where.
commands() {
  local name=$1 dataset=$2 family=$3 corr=$4 seed=$5 flag rival
  local flags="--dataset $dataset --preset $preset --corr $corr --seed $seed${6:-}$compile"
  [[ $dataset != celeba || $preset == paper ]] || flags+=" --size 32" # all that a CPU has time for
  # With guidance, the baselines' faces are more correct than real ones. So no side has any.
  [[ "$dataset $family" != "celeba ddpm" ]] || flags+=" --guidance 1"
  local python=$quoted_python
  local ours="$python $family.py $flags" baseline="$python baselines.py --method"
  local plus="$python -m beyond.plus --model $family $flags"
  local published="$python -m beyond.published --model $family $flags"
  local on_ours="--stage1 \"\$($ours --where)\"" of_ours="2 run=\$($ours --where); test -f \$run"
  case $name in
    ours) echo "1 $ours" ;;
    plus) echo "2 $plus $on_ours" ;;
    published) echo "2 $published $on_ours$(then_on_inception "$published $on_ours")" ;;
    naive | reweight) echo "1 $baseline $name --model $family $flags" ;;
    softer) echo "1 $baseline reweight --model $family $flags --evenness 0.5" ;;
    causalgan) echo "1 $baseline $name $flags" ;;
    chvae) # before its fine-tuning, and after it
      echo "1 $baseline $name $flags --steps2 0"
      echo "2 $baseline $name $flags --stage1 \"\$($baseline $name $flags --steps2 0 --where)\"" ;;
    single-stage)
      echo "1 $published --single-stage"
      [[ $preset == paper ]] || echo "2 $(on_inception "$published --single-stage")" ;;
    heads)
      for flag in "--m-error 0.5" "--m-error 0.8" "--head-blocks 1" --no-additive; do
        echo "2 $plus $flag $on_ours"
        echo "2 $published $flag $on_ours$(then_on_inception "$published $flag $on_ours")"
      done ;;
    swap)
      echo "1 $ours --swap"
      echo "2 $published --swap --stage1 \"\$($ours --swap --where)\"" ;;
    departures) # each of those that a flag takes out
      case $family in
        vae) echo "2 $plus --spread 1 $on_ours" ;;
        gan) for flag in "--r1 0" --no-relativistic "--spread 1"; do echo "2 $plus $flag $on_ours"; done ;;
        ddpm)
          for flag in --no-inject --no-extrapolate "--guidance 1"; do
            echo "2 $plus $flag $on_ours"
          done
          for flag in "--predict epsilon" --no-favour-middle; do echo "1 $plus $flag"; done ;;
      esac ;;
    frozen) echo "2 $plus --no-frozen-discriminator $on_ours" ;;
    uneven) echo "2 $plus --per-pair 0 $on_ours" ;;
    shorter) # the departures again, on a stage I that takes a sixth of the time
      echo "1 $ours --steps1 4000"
      commands departures "${@:2}" " --steps1 4000" ;;
    edit) echo "1 $python -m beyond.edit $flags" ;;
    continuous) # on a set of its own, which is made from the same digits
      ours="1 $python -m beyond.continuous --preset $preset --seed $seed$compile"
      for flag in "" " --strays 30"; do
        echo "$ours$flag"
        for rival in naive reweight "reweight --evenness 1"; do echo "$ours$flag --method $rival"; done
      done
      echo "$ours --degree 1" ;;
    fid) [[ $preset == paper ]] || echo "2 $(on_inception "$ours")" ;;
    rejudge) echo "$of_ours/second-oracle.json || $python -m tools.rejudge \$run" ;;
    downstream) echo "$of_ours/downstream.json || $python -m tools.downstream \$run" ;;
  esac
}

# Tables 1, 12 and 14 are on Inception's features, which the paper preset has already.
on_inception() {
  echo "run=\$($1 --where); test -f \$run/results-inception.json ||" \
    "$quoted_python metrics.py \$run --features inception"
}

# No wave comes after the second, so one of its runs is scored on the line that trains it.
then_on_inception() {
  [[ $preset == paper || "$dataset $family $corr" != "cmnist gan 0.95" ]] ||
    echo " && { $(on_inception "$1"); }"
}

row() {
  [[ $1 == "$dataset" && " ${families[*]} " == *" $2 "* ]] || return 0
  for corr in $3; do for name in "${@:4}"; do
    commands "$name" "$1" "$2" "$corr" "$seed"
  done; done
}

# The grid comes in parts that each complete a figure for one seed, and the paper's come first.
each_part() {
  local list seed dataset
  for list in the_papers our_own; do for seed in "${seeds[@]}"; do
    for dataset in cmnist mnistcorr ccifar celeba; do
      [[ " ${datasets[*]} " != *" $dataset "* ]] || "$@"
    done
  done; done
}

# The current part's commands of wave $1, or of both in order.
part() {
  $list | sort -s -k1,1 | sed -n "s/^${1:-.} //p"
}

experiments() {
  each_part part "${1:-}"
}

fail() {
  echo "error: $*" >&2
  exit 1
}

# The copy of pyproject.toml is made last, so an install that was cut short is done again.
set_up() {
  if [[ ${OWN_PYTHON:-} ]]; then
    "$python" -c 'import torch, torchvision, scipy, matplotlib' ||
      fail "$python lacks a package. Run: $python -m pip install --editable '.[test,report]'"
    return
  fi
  cmp -s pyproject.toml .venv/installed.toml && return
  local base=${PYTHON:-python3}
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "$base is not Python 3.10 or later. Name one that is, as in PYTHON=python3.12."
  echo "Installing PyTorch and the rest into .venv, once. It takes a few minutes."
  "$base" -m venv .venv || fail "$base could not make .venv. On Debian, install python3-venv."
  $python -m pip install --quiet --editable '.[test,report]' ||
    fail "the install failed. Check the network and the free disk space, and repeat the command."
  cp pyproject.toml .venv/installed.toml
}

# Set the array $1 to the words of the variable $2, or of $3. Each must match $4.
choose() {
  local words word
  IFS=$' ,\t' read -ra words <<<"${!2:-$3}"
  for word in "${words[@]:-}"; do
    [[ $word =~ ^($4)$ ]] || fail "$2 has '$word'. Use values as in $2=\"$3\"."
  done
  read -ra "$1" <<<"$(printf '%s\n' "${words[@]}" | sort -u | xargs)"
}

read_choices() {
  choose datasets DATASET "cmnist mnistcorr ccifar celeba" "cmnist|mnistcorr|ccifar|celeba"
  choose families FAMILY "vae gan ddpm edit" "vae|gan|ddpm|edit"
  choose seeds SEEDS "0 1 2" "0|[1-9][0-9]{0,8}"
  [[ ${JOBS:-1} =~ ^[1-9][0-9]{0,2}$ ]] || fail "JOBS is $JOBS. Use a whole number from 1 to 999."
  [[ ${preset:=${PRESET:-small}} =~ ^(demo|small|paper)$ ]] ||
    fail "PRESET is $preset. Use demo, small or paper."
  [[ $(experiments) ]] || fail "the grid has no ${families[*]} run on ${datasets[*]}. Widen FAMILY."
  set_up
  echo "Using the $preset preset."
  skip_missing_celeba
}

skip_missing_celeba() {
  local celeba=${PROREGEN_DATA:-$HOME/.cache/proregen}/celeba
  if [[ ${datasets[*]} == *celeba* && ! -d ${celeba/#\~/$HOME} ]]; then
    skipped="Skipped CelebA: $celeba is missing. See docs/datasets.md."
    datasets=("${datasets[@]/celeba/}") && echo "$skipped"
  fi
}

# A failed capture can spoil its process, so it is tried in one of its own.
check() {
  if "$python" -m tools.check --preset "$preset" --capture >/dev/null 2>&1; then
    echo "Captured steps match eager ones."
  else
    compile=" --no-compile"
    echo "The grid takes eager steps. For the reason, run: $python -m tools.check --capture"
  fi
  experiments | "$python" -m tools.check ${PRESET:+--preset "$preset"}
}

run_part() {
  local wave lines
  [[ $(part) ]] || return 0
  for wave in 1 2; do
    lines=$(part $wave)
    [[ -z $lines ]] || tr '\n' '\0' <<<"$lines" |
      xargs -0 -n1 -P "$JOBS" bash -c 'echo "+ $2"; bash -c "$2" || echo "$2" >>"$1"' - "$failed"
  done
  "$python" -m tools.report runs || true # so that whoever stops early has figures
}

run_grid() {
  local total tool
  total=$(experiments | grep -c .)
  [[ ${JOBS:-} ]] || JOBS=$("$python" -m tools.check --preset "$preset" --find-jobs | tr -d '\r')
  echo "$total runs lie ahead, $JOBS at a time. Those that have finished are skipped."
  failed=$(mktemp) && trap 'rm -f "$failed"' EXIT
  (
    # Left alone, every job would start a thread on every core.
    ((JOBS == 1)) || export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
    each_part run_part
  )
  # The benchmark needs the machine to itself, and a narrowed grid does without it.
  if [[ -z ${DATASET:-}${FAMILY:-} ]]; then
    "$python" -m tools.bench --preset "$preset" || echo "$python -m tools.bench" >>"$failed"
  fi
  for tool in report claims; do
    "$python" -m tools.$tool runs || echo "$python -m tools.$tool runs" >>"$failed"
  done
  echo "Went through $total runs. Commands that failed: $(grep -c . "$failed"). $skipped"
  cat "$failed"
  [[ ! -s $failed ]]
}

preset="" compile="" skipped="" quoted_python=$(printf %q "$python")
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
  list | missing)
    [[ ${2:-} =~ ^[12]?$ ]] || fail "there is no wave $2. Use 1 or 2, or none for both."
    read_choices >&2 # so that standard output holds nothing but commands
    if [[ $1 == list ]]; then
      experiments "${2:-}"
    else
      experiments | "$python" -m tools.missing ${2:+--wave "$2"}
    fi
    ;;
  check | all)
    read_choices
    [[ $(experiments) ]] || exit 0
    check
    [[ ${1:-} == check ]] || run_grid
    ;;
  *) fail "unknown command $1. Use demo, test, check, list or missing, or none to run every experiment." ;;
esac
