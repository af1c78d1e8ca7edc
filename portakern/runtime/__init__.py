"""Builds a kernel for wherever its tensors are, keeps the binary, and launches it. It knows no op."""
