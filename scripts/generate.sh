#!/bin/sh
# Writes the Python code for protos/ under the directory given, with the tools of the given
# environment. They are the oldest that we support, since generated code refuses an older runtime.
set -eu
tools=$1
out=$2
mkdir -p "$out"
PATH="$tools/bin:$PATH" "$tools/bin/python" -m grpc_tools.protoc -I protos \
    --python_out="$out" --mypy_out=quiet:"$out" protos/nearkin/v1/*.proto
