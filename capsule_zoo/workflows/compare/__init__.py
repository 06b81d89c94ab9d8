"""``compare``: variants over several seeds, on the same splits."""
