// Unpacks what viewer.py packed, and paints it.
// A view is {left, top, zoom}: the level-0 point at the canvas's corner, and canvas pixels to a
// level-0 pixel. Every layer goes through it, so none can drift from another.

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

/** x and y by turns. */
async function unpackPoints(text) {
  const points = new Int32Array(await unpack(text));
  for (let i = 2; i < points.length; i++) points[i] += points[i - 2];
  return points;
}

async function unpackTiles({ size, stride, corners }) {
  const points = await unpackPoints(corners);
  return { size, stride, points, count: points.length / 2 };
}

async function unpackSlide(slide) {
  const tiles = await unpackTiles(slide.tiles);
  const layers = { extent: slide.extent, tiles, maps: [] };
  for (const map of slide.maps) {
    const codes = new Uint8Array(await unpack(map.codes));
    layers.maps.push({ codes, tiles: map.tiles ? await unpackTiles(map.tiles) : tiles });
  }
  if (slide.sprite) layers.sprite = new Uint8Array(await unpack(slide.sprite));
  if (slide.outline) {
    layers.outline = { ...slide.outline, points: await unpackPoints(slide.outline.points) };
  }
  if (slide.thumbnail) {
    layers.thumbnail = new Image();
    await new Promise((onload) => Object.assign(layers.thumbnail, { onload, src: slide.thumbnail }));
  }
  return layers;
}

/** Left, top, right and bottom of the tiles and the annotation. */
function tissueBox({ tiles, outline }) {
  const box = [Infinity, Infinity, -Infinity, -Infinity];
  for (const { points, size = 0 } of outline ? [tiles, outline] : [tiles]) {
    points.forEach((value, i) => {
      box[i % 2] = Math.min(box[i % 2], value);
      box[2 + (i % 2)] = Math.max(box[2 + (i % 2)], value + size);
    });
  }
  return box;
}

function viewOf([left, top, right, bottom], width, height, filled) {
  const zoom = filled * Math.min(width / (right - left), height / (bottom - top));
  return { zoom, left: (left + right - width / zoom) / 2, top: (top + bottom - height / zoom) / 2 };
}

/** The index of the tile under a level-0 point, or -1. */
function tileAt({ points, size, count }, x, y) {
  for (let tile = 0; tile < count; tile++) {
    const [across, down] = [x - points[2 * tile], y - points[2 * tile + 1]];
    if (across >= 0 && across < size && down >= 0 && down < size) return tile;
  }
  return -1;
}

/** "#rrggbb" and an alpha, as the bytes of one pixel of an ImageData. */
function pixelOf(colour, alpha = 1) {
  const channels = [1, 3, 5].map((start) => parseInt(colour.slice(start, start + 2), 16));
  return new Uint32Array(Uint8Array.of(...channels, 255 * alpha).buffer)[0];
}

/** A code for each pixel. Where tiles share one the highest shows, so no lesion can vanish. */
function rasterise({ points, size, count }, codes, { left, top, zoom }, width, height) {
  const raster = new Uint8Array(width * height);
  for (let tile = 0; tile < count; tile++) {
    const x = points[2 * tile] - left;
    const y = points[2 * tile + 1] - top;
    const x0 = Math.round(x * zoom);
    const y0 = Math.round(y * zoom);
    const x1 = Math.min(width, Math.max(x0 + 1, Math.round((x + size) * zoom)));
    const y1 = Math.min(height, Math.max(y0 + 1, Math.round((y + size) * zoom)));
    const code = codes ? codes[tile] : 1;
    for (let row = Math.max(0, y0); row < y1 && x1 > 0; row++) {
      for (let at = row * width + Math.max(0, x0); at < row * width + x1; at++) {
        if (raster[at] < code) raster[at] = code;
      }
    }
  }
  return raster;
}

const scratch = document.createElement("canvas");

/**
 * `palette` has a pixel for each code. Regions whose codes are above `edge.above` get a line of
 * `edge.colour`, which lies inside them.
 */
function paintTiles(context, view, { tiles, codes, palette, opacity = 1, edge }) {
  const { width, height } = context.canvas;
  const raster = rasterise(tiles, codes, view, width, height);
  const faded = palette.slice();
  new Uint8Array(faded.buffer).forEach((value, i, bytes) => {
    if (i % 4 === 3) bytes[i] = Math.round(value * opacity);
  });
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let at = 0; at < raster.length; at++) pixels[at] = faded[raster[at]];
  if (edge) {
    const { above } = edge;
    const colour = pixelOf(edge.colour, Math.min(1, 5 * opacity));
    const reach = tiles.size * view.zoom > 12 ? Math.round(1.5 * devicePixelRatio) : 1;
    const below = reach * width;
    for (let row = reach; row < height - reach; row++) {
      for (let at = row * width + reach; at < (row + 1) * width - reach; at++) {
        if (raster[at] <= above) continue;
        const sides = Math.min(raster[at - reach], raster[at + reach]);
        if (Math.min(sides, raster[at - below], raster[at + below]) <= above) pixels[at] = colour;
      }
    }
  }
  Object.assign(scratch, { width, height }).getContext("2d").putImageData(image, 0, 0);
  context.drawImage(scratch, 0, 0);
}

function paintOutline(context, { left, top, zoom }, { points, lengths }, weight) {
  const path = new Path2D();
  let at = 0;
  for (const length of lengths) {
    for (let point = 0; point < length; point++, at += 2) {
      path[point ? "lineTo" : "moveTo"]((points[at] - left) * zoom, (points[at + 1] - top) * zoom);
    }
  }
  // Black on white shows on any stain and any map, whatever colours the reader can see.
  Object.assign(context, { lineJoin: "round", strokeStyle: "#fff", lineWidth: 2 * weight });
  context.setLineDash([]);
  context.stroke(path);
  Object.assign(context, { strokeStyle: "#000", lineWidth: weight });
  context.setLineDash([4 * weight, 1.5 * weight]);
  context.stroke(path);
}

const BARE_TISSUE = Uint32Array.of(0, pixelOf("#d9d5de"));

/** `overlay` is for `paintTiles`; `square` is a tile to point at. */
function paintSlide(context, view, layers, { thumbnail, overlay, outline, square, weight }) {
  const { left, top, zoom } = view;
  const place = (x, y, width, height) => [(x - left) * zoom, (y - top) * zoom, width * zoom, height * zoom];
  const glass = place(0, 0, ...layers.extent);
  context.fillStyle = layers.thumbnail ? "#eceef1" : "#fff";
  context.fillRect(0, 0, context.canvas.width, context.canvas.height);
  context.fillStyle = "#fff";
  context.fillRect(...glass);
  if (thumbnail && layers.thumbnail) {
    context.imageSmoothingQuality = "high";
    context.drawImage(layers.thumbnail, ...glass);
  } else {
    paintTiles(context, view, { tiles: layers.tiles, palette: BARE_TISSUE });
  }
  if (overlay) paintTiles(context, view, overlay);
  if (outline && layers.outline) paintOutline(context, view, layers.outline, weight);
  if (square) {
    const [[x, y, side], clear] = [place(...square, square[2]), 5 * weight];
    context.setLineDash([]);
    for (const [strokeStyle, lineWidth] of [["#fff", 4 * weight], ["#0b5c9c", 2 * weight]]) {
      Object.assign(context, { strokeStyle, lineWidth });
      context.strokeRect(x - clear, y - clear, side + 2 * clear, side + 2 * clear);
    }
  }
}
