"""Scenes and images behind one interface."""
