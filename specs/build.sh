#!/bin/sh
# Rebuilds bug.ptx and fixed.ptx of each CUDA example. Needs nvcc.
set -eu
cd "$(dirname "$0")"
for source in */kernel.cu; do
  (
    cd "${source%/*}"
    nvcc -ptx -lineinfo -O3 -arch=sm_90a -DBUG kernel.cu -o bug.ptx
    nvcc -ptx -lineinfo -O3 -arch=sm_90a kernel.cu -o fixed.ptx
    # Source paths become relative to the PTX, so that reports can quote the source in any checkout.
    sed -i -E -e 's|"[^"]*/kernel\.cu"|"kernel.cu"|' -e 's|"[^"]*/ptx\.cuh"|"../ptx.cuh"|' \
      -e 's|"/[^"]*/|"cuda/|' bug.ptx fixed.ptx
  )
done
