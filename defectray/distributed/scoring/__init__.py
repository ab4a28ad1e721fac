"""The Ray Data stages of batch inference."""
