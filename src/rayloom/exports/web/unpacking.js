// From the page's compressed sections to textures. `exports/page.py` says what each section holds.

async function section(name) {
  const parts = [...document.querySelectorAll(`script[data-section="${name}"]`)].map((element) => {
    const text = atob(element.textContent);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    element.remove();
    return bytes;
  });
  const stream = new Blob(parts).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function channel(number, step) {
  const values = await section(`channel${number}`);
  for (let at = 0, level = 0; at < values.length; at++) {
    level = (level + values[at]) & 255;
    values[at] = Math.min(level * step, 255);
  }
  return values;
}

// For each place of a block: where it is in the atlas, as three numbers of ten bits; or minus the distance to one.
function numberBlocks(clearance, shelf) {
  const places = new Int32Array(clearance.length);
  for (let place = 0, block = 0; place < places.length; place++) {
    if (clearance[place]) {
      places[place] = -clearance[place];
    } else {
      places[place] = (Math.floor(block / shelf / shelf) << 20) | (Math.floor(block / shelf) % shelf << 10) | block % shelf;
      block++;
    }
  }
  return places;
}

// A corner on a block's low face also belongs to the block before, and the box's last layer is repeated.
function homesAlongAxis(side) {
  return Array.from({ length: side }, (_, corner) => {
    const homes = [[corner >> 2, corner & 3]];
    if (corner > 0 && corner % 4 === 0) homes.push([(corner >> 2) - 1, 4]);
    if (corner === side - 1) homes.push([corner >> 2, 4]);
    return homes.map(([block, slot]) => ({ block, slot }));
  });
}

function fillAtlas({ side, boxes }, places, shelf, cornerBlocks, cornerMasks, channels) {
  const across = side / 4, edge = 5 * shelf, homes = homesAlongAxis(side);
  const atlas = [new Uint32Array(edge ** 3), new Uint32Array(edge ** 3)];
  const word = (first, row) =>
    channels[first][row] | (channels[first + 1][row] << 8) | (channels[first + 2][row] << 16) | (channels[first + 3][row] << 24);
  for (let place = 0, block = 0, row = 0; place < boxes * across ** 3; place++) {
    if (!((cornerBlocks[place >> 3] << (place & 7)) & 128)) continue;
    const [box, x, y, z] = [3, 2, 1, 0].map((power) => Math.floor(place / across ** power) % (power < 3 ? across : boxes));
    for (let bit = 0; bit < 64; bit++) {
      if (!((cornerMasks[8 * block + (bit >> 3)] >> (bit & 7)) & 1)) continue;
      const first = word(0, row), second = word(4, row++);
      for (const i of homes[4 * x + (bit >> 4)]) {
        for (const j of homes[4 * y + ((bit >> 2) & 3)]) {
          for (const k of homes[4 * z + (bit & 3)]) {
            const home = places[((box * across + i.block) * across + j.block) * across + k.block];
            if (home < 0) continue;
            const texel = ((5 * (home >> 20) + i.slot) * edge + 5 * ((home >> 10) & 1023) + j.slot) * edge + 5 * (home & 1023) + k.slot;
            atlas[0][texel] = first;
            atlas[1][texel] = second;
          }
        }
      }
    }
    block++;
  }
  return atlas.map((words) => new Uint8Array(words.buffer));
}

async function unpack(description) {
  const shelf = Math.ceil(Math.cbrt(description.blocks));
  const places = numberBlocks(await section("clearance"), shelf);
  const masks = new Uint32Array(2 * shelf ** 3);
  masks.set(new Uint32Array((await section("masks")).buffer));
  const channels = await Promise.all(description.steps.map((step, number) => channel(number, step)));
  const atlas = fillAtlas(description, places, shelf, await section("cornerBlocks"), await section("cornerMasks"), channels);
  return { shelf, places, masks, atlas, sky: await section("sky"), weights: await section("weights") };
}
