"""The stored model artifact, and the single path from image bytes to a decision."""
