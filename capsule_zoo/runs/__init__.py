"""A run: what was asked, its data, its classifier, and its folder."""
