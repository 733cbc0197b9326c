// Draws only after a change: with as many pixels as keep it smooth, and with all of them once the camera rests.

const FRAME_MS = 40, REST_MS = 200, LEAST_SCALE = 0.15, MOST_PIXELS = 4e6;
const HELP = "Drag to turn. Scroll or pinch to zoom. Right-drag or use two fingers to move. Double-click to go back.";

function refresher(canvas, paint, orbit) {
  let scale = 0.5, waiting = false, stale = false, rest;
  const draw = (share) => {
    const full = Math.min(devicePixelRatio, Math.sqrt(MOST_PIXELS / (canvas.clientWidth * canvas.clientHeight)));
    paint(orbit.view(...[canvas.clientWidth, canvas.clientHeight].map((side) => Math.max(1, Math.round(side * full * share)))));
  };
  const frame = (began) => {
    stale = false;
    draw(scale);
    requestAnimationFrame((now) => {
      if (now - began > FRAME_MS) scale = Math.max(scale * Math.max(Math.sqrt(FRAME_MS / (now - began)), 0.5), LEAST_SCALE);
      else if (now - began < FRAME_MS / 2) scale = Math.min(1.1 * scale, 1);
      waiting = stale;
      if (stale) frame(now);
      else rest = setTimeout(draw, REST_MS, 1);
    });
  };
  return () => {
    clearTimeout(rest);
    stale = true;
    if (!waiting) requestAnimationFrame(frame);
    waiting = true;
  };
}

// A camera as `rayloom.Camera` has it, in the capture's coordinates.
function viewOf({ centre, radius }, { pose, ...lens }) {
  const axes = [0, 1, 2].flatMap((column) => [0, 1, 2].map((row) => pose[row][column]));
  return { axes, eye: centre.map((middle, row) => (pose[row][3] - middle) / radius), ...lens };
}

async function start(canvas, status) {
  const description = JSON.parse(document.getElementById("description").textContent);
  const paint = painter(canvas, FRAGMENT_SHADER, description, await unpack(description));
  const orbit = new Orbit(description.stage, description.start), refresh = refresher(canvas, paint, orbit);
  canvas.addEventListener("webglcontextlost", () => {
    status.textContent = "The browser took its graphics back. Reload the page.";
  });
  steer(canvas, orbit, refresh);
  canvas.addEventListener("pointerdown", () => { status.textContent = ""; }, { once: true });
  status.textContent = HELP;
  refresh();
  return {
    picture(camera) {
      paint(viewOf(description, camera));
      const picture = canvas.toDataURL();
      refresh();
      return picture;
    },
  };
}

const statusLine = document.querySelector("p");
window.rayloom = start(document.querySelector("canvas"), statusLine);
window.rayloom.catch((error) => {
  statusLine.textContent = `This scene cannot be shown: ${error.message}.`;
});
