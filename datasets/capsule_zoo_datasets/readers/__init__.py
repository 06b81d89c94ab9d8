"""One module for each file format, named in the entry points of ``capsule_zoo.reader``."""
