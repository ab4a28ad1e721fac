"""Metrics, threshold calibration and drift detection: arrays in, numbers out."""
