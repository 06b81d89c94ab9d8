"""From files to cubes."""
