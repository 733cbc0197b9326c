import dataclasses

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rayloom.compute.kernels import kernel
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rays import camera_rays
from rayloom.geometry.space import Space, to_unit_cube

CAMERA = Camera.looking_at((3, -2, 1), (0, 0.2, 0), width=40, height=30, focal=45)


def project(camera, directions):
    """OpenCV's camera model."""
    x, y, z = (directions.double().cpu().numpy() @ camera.pose[:3, :3]).T
    u, v, (k1, k2, k3, p1, p2) = x / z, y / z, camera.distortion
    r2 = u * u + v * v
    gain = 1 + k1 * r2 + k2 * r2**2 + k3 * r2**3
    u, v = gain * u + 2 * p1 * u * v + p2 * (r2 + 2 * u * u), gain * v + 2 * p2 * u * v + p1 * (r2 + 2 * v * v)
    return np.stack([camera.fx * u + camera.cx, camera.fy * v + camera.cy], 1)


@given(st.floats(-0.25, 0.3), st.floats(-0.08, 0.08), st.floats(-0.01, 0.01), st.floats(-0.01, 0.01))
def test_rays_project_back_to_their_pixel_centres(k1, k2, p1, p2):
    camera = dataclasses.replace(CAMERA, fy=48.0, cx=21.0, distortion=(k1, k2, 0.01, p1, p2))
    rays = camera_rays(camera)
    np.testing.assert_allclose(
        project(camera, rays.direction), np.mgrid[:30, :40][::-1].reshape(2, -1).T + 0.5, atol=1e-3
    )
    torch.testing.assert_close(rays.direction.norm(dim=1), torch.ones(1200))


def test_the_footprint_is_the_angle_between_central_pixels(device):
    rays, centre = camera_rays(CAMERA, device), 15 * 40 + 20
    gap = (rays.direction[centre] - rays.direction[centre - 1]).norm()
    torch.testing.assert_close(rays.footprint[centre], gap, rtol=1e-2, atol=0)


def test_map_coordinates_are_recentred_before_they_lose_digits():
    pose = CAMERA.pose.copy()
    pose[:3, 3] += [4e6 + 0.123, 5e6, 0]
    rays = camera_rays(dataclasses.replace(CAMERA, pose=pose), space=Space((4e6, 5e6, 0), 2.0))
    torch.testing.assert_close(rays.origin[0], torch.tensor([3.123, -2, 1]) / 2)


def test_contraction_keeps_the_inner_box_and_fits_all_of_space(device):
    @kernel
    def contract(index, points):
        points[index] = to_unit_cube(points[index], False)

    points = torch.tensor([[0.5, -1, 0], [2, 1, 0], [0, 0, -1e6]], device=device)
    contract(3, points)
    torch.testing.assert_close(points.cpu(), torch.tensor([[0.625, 0.25, 0.5], [0.875, 0.6875, 0.5], [0.5, 0.5, 0]]))
