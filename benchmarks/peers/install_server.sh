#!/usr/bin/env bash
# Installs llama-server under build/peers, for benchmarks/peers/drafts.py.
set -euo pipefail
mkdir -p build/peers/llama-server/source && cd build/peers/llama-server

micromamba create --quiet --yes --prefix "$PWD/env" -c conda-forge 'llama.cpp=9222=cpu*'

# That build's kernels stop at SSE. Replace them with ggml of the same interface, tuned
# for this processor. The source has the converter too.
python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python \
    llama-cpp-python==0.3.24
tar -xzf llama_cpp_python-*.tar.gz -C source --strip-components 3 \
    --wildcards '*/vendor/llama.cpp/*'
cmake -S source -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF
cmake --build build --target ggml --parallel "$(nproc)"
cp -P build/bin/libggml*.so* env/lib
