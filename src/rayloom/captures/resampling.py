"""Pictures through lenses that no `Camera` describes, redrawn through the nearest one with COLMAP's camera code."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rayloom.geometry.cameras import Camera

_BAND_ROWS = 32
_FIT_NODES = 33
_MAP_NODES = 257  # along each side; the two lenses differ little and smoothly, so pixels in between are interpolated
_WIDEST_PERSPECTIVE = np.radians(65)  # from the axis; beyond it, no short polynomial follows the tangent
_ROUND_TRIP = 0.01  # pixels


class _Between(NamedTuple):
    """Along one axis: the source's pixels on either side of each position, and the second one's weight."""

    before: NDArray[np.intp]
    after: NDArray[np.intp]
    weight: NDArray[np.float32]

    @property
    def nearest(self) -> NDArray[np.intp]:
        return np.where(self.weight < 0.5, self.before, self.after)


@dataclass(frozen=True)
class SourceLens:
    """One of COLMAP's models, with two terms that only other programs have.

    Attributes:
        skew: pixels that a point moves right for each focal length that it lies below the centre.
        r8: a fourth coefficient of the radial polynomial, where OpenCV's k4 divides.
    """

    model: str
    width: int
    height: int
    parameters: tuple[float, ...]
    skew: float = 0.0
    r8: float = 0.0

    def project(self, rays: NDArray[np.float64]) -> NDArray[np.float64]:
        """(rays, 3) in the camera's axes to (rays, 2) pixels; NaN where the lens does not see them."""
        colmap = self._colmap()
        pixels: NDArray[np.float64] = colmap.img_from_cam(rays)
        focal = np.array([colmap.focal_length_x, colmap.focal_length_y])
        if self.r8:
            plane = rays[:, :2] / rays[:, 2:]
            pixels += focal * self.r8 * plane * np.square(plane).sum(1, keepdims=True) ** 4
        pixels[:, 0] += self.skew * (pixels[:, 1] - colmap.principal_point_y) / focal[1]
        return pixels

    def nearest_camera(self) -> Camera | None:
        """The radially distorted camera that moves the pixels least; None if the coefficients make no lens."""
        return _nearest_camera(self)

    def resample_image(self, rgba: NDArray[np.uint8], camera: Camera) -> NDArray[np.uint8]:
        """Bilinear, on premultiplied colour. As in the other methods, the source has the camera's size already."""
        result = np.empty_like(rgba)
        for rows, _, x, y in self._bands(camera):
            total = np.zeros(result[rows].shape, np.float32)
            for row, down in ((y.before, 1 - y.weight), (y.after, y.weight)):
                for column, across in ((x.before, 1 - x.weight), (x.after, x.weight)):
                    corner = rgba[row, column]
                    coverage = down * across * corner[..., 3]
                    total[..., :3] += corner[..., :3] * coverage[..., None]
                    total[..., 3] += coverage
            total[..., :3] /= np.maximum(total[..., 3:], 1e-6)
            result[rows] = np.rint(total)
        return result

    def resample_mask(self, kept: NDArray[np.bool_], camera: Camera) -> NDArray[np.bool_]:
        """Keeps the pixels that lie in the source, and draw on none that is ignored."""
        result = np.empty_like(kept)
        for rows, inside, x, y in self._bands(camera):
            corners = [kept[row, column] for row in (y.before, y.after) for column in (x.before, x.after)]
            result[rows] = inside & np.all(corners, 0)
        return result

    def resample_depth(self, depth: NDArray[np.float32], camera: Camera) -> NDArray[np.float32]:
        result = np.empty_like(depth)
        for rows, inside, x, y in self._bands(camera):
            result[rows] = np.where(inside, depth[y.nearest, x.nearest], np.nan)
        return result

    def _colmap(self) -> Any:
        import pycolmap

        return pycolmap.Camera(model=self.model, width=self.width, height=self.height, params=self.parameters)

    def _bands(self, camera: Camera) -> Iterator[tuple[slice, NDArray[np.bool_], _Between, _Between]]:
        """For a few of the camera's rows at a time: which pixels lie in the source, and where along x and y."""
        size = width, height = camera.width, camera.height
        box = (0.5, 0.5, _MAP_NODES - 0.5, _MAP_NODES - 0.5)  # the outer nodes lie on the picture's edges
        across, down = (
            np.asarray(Image.fromarray(nodes).transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR))
            for nodes in _map_nodes(self)
        )
        for start in range(0, height, _BAND_ROWS):
            rows = slice(start, start + _BAND_ROWS)
            x, y = across[rows], down[rows]
            yield rows, (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1), _between(x, width), _between(y, height)


def _between(position: NDArray[np.float32], pixels: int) -> _Between:
    weight, before = np.modf(np.nan_to_num(position * pixels - 0.5).clip(0, pixels - 1))
    return _Between(before.astype(np.intp), np.minimum(before + 1, pixels - 1).astype(np.intp), weight)


def _grid_rays(colmap: Any, nodes: int) -> NDArray[np.float64]:
    """(nodes², 3) rays through a grid from corner to corner; NaN where the model folds, as fisheyes do at 90°."""
    x, y = np.meshgrid(np.linspace(0, colmap.width, nodes), np.linspace(0, colmap.height, nodes))
    pixels = np.stack([x.ravel(), y.ravel()], 1)
    rays = colmap.cam_ray_from_img(pixels)
    returns = np.abs(colmap.img_from_cam(rays) - pixels).max(1, keepdims=True) < _ROUND_TRIP
    return np.where(returns, rays, np.nan)


@lru_cache(maxsize=64)
@np.errstate(all="ignore")
def _nearest_camera(source: SourceLens) -> Camera | None:
    colmap = source._colmap()
    fx, fy, cx, cy = colmap.focal_length_x, colmap.focal_length_y, colmap.principal_point_x, colmap.principal_point_y
    rays = _grid_rays(colmap, _FIT_NODES)
    seen = np.hypot(*((source.project(rays) - (cx, cy)) / (fx, fy)).T)
    usable = np.isfinite(seen)
    if usable.sum() < _FIT_NODES:
        return None
    angle, seen = np.arccos(rays[usable, 2].clip(-1, 1)), seen[usable]
    fisheye = colmap.is_perspective_fisheye() or angle.max() > _WIDEST_PERSPECTIVE
    radius = angle if fisheye else np.tan(angle)
    for terms in (4, 3, 2, 1):  # the longest polynomial that still rises a little beyond the picture
        powers = 2 * np.arange(terms) + 1
        fit = np.linalg.lstsq(radius[:, None] ** powers, seen)[0]
        if (np.linspace(0, 1.1 * radius.max())[:, None] ** (powers - 1) @ (fit * powers) > 0.1 * abs(fit[0])).all():
            scale, (k1, k2, k3) = float(fit[0]), np.pad(fit[1:] / fit[0], (0, 4 - terms)).tolist()
            intrinsics = source.width, source.height, fx * scale, fy * scale, cx, cy
            return Camera(np.eye(4), *intrinsics, (k1, k2, k3, 0.0, 0.0), "fisheye" if fisheye else "perspective")
    return None


@lru_cache(maxsize=64)
@np.errstate(all="ignore")
def _map_nodes(source: SourceLens) -> NDArray[np.float32]:
    """(2, nodes, nodes): where a grid over the nearest camera's picture lies in the source, from 0 to 1."""
    camera = source.nearest_camera()
    assert camera is not None
    pinhole, (k1, k2, k3, *_) = (camera.fx, camera.fy, camera.cx, camera.cy), camera.distortion
    if camera.lens == "fisheye":
        plain = SourceLens("OPENCV_FISHEYE", source.width, source.height, (*pinhole, k1, k2, k3, 0))
    else:
        plain = SourceLens("FULL_OPENCV", source.width, source.height, (*pinhole, k1, k2, 0, 0, k3, 0, 0, 0))
    positions = source.project(_grid_rays(plain._colmap(), _MAP_NODES)) / (source.width, source.height)
    return np.ascontiguousarray(positions.T.reshape(2, _MAP_NODES, _MAP_NODES), np.float32)
