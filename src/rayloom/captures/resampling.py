"""Pictures through lenses that no `Camera` describes, redrawn through the nearest one with COLMAP's camera code."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rayloom.geometry.cameras import Camera

_BILINEAR = Image.Resampling.BILINEAR
_FIT_NODES = 33
_MAP_NODES = 257  # along each side; the two lenses differ little and smoothly, so pixels in between are interpolated
_WIDEST_PERSPECTIVE = np.radians(65)  # from the axis; beyond it, no short polynomial follows the tangent
_ROUND_TRIP = 0.01  # pixels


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
        (left, right, across), (top, bottom, down) = self._neighbours(camera)

        def interpolated(plane: NDArray[Any]) -> NDArray[np.float32]:
            upper = plane[top, left] * (1 - across) + plane[top, right] * across
            lower = plane[bottom, left] * (1 - across) + plane[bottom, right] * across
            return upper * (1 - down) + lower * down

        alpha = rgba[..., 3].astype(np.float32)
        coverage, result = interpolated(alpha), np.empty_like(rgba)
        for channel in range(3):
            result[..., channel] = np.rint(interpolated(rgba[..., channel] * alpha) / np.maximum(coverage, 1e-6))
        result[..., 3] = np.rint(coverage)
        return result

    def resample_mask(self, kept: NDArray[np.bool_], camera: Camera) -> NDArray[np.bool_]:
        """Keeps the pixels that lie in the source, and draw on none that is ignored."""
        (left, right, _), (top, bottom, _) = self._neighbours(camera)
        return self._inside(camera) & kept[top, left] & kept[top, right] & kept[bottom, left] & kept[bottom, right]

    def resample_depth(self, depth: NDArray[np.float32], camera: Camera) -> NDArray[np.float32]:
        (left, right, across), (top, bottom, down) = self._neighbours(camera)
        nearest = depth[np.where(down < 0.5, top, bottom), np.where(across < 0.5, left, right)]
        return np.where(self._inside(camera), nearest, np.float32("nan"))

    def _colmap(self) -> Any:
        import pycolmap

        return pycolmap.Camera(model=self.model, width=self.width, height=self.height, params=self.parameters)

    def _positions(self, camera: Camera) -> list[NDArray[np.float32]]:
        """The source's x and y, in the camera's pixels, at each pixel's centre."""
        size = camera.width, camera.height
        box = (0.5, 0.5, _MAP_NODES - 0.5, _MAP_NODES - 0.5)  # the outer nodes lie on the picture's edges
        return [
            np.asarray(
                Image.fromarray(nodes * np.float32(side)).transform(size, Image.Transform.EXTENT, box, _BILINEAR)
            )
            for nodes, side in zip(_map_nodes(self), size, strict=True)
        ]

    def _inside(self, camera: Camera) -> NDArray[np.bool_]:
        x, y = self._positions(camera)
        return (x >= 0) & (x <= camera.width) & (y >= 0) & (y <= camera.height)

    def _neighbours(self, camera: Camera) -> list[tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float32]]]:
        """For x and for y: the source pixels on either side of each position, and the second one's weight."""
        axes = []
        for position, side in zip(self._positions(camera), (camera.width, camera.height), strict=True):
            weight, before = np.modf(np.nan_to_num(position - 0.5).clip(0, side - 1))
            axes.append((before.astype(np.int32), np.minimum(before + 1, side - 1).astype(np.int32), weight))
        return axes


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
