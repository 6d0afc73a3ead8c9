"""Stage 3: the smallest eigenpairs of a graph's Laplacian."""
