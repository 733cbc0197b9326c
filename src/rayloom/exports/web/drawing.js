// One triangle covers the canvas, and the fragment shader walks each pixel's ray.

const VERTEX_SHADER = `#version 300 es
void main() { gl_Position = vec4(gl_VertexID == 1 ? 3.0 : -1.0, gl_VertexID == 2 ? 3.0 : -1.0, 0.0, 1.0); }`;

function linkProgram(gl, fragmentShader) {
  const program = gl.createProgram();
  for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, fragmentShader]]) {
    const shader = gl.createShader(kind);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    if (!gl.getShaderParameter(shader, gl.COMPILE_STATUS)) throw new Error(gl.getShaderInfoLog(shader));
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  if (!gl.getProgramParameter(program, gl.LINK_STATUS)) throw new Error(gl.getProgramInfoLog(program));
  gl.useProgram(program);
  return program;
}

function upload(gl, program, { side, boxes, skySide }, { shelf, places, masks, atlas, sky, weights }) {
  const across = side / 4, edge = 5 * shelf, bytes = [gl.RGBA8, gl.RGBA, gl.UNSIGNED_BYTE, gl.LINEAR];
  const textures = {
    places: [places, [across, across, boxes * across], gl.R32I, gl.RED_INTEGER, gl.INT, gl.NEAREST],
    masks: [masks, [shelf, shelf, shelf], gl.RG32UI, gl.RG_INTEGER, gl.UNSIGNED_INT, gl.NEAREST],
    atlas0: [atlas[0], [edge, edge, edge], ...bytes],
    atlas1: [atlas[1], [edge, edge, edge], ...bytes],
    sky: [skySide ? sky : new Uint8Array(3), [skySide || 1, skySide || 1], gl.RGB8, gl.RGB, gl.UNSIGNED_BYTE, gl.LINEAR],
  };
  gl.pixelStorei(gl.UNPACK_ALIGNMENT, 1);
  Object.entries(textures).forEach(([name, [data, size, stored, format, type, filter]], unit) => {
    const target = size.length === 3 ? gl.TEXTURE_3D : gl.TEXTURE_2D;
    gl.activeTexture(gl.TEXTURE0 + unit);
    gl.bindTexture(target, gl.createTexture());
    for (const option of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER]) gl.texParameteri(target, option, filter);
    gl[`texImage${size.length}D`](target, 0, stored, ...size, 0, format, type, data);
    gl.uniform1i(gl.getUniformLocation(program, name), unit);
  });
  gl.bindBufferBase(gl.UNIFORM_BUFFER, 0, gl.createBuffer());
  gl.bufferData(gl.UNIFORM_BUFFER, weights, gl.STATIC_DRAW);
  if (gl.getError()) throw new Error("the scene is too large for this device's graphics");
}

// Returns a function that draws a view: `axes` (right, down and forward, end to end) and `eye` in normalised space,
// and `width`, `height`, `fx`, `fy`, `cx` and `cy` in pixels.
function painter(canvas, fragmentShader, description, data) {
  const gl = canvas.getContext("webgl2", { alpha: false, antialias: false, depth: false, powerPreference: "high-performance" });
  if (!gl) throw new Error("this browser has no WebGL2");
  const program = linkProgram(gl, fragmentShader), at = (name) => gl.getUniformLocation(program, name);
  upload(gl, program, description, data);
  gl.uniform3fv(at("low"), description.low);
  gl.uniform3fv(at("high"), description.high);
  return ({ axes, eye, width, height, fx, fy, cx, cy }) => {
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    gl.viewport(0, 0, width, height);
    gl.uniformMatrix3fv(at("axes"), false, axes);
    gl.uniform3fv(at("eye"), eye);
    gl.uniform4f(at("lens"), fx, -fy, cx, height - cy);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  };
}
