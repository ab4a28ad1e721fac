"""Labeled datasets: reading, validation, near-duplicate detection and splits."""
