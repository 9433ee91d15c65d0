#!/usr/bin/env bash
# Builds a wheel and runs it outside the checkout, with the dependencies of the given virtual environment.
set -euo pipefail
bin=$(cd "$1/bin" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$bin/pip" install -q --no-deps --target "$scratch/site" "$(dirname "$0")/.."
cd "$scratch"
export PYTHONPATH="$scratch/site"
"$bin/python" -c "import rollgrad, sys; sys.exit(not rollgrad.__file__.startswith('$scratch/site'))"
test -f site/rollgrad/native/arithmetic.h
"$bin/python" -m rollgrad train quickstart steps=1 data.eval=null checkpoint.every=null
test -f runs/quickstart/model/model.safetensors
"$bin/python" -m rollgrad report runs/quickstart
test -s runs/quickstart/report.html
