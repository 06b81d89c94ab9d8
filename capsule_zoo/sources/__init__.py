"""From ``--data`` to a scene or a set of images, whether it names a file or a data set."""
