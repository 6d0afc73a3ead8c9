"""The backend that runs every primitive as a kernel of our own."""

from spectral_gpu.backends.cuda.blocks import BlockPrimitives
from spectral_gpu.backends.cuda.forces import ForcePrimitives
from spectral_gpu.backends.cuda.graphs import GraphPrimitives
from spectral_gpu.backends.cuda.neighbors import NeighborPrimitives


class CudaBackend(NeighborPrimitives, GraphPrimitives, BlockPrimitives, ForcePrimitives):
    """The primitives on one NVIDIA GPU. The parameters are those of ``CudaDevice``."""

    exact_pairs = 1e9  # on an H100, 20,000 rows take 8 ms exactly and 18 ms through an index
