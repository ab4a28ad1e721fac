"""Archive file selection, partitioning and listing."""
