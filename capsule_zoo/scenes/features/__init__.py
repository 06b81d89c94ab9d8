"""From a cube to the patches that a network reads."""
