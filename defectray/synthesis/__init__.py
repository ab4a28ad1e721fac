"""Synthesis of defective images and synthetic negatives from real training images."""
