"""Assembling parts into a network."""
