"""Walking a matrix of scores in blocks of rows, with bounded memory and fused gradients."""
