"""Stage 4: from eigenvectors and the graph to labels."""
