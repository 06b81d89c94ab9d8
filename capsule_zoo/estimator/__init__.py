"""Capsule networks for scikit-learn."""
