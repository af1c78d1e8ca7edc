"""A linear layer and its cross-entropy in one. kernels/linear_loss/chunk.h lists the steps."""
