#!/bin/sh
# Builds the CPU kernels into the source tree, then tests and times every level that this machine
# has. It needs no network: only a compiler, cmake, ninja, nanobind, torch and pytest.
set -eu
cd "$(dirname "$0")/../.."
python=$(command -v "${PYTHON:-python3}")
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"

cmake -S . -B build/levels -G Ninja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$python" \
    -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$PWD/src/sapwood/kernels/cpu"
cmake --build build/levels
levels=$("$python" -c "from sapwood.kernels.cpu._native import levels; print(*levels())")
echo "Levels: $levels"

status=0
(cd tests/kernels/cpu && "$python" -m pytest -q --tb=short \
    test_ops.py test_attention.py test_sampling.py test_threads.py) || status=$?
"$python" benchmarks/cpu/ops.py --levels ${levels#portable } "$@"
exit $status
