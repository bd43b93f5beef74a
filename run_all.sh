#!/usr/bin/env bash
# bash run_all.sh demo    train naive and ProReGen on the bundled digits, and draw them side by side
# bash run_all.sh test    run the tests; further arguments go to pytest
# bash run_all.sh         run every experiment; a rerun skips finished runs and resumes the rest
# bash run_all.sh list    print those experiments, one complete command a line
#
# PRESET=small or PRESET=paper overrides the choice of preset, and PYTHON the python that makes .venv.
set -euo pipefail
cd "$(dirname "$0")"
python=.venv/bin/python
# Or glibc hands a step's memory back to the system, and the next step has to fault it in again.
export MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=1000000000

fail() {
  echo "error: $*" >&2
  exit 1
}

# The copy of pyproject.toml is made last, so an install that was cut short is done again.
set_up() {
  cmp -s pyproject.toml .venv/installed.toml && return
  local base=${PYTHON:-python3}
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "$base is not Python 3.10 or later. Name one that is, as in PYTHON=python3.12."
  echo "Installing PyTorch and the rest into .venv, once. It takes a few minutes."
  "$base" -m venv .venv || fail "$base could not make .venv. On Debian, install python3-venv."
  $python -m pip install --quiet --editable '.[test]' ||
    fail "the install failed. Check the network and the free disk space, and repeat the command."
  cp pyproject.toml .venv/installed.toml
}

choose_preset() {
  local found=(small "no CUDA device")
  if $python -c 'import torch; raise SystemExit(not torch.cuda.is_available())'; then
    found=(paper "a CUDA device")
  fi
  preset=${PRESET:-${found[0]}}
  [[ $preset =~ ^(demo|small|paper)$ ]] || fail "PRESET is $preset. Use demo, small or paper."
  echo "Found ${found[1]}. Using the $preset preset."
}

# ProReGen and its baselines, for one family ($1) with the flags that follow.
with_naive() {
  echo "$python $1.py ${*:2}"
  echo "$python baselines.py --method naive --model $*"
}

with_baselines() {
  with_naive "$@"
  echo "$python baselines.py --method reweight --model $*"
}

experiments() {
  local cmnist="--dataset cmnist --preset $preset" mnistcorr="--dataset mnistcorr --preset $preset"
  for family in gan vae ddpm; do
    with_baselines $family "$cmnist --corr 0.99 --seed 0"
  done
  # These two build on runs above: stage II without the injections, and naive with guidance.
  local same="$cmnist --corr 0.99 --seed 0" run="ddpm-cmnist-0.99-$preset-seed0"
  echo "$python ddpm.py $same --no-inject --stage1 runs/proregen-$run"
  echo "$python baselines.py --method naive --model ddpm $same --guidance 2 --stage1 runs/naive-$run"

  for seed in 0 1 2; do # Table 1
    echo "$python gan.py $cmnist --corr 0.95 --seed $seed --features inception"
  done
  # The ablations. Those that change only the heads take their stage I from a run above.
  same="$cmnist --corr 0.95 --seed 0" run="proregen-gan-cmnist-0.95-$preset-seed0"
  [[ $preset == paper ]] || run+=-features=inception # a folder is named after what its preset lacks
  for ablation in "--m-error 0.5" "--m-error 0.8" "--head-blocks 1" --additive; do
    echo "$python gan.py $same $ablation --stage1 runs/$run"
  done
  for ablation in --single-stage --swap; do
    echo "$python gan.py $same $ablation"
  done

  for family in gan vae; do
    with_naive $family "$mnistcorr --corr 0.99 --seed 0"
  done
  echo "$python baselines.py --method causalgan $mnistcorr --corr 0.99 --seed 0"
  for dataset in cmnist mnistcorr; do # causal-cHVAE before its fine-tuning, and then after it
    same="--method chvae --dataset $dataset --preset $preset --corr 0.99 --seed 0"
    echo "$python baselines.py $same --steps2 0"
    echo "$python baselines.py $same --stage1 runs/chvae-vae-$dataset-0.99-$preset-seed0-steps2=0"
  done

  with_naive gan "--dataset ccifar --preset $preset --corr 0.8 --seed 0"
  with_naive ddpm "--dataset ccifar --preset $preset --corr 0.99 --seed 0"

  echo "$python -m tools.bench --preset $preset" # Tables 11 and 13
}

case ${1:-all} in
  demo)
    set_up
    $python gan.py --preset demo --corr 0.95
    $python baselines.py --method naive --model gan --preset demo --corr 0.95
    $python -m tools.compare runs/{naive,proregen}-gan-cmnist-0.95-demo-seed0 --out runs/demo.png
    ;;
  test)
    set_up
    $python -m pytest "${@:2}"
    ;;
  list)
    { set_up; choose_preset; } >&2 # so that standard output holds nothing but commands
    experiments
    ;;
  all)
    set_up
    choose_preset
    experiments | bash -ex
    ;;
  *) fail "unknown command $1. Use demo, test or list, or none to run every experiment." ;;
esac
