"""Dividing labelled pixels into training, validation and test sets."""
