"""Holding another scene against the one that a model was trained on."""
