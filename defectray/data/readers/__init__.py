"""One reader per label format, and the file matching that they share."""
