"""Reserved class labels."""

GOOD = "good"
UNKNOWN = "unknown"  # a defect that matches no training class
