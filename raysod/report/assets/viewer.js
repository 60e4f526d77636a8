// The list of slides, the controls, and what they ask the stage to show.

const WRONG = ["missed", "false alarm", "wrong"];
const TISSUE = Uint32Array.of(0, pixelOf("#3a86c0", 0.35));

function outcomeBadge({ outcome }) {
  const tone = WRONG.includes(outcome) ? "wrong" : outcome === "right" ? "right" : "";
  return outcome ? make("span", { className: `badge ${tone}` }, outcome) : null;
}

function factsOf(slide, brief) {
  const { label, predicted, score, ap, site, count, area } = slide;
  const facts = [
    !brief && label && `labelled ${label}`,
    predicted && (brief ? !slide.outcome && predicted : `called ${predicted}`),
    score != null && `score ${fixed(score, brief ? 2 : 3)}`,
    ap != null && (brief ? `AP ${fixed(ap, 2)}` : `Map AP ${fixed(ap, 3)}`),
    count && counted(count, "tiles"),
    area && `${rounded(area)} mm²`,
    !brief && site && `site ${site}`,
  ];
  return facts.filter(Boolean).join(" · ");
}

class Viewer {
  /** Each of `scales` has its `palette` unpacked. */
  constructor({ slides, scales, motifColours }) {
    Object.assign(this, { slides, scales, motifColours });
    this.stage = new Stage(byId("canvas"), this.paint.bind(this), this.probe.bind(this));
    this.fillList();
    this.wireControls();
    this.show(slides[0]);
  }

  get method() {
    return Math.max(0, byId("method").selectedIndex);
  }

  fillList() {
    const list = byId("list");
    const seen = (entries) => {
      for (const { target, boundingClientRect: box } of entries.filter((e) => e.isIntersecting)) {
        watcher.unobserve(target);
        this.paintCard(target, target.slide, [box.width, box.height]);
      }
    };
    const watcher = new IntersectionObserver(seen, { root: list, rootMargin: "300px" });
    for (const slide of this.slides) {
      const canvas = make("canvas", { slide });
      const facts = make("small", {}, factsOf(slide, true));
      const words = make("span", {}, make("b", {}, slide.id), facts, outcomeBadge(slide));
      const onclick = () => (this.scales.length ? this.show(slide) : this.visit(slide.id));
      list.append((slide.card = make("button", { onclick }, canvas, words)));
      watcher.observe(canvas);
    }
    const kindsOf = ({ outcome, predicted }) => [outcome, predicted && `called ${predicted}`];
    const kinds = [0, 1].flatMap((n) => [...new Set(this.slides.map((s) => kindsOf(s)[n]))]).filter(Boolean);
    const options = kinds.map((kind) => {
      const count = this.slides.filter((slide) => kindsOf(slide).includes(kind)).length;
      return make("option", { value: kind }, `${kind} (${count})`);
    });
    byId("kind").append(make("option", { value: "" }, `all (${this.slides.length})`), ...options);
    byId("kind").hidden = !kinds.length;
    byId("find").oninput = byId("kind").oninput = () => {
      const [matches, kind] = [matcher(byId("find").value), byId("kind").value];
      for (const slide of this.slides) {
        slide.card.hidden = !matches(slide.id) || (kind && !kindsOf(slide).includes(kind));
      }
    };
  }

  wireControls() {
    const { stage, scales } = this;
    byId("method").append(...scales.map(({ method }) => make("option", {}, method)));
    const motifs = this.motifColours.map((_, index) => `Only motif ${index + 1}`);
    byId("motif").append(...["All motifs", ...motifs].map((text) => make("option", {}, text)));
    this.motifColours.forEach((colour, index) => {
      const swatch = make("i", { className: "swatch", style: `background: ${colour}` });
      byId("motif-key").append(make("span", {}, swatch, index + 1));
    });
    const pictured = this.slides.some((slide) => slide.thumbnail);
    byId("opacity").value = pictured ? 60 : 100;
    byId("beside").checked = pictured && byId("canvas").clientWidth > 700;
    stage.layOut(byId("beside").checked ? 2 : 1);
    byId("method").oninput = byId("reset").onclick = () => this.resetThreshold();
    // One would hide the other.
    byId("show-map").oninput = () => (byId("show-sprite").checked = false);
    byId("show-sprite").oninput = ({ target }) => (byId("show-map").checked = !target.checked);
    byId("beside").oninput = ({ target }) => stage.layOut(target.checked ? 2 : 1);
    document.querySelector(".pane").oninput = () => this.update();
    byId("zoom-in").onclick = () => stage.zoom(1.5);
    byId("zoom-out").onclick = () => stage.zoom(1 / 1.5);
    byId("fit").onclick = () => {
      stage.frame(stage.box === this.tissue ? [0, 0, ...this.layers.extent] : this.tissue);
    };
    byId("previous").onclick = () => this.step(-1);
    byId("next").onclick = () => this.step(1);
    this.resetThreshold();
  }

  step(by) {
    const offered = this.slides.filter((slide) => !slide.card.hidden || slide === this.wanted);
    this.show(offered.at((offered.indexOf(this.wanted) + by) % offered.length));
  }

  /** The slider's last stop is one past the edges, where nothing is marked. */
  static stopOf({ edges, threshold }) {
    return threshold === null ? edges.length : edges.indexOf(threshold);
  }

  resetThreshold() {
    const scale = this.scales[this.method];
    if (scale) Object.assign(byId("threshold"), { max: scale.edges.length, value: Viewer.stopOf(scale) });
    this.update();
  }

  visit(id, square) {
    document.querySelector(".pane").scrollIntoView({ block: "nearest" });
    this.show(this.slides.find((slide) => slide.id === id), square);
  }

  async show(slide, square) {
    this.wanted = slide;
    const layers = slide === this.slide ? this.layers : await unpackSlide(slide);
    if (this.wanted !== slide) return;
    this.slide?.card.setAttribute("aria-current", false);
    slide.card.setAttribute("aria-current", true);
    Object.assign(this, { slide, layers, square, tissue: tissueBox(layers) });
    const { offsetTop, offsetHeight, parentElement: list } = slide.card;
    if (!slide.card.hidden) {
      const lowest = offsetTop + offsetHeight - list.clientHeight;
      list.scrollTop = Math.min(offsetTop, Math.max(list.scrollTop, lowest));
    }
    byId("name").replaceChildren(slide.id, " ", outcomeBadge(slide) ?? "");
    byId("facts").textContent = factsOf(slide, false);
    byId("show-thumbnail").disabled = !layers.thumbnail;
    byId("show-outline").disabled = byId("outline-key").hidden = !layers.outline;
    const peaks = (slide.peaks ?? []).map(({ picture, score, square }) => {
      const image = make("img", { src: picture, alt: "A tile that scores highly" });
      return make("button", { onclick: () => this.show(slide, square) }, image, rounded(score));
    });
    const title = make("small", {}, `The highest peaks of ${this.scales[0]?.method}, with their scores`);
    byId("peaks").replaceChildren(...(peaks.length ? [title, ...peaks] : []));
    const [x, y, side] = square ?? [];
    const whole = this.scales.length || !layers.thumbnail ? this.tissue : [0, 0, ...layers.extent];
    const box = square ? [x - 5 * side, y - 5 * side, x + 6 * side, y + 6 * side] : whole;
    this.stage.frame(box, [1.5 * layers.tiles.size, 2 * Math.max(...layers.extent)]);
    this.update();
  }

  update() {
    const sprite = byId("show-sprite").checked;
    byId("motif").hidden = byId("motif-key").hidden = !sprite;
    byId("map-key").hidden = byId("thresholding").hidden = sprite || !this.scales.length;
    byId("method").hidden = sprite || this.scales.length < 2;
    if (this.layers && this.scales.length) this.describeThreshold();
    this.stage.redraw();
  }

  describeThreshold() {
    const scale = this.scales[this.method];
    const { low, high, edges, stops } = scale;
    const { codes, tiles } = this.layers.maps[this.method];
    const stop = byId("threshold").valueAsNumber;
    const [off, own] = [stop === edges.length, stop === Viewer.stopOf(scale)];
    byId("low").textContent = rounded(low);
    byId("high").textContent = rounded(high);
    byId("ramp").style.background = `linear-gradient(to right, ${stops})`;
    byId("cut").hidden = off;
    byId("cut").style.left = `${Math.max(0, Math.min(1, (edges[stop] - low) / (high - low))) * 100}%`;
    byId("reset").disabled = own;
    byId("only-above").disabled = off;
    const count = codes.reduce((sum, code) => sum + (code > stop + 1), 0);
    const area = count * ((tiles.stride * this.slide.mpp) / 1000) ** 2;
    byId("marked").value = off
      ? "No threshold is set"
      : `Above ${rounded(edges[stop])}${own ? ", the model's threshold" : ""}: ` +
        `${fixed(count, 0)} of ${counted(codes.length, "tiles")}${area ? `, ${rounded(area)} mm²` : ""}`;
  }

  mapOverlay(layers, method, stop, onlyAbove) {
    if (!this.scales.length) {
      return { tiles: layers.tiles, palette: TISSUE, edge: { above: 0, colour: "#0b4580" } };
    }
    const { palette, edges } = this.scales[method];
    const hidden = onlyAbove && stop < edges.length ? stop + 2 : 0;
    const edge = { above: stop + 1, colour: "#7a2600" };
    return { ...layers.maps[method], palette: palette.slice().fill(0, 0, hidden), edge };
  }

  overlay() {
    const { layers } = this;
    if (byId("show-sprite").checked) {
      const only = byId("motif").selectedIndex;
      const pixels = this.motifColours.map((c, i) => pixelOf(c, +(!only || only === i + 1)));
      return { tiles: layers.tiles, codes: layers.sprite, palette: Uint32Array.of(0, ...pixels) };
    }
    const stop = byId("threshold").valueAsNumber;
    const shown = byId("show-map").checked;
    return shown && this.mapOverlay(layers, this.method, stop, byId("only-above").checked);
  }

  paint(context, view, pane) {
    const overlay = pane === this.stage.panes - 1 && this.overlay();
    paintSlide(context, view, this.layers, {
      thumbnail: byId("show-thumbnail").checked,
      overlay: overlay && { ...overlay, opacity: byId("opacity").value / 100 },
      outline: byId("show-outline").checked,
      square: this.square,
      weight: 1.5 * devicePixelRatio,
    });
    this.drawRuler(view.zoom / devicePixelRatio);
  }

  async paintCard(canvas, slide, size) {
    const layers = await unpackSlide(slide);
    const [width, height] = size.map((side) => Math.round(2 * side));
    const [scale] = this.scales;
    const box = scale || !layers.thumbnail ? tissueBox(layers) : [0, 0, ...layers.extent];
    const overlay = this.mapOverlay(layers, 0, scale && Viewer.stopOf(scale), false);
    const context = Object.assign(canvas, { width, height }).getContext("2d");
    paintSlide(context, viewOf(box, width, height, 0.97), layers, {
      thumbnail: true,
      overlay: { ...overlay, opacity: layers.thumbnail ? 0.6 : 1, edge: !scale && overlay.edge },
      outline: scale,
      weight: 1,
    });
  }

  drawRuler(zoom) {
    const { mpp } = this.slide;
    const most = (130 / zoom) * (mpp ?? 1);
    const decade = 10 ** Math.floor(Math.log10(most));
    const length = decade * [5, 2, 1].find((step) => step * decade <= most);
    const metric = length < 1000 ? `${rounded(length)} µm` : `${rounded(length / 1000)} mm`;
    byId("ruler").textContent = mpp ? metric : `${rounded(length)} px`;
    byId("ruler").style.width = `${(130 * length) / most}px`;
  }

  probe(point) {
    const parts = [];
    if (point) {
      const { maps, tiles, sprite } = this.layers;
      const map = maps[this.method];
      const code = map?.codes[tileAt(map.tiles, ...point)];
      if (code) {
        const [from, to] = [code - 2, code - 1].map((edge) => this.scales[this.method].edges[edge]);
        const ends = [...new Set([from, to].filter((end) => end !== undefined).map(rounded))];
        const bound = from === undefined ? "up to " : to === undefined ? "over " : "";
        parts.push(`score ${bound}${ends.join(" to ")}`);
      }
      const motif = sprite?.[tileAt(tiles, ...point)];
      if (motif) parts.push(`motif ${motif}`);
      parts.push(`x ${fixed(point[0], 0)}, y ${fixed(point[1], 0)}`);
    }
    byId("probe").value = parts.join(" · ");
  }
}
