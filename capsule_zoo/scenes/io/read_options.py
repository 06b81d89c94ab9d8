"""What a user can say about how a scene's files are to be read."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Settles what a file leaves open. Most files need none of it.

    Args:
        labels: A label file, which takes the place of any labels in the scene's own file.
        cube_key: The variable that holds the cube.
        labels_key: The variable, table column or polygon property that holds the classes.
        axes: The order of the cube's axes in the file, such as ``bands,rows,cols``.
        drop_bands: Bands to leave out, counted from 1 or in nm: ``1-4,103,1340-1445nm``.
        index_base: What a label table calls the first row and column: 0 or 1.
        labels_crs: The coordinate system of labelled points or polygons, such as ``EPSG:4326``,
            or ``scene`` for the scene's own.
    """

    labels: str | None = None
    cube_key: str | None = None
    labels_key: str | None = None
    axes: str | None = None
    drop_bands: str | None = None
    index_base: int | None = None
    labels_crs: str | None = None
