"""Real spherical harmonics, in the order and with the signs of svox and Gaussian splatting."""

from rayloom.compute.language import Vector, function, vector

HARMONICS = 16


@function
def harmonics(direction: Vector) -> Vector:
    """The 16 functions of degrees 0 to 3, at a unit direction."""
    x, y, z = direction.x, direction.y, direction.z
    xx, yy, zz = x * x, y * y, z * z
    degrees_0_1 = vector(0.28209479, -0.48860251 * y, 0.48860251 * z, -0.48860251 * x)
    degree_2 = vector(x * y, y * z, 3.0 * zz - 1.0, x * z, xx - yy)
    degree_2 *= vector(1.09254843, -1.09254843, 0.31539157, -1.09254843, 0.54627422)
    degree_3 = vector(y, x * y, y, z, x, z, x)
    degree_3 *= vector(3.0 * xx - yy, z, 5.0 * zz - 1.0, 5.0 * zz - 3.0, 5.0 * zz - 1.0, xx - yy, xx - 3.0 * yy)
    degree_3 *= vector(-0.59004359, 2.89061144, -0.45704580, 0.37317633, -0.45704580, 1.44530572, -0.59004359)
    return vector(degrees_0_1, degree_2, degree_3)
