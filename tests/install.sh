#!/usr/bin/env bash
# Installs the committed tree from its folder as the tutorial does, from a wheel and from a git URL, into a new
# environment outside the checkout, and rehearses with each. Takes several minutes and 3 GB.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export NEMORUN_HOME=$scratch/nemo_run

"${PYTHON:-python3}" -m venv env
git clone --quiet "$checkout" clone
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./clone
for source in ./clone wheels/*.whl "git+file://$checkout"; do
    env/bin/pip uninstall --quiet --yes nemo-overlap 2> /dev/null
    env/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$source"
    env/bin/nemo-overlap rehearse llama3_70b_perf > log 2>&1 || { cat log; exit 1; }
    echo "$source: $(grep -o 'step 20/20 .*' log)"
    grep -q 'Rehearsal finished' log
done
