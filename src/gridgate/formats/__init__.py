"""Converts jobs and templates to and from Microsoft HPC Pack's XML files."""
