// The ray of `baked/walking.py` and `baked/snerg.py`, sample for sample. The page defines the names in capitals.
// Textures have z along their first axis, as the arrays do.
precision highp float;
precision highp int;

uniform highp isampler3D places;
uniform highp usampler3D masks;
uniform highp sampler3D atlas0, atlas1;
uniform highp sampler2D sky;
uniform vec3 low, high, eye;
uniform mat3 axes;
uniform vec4 lens;
// Each matrix takes four inputs to four results. The first inputs are the channels, and then the harmonics.
layout(std140) uniform Network {
  mat4 first[6 * HIDDEN_QUADS], second[HIDDEN_QUADS * HIDDEN_QUADS], last[HIDDEN_QUADS];
};
out vec4 pixel;

vec4 gathered0 = vec4(0), gathered1 = vec4(0);
float light = 1.0;

float largest(vec3 v) { return max(v.x, max(v.y, v.z)); }

vec2 between(vec3 from, vec3 to, vec3 origin, vec3 inverted) {
  vec3 a = (from - origin) * inverted, b = (to - origin) * inverted;
  return vec2(largest(min(a, b)), -largest(-max(a, b)));
}

void walk(int box, vec3 origin, vec3 direction, float end) {
  vec3 texelSize = 1.0 / vec3(textureSize(atlas0, 0)), inverted = 1.0 / max(abs(direction), 1e-12);
  for (float t = 0.5; t < end && light >= CUTOFF; t += 1.0) {
    vec3 point = clamp(origin + t * direction, 0.0, float(SIDE) - 0.001);
    ivec3 voxel = ivec3(point), block = voxel >> 2, within = voxel & 3;
    int home = texelFetch(places, block.zyx + ivec3(0, 0, box * SIDE / 4), 0).r;
    vec3 inBlock = point - vec3(4 * block);
    if (home < 0) {
      vec3 toFace = mix(4.0 - inBlock, inBlock, lessThan(direction, vec3(0))) + float(-4 - 4 * home);
      t += floor(max(-largest(-toFace * inverted) - 0.01, 0.0));
      continue;
    }
    ivec3 shelved = ivec3(home, home >> 10, home >> 20) & 1023;
    uvec2 mask = texelFetch(masks, shelved, 0).rg;
    if (((within.x < 2 ? mask.x : mask.y) >> ((within.x & 1) * 16 + within.y * 4 + within.z) & 1u) == 0u) continue;
    vec3 texel = (vec3(5 * shelved) + inBlock.zyx + 0.5) * texelSize;
    vec4 values = textureLod(atlas1, texel, 0.0);
    float weight = light * (1.0 - exp(-DENSEST * pow(max(values.a, 1e-3), 8.0)));
    gathered0 += weight * textureLod(atlas0, texel, 0.0);
    gathered1 += weight * vec4(values.rgb, 1);
    light -= weight;
  }
}

void throughBoxes(vec3 direction) {
  vec3 inverted = 1.0 / mix(vec3(1e-12), direction, greaterThan(abs(direction), vec3(1e-12)));
  vec2 span = between(low, high, eye, inverted);
  vec3 origin = eye + max(span.x, 0.0) * direction;
  float t = 0.0, extent = span.y - max(span.x, 0.0);
  int box = clamp(int(floor(log2(max(largest(abs(origin)), 0.5)))) + 1, 0, BOXES - 1);
  for (bool inwards = true; t < extent && box < BOXES && light >= CUTOFF; box += inwards ? -1 : 1) {
    vec3 radius = vec3(1 << box);
    vec2 inner = between(-0.5 * radius, 0.5 * radius, origin, inverted);
    inwards = inwards && box > 0 && max(inner.x, t) < inner.y;
    float end = clamp(inwards ? inner.x : between(-radius, radius, origin, inverted).y, t, extent);
    float voxel = 2.0 * radius.x / float(SIDE);
    walk(box, (origin + t * direction + radius) / voxel, direction, (end - t) / voxel);
    t = end;
  }
}

vec3 skyColour(vec3 direction) {
  vec3 point = direction / dot(abs(direction), vec3(1));
  vec2 place = point.z < 0.0 ? (1.0 - abs(point.yx)) * mix(vec2(1), vec2(-1), lessThan(point.xy, vec2(0))) : point.xy;
  vec2 size = vec2(textureSize(sky, 0));
  return textureLod(sky, ((0.5 * place + 0.5) * (size - 1.0) + 0.5) / size, 0.0).rgb;
}

vec3 viewDependence(vec3 direction) {
  float x = direction.x, y = direction.y, z = direction.z, xx = x * x, yy = y * y, zz = z * z;
  vec4 inputs[6] = vec4[](
    gathered0,
    gathered1,
    vec4(0.28209479, -0.48860251 * y, 0.48860251 * z, -0.48860251 * x),
    vec4(1.09254843 * x * y, -1.09254843 * y * z, 0.31539157 * (3.0 * zz - 1.0), -1.09254843 * x * z),
    vec4(0.54627422 * (xx - yy), -0.59004359 * y * (3.0 * xx - yy), 2.89061144 * x * y * z, -0.45704580 * y * (5.0 * zz - 1.0)),
    vec4(0.37317633 * z * (5.0 * zz - 3.0), -0.45704580 * x * (5.0 * zz - 1.0), 1.44530572 * z * (xx - yy), -0.59004359 * x * (xx - 3.0 * yy))
  );
  vec4 hidden[HIDDEN_QUADS], logits = vec4(0);
  for (int result = 0; result < HIDDEN_QUADS; result++) {
    vec4 sum = vec4(0);
    for (int source = 0; source < 6; source++) sum += first[6 * result + source] * inputs[source];
    hidden[result] = max(sum, 0.0);
  }
  for (int result = 0; result < HIDDEN_QUADS; result++) {
    vec4 sum = vec4(0);
    for (int source = 0; source < HIDDEN_QUADS; source++) sum += second[HIDDEN_QUADS * result + source] * hidden[source];
    logits += last[result] * max(sum, 0.0);
  }
  return 1.0 / (1.0 + exp(-logits.rgb)) - 0.5;
}

void main() {
  vec3 direction = normalize(axes * vec3((gl_FragCoord.xy - lens.zw) / lens.xy, 1));
  throughBoxes(direction);
  if (light < CUTOFF) {
    gathered0 /= 1.0 - light;
    gathered1 /= 1.0 - light;
    light = 0.0;
  } else if (HAS_SKY) {
    gathered0.rgb += light * skyColour(direction);
    light = 0.0;
  }
  vec3 colour = gathered0.rgb;
  if (gathered1.a > 0.0) colour += gathered1.a * viewDependence(direction);
  pixel = vec4(clamp(colour, 0.0, 1.0 - light) + light, 1);
}
