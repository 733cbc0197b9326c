// A level camera that turns about a pivot, by mouse, touch or keys.

const STEEPEST = 1.52, TURN_PER_SCREEN = 3.2, ZOOM_PER_PIXEL = 0.0015, KEY_PIXELS = 24;
const NEAREST = 0.02, FARTHEST = 200;

const combine = (vectors, weights) => [0, 1, 2].map((axis) => vectors.reduce((sum, v, k) => sum + weights[k] * v[axis], 0));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

class Orbit {
  // `start` is on a stage whose z is up, and `stage` has that stage's axes in normalised space.
  constructor(stage, start) {
    Object.assign(this, { stage, start });
    this.reset();
  }

  reset() {
    const ahead = combine([this.start.pivot, this.start.eye], [1, -1]);
    this.pivot = this.start.pivot;
    this.distance = Math.hypot(...ahead);
    this.heading = Math.atan2(ahead[1], ahead[0]);
    this.pitch = Math.asin(ahead[2] / this.distance);
  }

  get axes() {
    const level = [Math.cos(this.heading), Math.sin(this.heading), 0], up = [0, 0, 1];
    const cos = Math.cos(this.pitch), sin = Math.sin(this.pitch);
    return [[level[1], -level[0], 0], combine([level, up], [sin, -cos]), combine([level, up], [cos, sin])];
  }

  // Moves are shares of the window's shorter side.
  turn(x, y) {
    this.heading -= TURN_PER_SCREEN * x;
    this.pitch = clamp(this.pitch - TURN_PER_SCREEN * y, -STEEPEST, STEEPEST);
  }

  pan(x, y) {
    const reach = 2 * this.distance * Math.tan(this.start.fov / 2), [right, down] = this.axes;
    this.pivot = combine([this.pivot, right, down], [1, -reach * x, -reach * y]);
  }

  zoom(factor) {
    this.distance = clamp(this.distance * factor, NEAREST, FARTHEST);
  }

  view(width, height) {
    const axes = this.axes, focal = Math.min(width, height) / (2 * Math.tan(this.start.fov / 2));
    const eye = combine(this.stage, combine([this.pivot, axes[2]], [1, -this.distance]));
    return { axes: axes.flatMap((axis) => combine(this.stage, axis)), eye, width, height, fx: focal, fy: focal, cx: width / 2, cy: height / 2 };
  }
}

function steer(canvas, orbit, changed) {
  const pointers = new Map();
  const shares = (x, y) => [x, y].map((pixels) => pixels / Math.min(canvas.clientWidth, canvas.clientHeight));
  const on = (target, name, handle) =>
    target.addEventListener(name, (event) => {
      if (handle(event) === false) return;
      event.preventDefault();
      changed();
    }, { passive: false });

  canvas.addEventListener("contextmenu", (event) => event.preventDefault());
  canvas.addEventListener("pointerdown", (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  });
  for (const name of ["pointerup", "pointercancel"]) canvas.addEventListener(name, (event) => pointers.delete(event.pointerId));
  on(canvas, "pointermove", (event) => {
    const last = pointers.get(event.pointerId), other = [...pointers.values()].find((each) => each !== last);
    if (!last) return false;
    pointers.set(event.pointerId, event);
    const [x, y] = shares(event.clientX - last.clientX, event.clientY - last.clientY);
    if (other) {
      const gap = (from) => Math.hypot(from.clientX - other.clientX, from.clientY - other.clientY) + 1;
      orbit.zoom(gap(last) / gap(event));
      orbit.pan(x / 2, y / 2);
    } else if (event.buttons > 1 || event.shiftKey) {
      orbit.pan(x, y);
    } else {
      orbit.turn(x, y);
    }
  });
  on(canvas, "wheel", (event) => orbit.zoom(Math.exp(ZOOM_PER_PIXEL * event.deltaY * (event.deltaMode ? 30 : 1))));
  on(canvas, "dblclick", () => orbit.reset());
  on(window, "keydown", (event) => {
    const arrow = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    const factor = { "+": 0.9, "=": 0.9, "-": 1 / 0.9 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(arrow || factor)) return false;
    if (factor) orbit.zoom(factor);
    else orbit[event.shiftKey ? "pan" : "turn"](...shares(...arrow.map((way) => KEY_PIXELS * way)));
  });
  on(window, "resize", () => {});
}
