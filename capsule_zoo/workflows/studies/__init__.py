"""Experiments with a fixed protocol, each of which ends in a table for a paper."""
