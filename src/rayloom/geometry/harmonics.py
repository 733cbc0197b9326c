"""Real spherical harmonics, in the order and with the signs of svox and Gaussian splatting."""

from rayloom.compute.language import Vector, function, section, spread, vector

HARMONICS, COLOUR_COEFFICIENTS = 16, 27
CONSTANT_HARMONIC = 0.28209479


@function
def harmonics(direction: Vector) -> Vector:
    """The 16 functions of degrees 0 to 3, at a unit direction."""
    x, y, z = direction.x, direction.y, direction.z
    xx, yy, zz = x * x, y * y, z * z
    degrees_0_1 = vector(CONSTANT_HARMONIC, -0.48860251 * y, 0.48860251 * z, -0.48860251 * x)
    degree_2 = vector(x * y, y * z, 3.0 * zz - 1.0, x * z, xx - yy)
    degree_2 *= vector(1.09254843, -1.09254843, 0.31539157, -1.09254843, 0.54627422)
    degree_3 = vector(y, x * y, y, z, x, z, x)
    degree_3 *= vector(3.0 * xx - yy, z, 5.0 * zz - 1.0, 5.0 * zz - 3.0, 5.0 * zz - 1.0, xx - yy, xx - 3.0 * yy)
    degree_3 *= vector(-0.59004359, 2.89061144, -0.45704580, 0.37317633, -0.45704580, 1.44530572, -0.59004359)
    return vector(degrees_0_1, degree_2, degree_3)


@function
def colour_basis(direction: Vector) -> Vector:
    """Harmonics 1 to 8, each once for red, green and blue."""
    first = section(harmonics(direction), 1, 8)
    return spread(first, vector(first, first, first))


@function
def sum_by_channel(terms: Vector) -> Vector:
    """Of eight colours."""
    terms12 = section(terms, 0, 12) + section(terms, 12, 12)
    terms6 = section(terms12, 0, 6) + section(terms12, 6, 6)
    return section(terms6, 0, 3) + section(terms6, 3, 3)


@function
def eightfold(colour: Vector) -> Vector:
    fourfold = vector(colour, colour, colour, colour)
    return vector(fourfold, fourfold)


@function
def harmonic_sum(coefficients: Vector, direction: Vector) -> Vector:
    """A colour of degree 2, from the first COLOUR_COEFFICIENTS lanes: those of harmonics 1 to 8, and then of 0."""
    changing = sum_by_channel(section(coefficients, 0, 24) * colour_basis(direction))
    return changing + CONSTANT_HARMONIC * section(coefficients, 24, 3)


@function
def harmonic_sum_backward(d_sum: Vector, direction: Vector) -> Vector:
    return vector(eightfold(d_sum) * colour_basis(direction), CONSTANT_HARMONIC * d_sum)
