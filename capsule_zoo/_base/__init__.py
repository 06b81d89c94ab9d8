"""Errors, notices, progress, files and memory limits: what every layer uses."""
