"""Errors, hashing, logging, and the constants and types that all packages share."""
