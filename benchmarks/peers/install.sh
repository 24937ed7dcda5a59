#!/usr/bin/env bash
# Builds each peer in an environment of its own, under build/peers.
set -euo pipefail
mkdir -p build/peers && cd build/peers

# From source, so that it is tuned for this processor. The source has the converter too.
python3 -m venv llama.cpp
llama.cpp/bin/pip download --quiet --no-deps --no-binary llama-cpp-python \
    llama-cpp-python==0.3.38
mkdir -p llama.cpp/source
tar -xzf llama_cpp_python-*.tar.gz -C llama.cpp/source --strip-components 1
CMAKE_ARGS="-DGGML_NATIVE=ON -DGGML_CUDA=OFF -DLLAVA_BUILD=OFF" \
    llama.cpp/bin/pip install --quiet ./llama.cpp/source psutil

python3 -m venv openvino
openvino/bin/pip install --quiet openvino-genai psutil
openvino/bin/pip uninstall --quiet --yes openvino-telemetry
