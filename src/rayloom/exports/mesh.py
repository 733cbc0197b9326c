"""A coloured surface in the capture's coordinates."""

import io
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]


class Texture(NamedTuple):
    """A picture, and where the faces lie in it. Seams do not split the mesh's own vertices.

    Attributes:
        image: (height, width, 3) sRGB.
        uv: (places, 2) from 0 to 1, rightwards and downwards from the picture's top left corner.
        faces: (faces, 3) the row of `uv` for each corner of each face.
    """

    image: NDArray[np.uint8]
    uv: Floats
    faces: Indices

    def png(self) -> bytes:
        Image.fromarray(self.image).save(encoded := io.BytesIO(), "PNG", compress_level=3)
        return encoded.getvalue()


@dataclass(frozen=True, eq=False)
class Mesh:
    """Without faces, it is a point cloud.

    Attributes:
        vertices: (vertices, 3) in the capture's coordinates and units.
        faces: (faces, 3) anticlockwise as seen from outside.
        normals: (vertices, 3) unit vectors that point outwards.
        colours: (vertices, 3) sRGB.
    """

    vertices: NDArray[np.float64]
    faces: Indices
    normals: Floats
    colours: NDArray[np.uint8]
    texture: Texture | None = None

    def points(self) -> "Mesh":
        """Its vertices, as a point cloud."""
        return replace(self, faces=self.faces[:0], texture=None)
