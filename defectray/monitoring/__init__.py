"""Alerts and metrics of a scheduled run."""
