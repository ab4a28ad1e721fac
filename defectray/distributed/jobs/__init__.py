"""The Ray jobs behind the commands."""
