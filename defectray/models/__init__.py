"""Model architectures: forward passes only."""
