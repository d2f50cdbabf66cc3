"""The library functions behind the commands. They print nothing to standard output."""
