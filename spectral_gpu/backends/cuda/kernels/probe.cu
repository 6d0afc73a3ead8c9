// The smallest proof that a kernel compiles and runs.

#include "common.cuh"

KERNEL probe(int* out) { out[threadIdx.x] = threadIdx.x; }
