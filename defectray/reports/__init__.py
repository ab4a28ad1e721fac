"""HTML reports. Each is a single file that opens offline."""
