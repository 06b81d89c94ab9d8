from support.reading import cube, labels, read  # noqa: F401
