"""The architectures of the five papers."""
