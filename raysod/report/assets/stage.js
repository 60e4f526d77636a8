// The canvas that pans and zooms. It shows one pane, or two that move together.

const ARROWS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const GUTTER = 4;

class Stage {
  /** `paint(context, view, pane)` draws a pane; `hover(point)` gets a level-0 point, or null. */
  constructor(canvas, paint, hover) {
    Object.assign(this, { canvas, paint, panes: 1, pane: make("canvas"), view: null });
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.grip = this.locate(event, false);
    };
    canvas.onpointerup = canvas.onpointercancel = () => (this.grip = null);
    canvas.onpointermove = (event) => {
      if (!this.view) return;
      if (this.grip) {
        const [from, to] = [this.grip, this.locate(event, false)];
        this.grip = to;
        this.pan(to[0] - from[0], to[1] - from[1]);
      }
      const [[x, y], { left, top, zoom }] = [this.locate(event), this.view];
      hover([left + x / zoom, top + y / zoom]);
    };
    canvas.onpointerleave = () => hover(null);
    canvas.ondblclick = (event) => this.zoom(event.shiftKey ? 0.5 : 2, this.locate(event));
    canvas.onwheel = (event) => {
      // Until the canvas is clicked, the wheel goes on scrolling the page.
      if (document.activeElement !== canvas && !event.ctrlKey) return;
      event.preventDefault();
      this.zoom(Math.exp(-Math.max(-60, Math.min(60, event.deltaY)) / 250), this.locate(event));
    };
    canvas.onkeydown = (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.key in ARROWS) this.pan(...ARROWS[event.key].map((step) => 60 * step));
      else if (["+", "=", "-"].includes(event.key)) this.zoom(event.key === "-" ? 1 / 1.5 : 1.5);
      else return;
      event.preventDefault();
    };
    new ResizeObserver(() => this.layOut(this.panes)).observe(canvas);
  }

  /** Where the pointer is, in device pixels from the corner of its pane or else of the canvas. */
  locate({ offsetX, offsetY }, inPane = true) {
    const x = offsetX * devicePixelRatio;
    return [inPane ? x % (this.pane.width + GUTTER) : x, offsetY * devicePixelRatio];
  }

  layOut(panes) {
    const { canvas, pane } = this;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) =>
      Math.max(2 * GUTTER, Math.round(side * devicePixelRatio)),
    );
    this.panes = panes;
    Object.assign(canvas, { width, height });
    Object.assign(pane, { height, width: Math.floor((width - GUTTER * (panes - 1)) / panes) });
    if (this.view) this.frame(this.box, this.limits, this.filled);
  }

  /** `limits` are the narrowest and the widest stretch of level 0 that zooming may show. */
  frame(box, limits = this.limits, filled = 0.94) {
    const view = viewOf(box, this.pane.width, this.pane.height, filled);
    Object.assign(this, { box, limits, filled, view });
    this.redraw();
  }

  pan(across, down) {
    const { left, top, zoom } = this.view;
    this.move({ zoom, left: left - across / zoom, top: top - down / zoom });
  }

  zoom(factor, [x, y] = [this.pane.width / 2, this.pane.height / 2]) {
    const { left, top, zoom: old } = this.view;
    const [most, least] = this.limits.map((stretch) => this.pane.height / stretch);
    const zoom = Math.max(Math.min(least, old), Math.min(Math.max(most, old), old * factor));
    this.move({ zoom, left: left + x / old - x / zoom, top: top + y / old - y / zoom });
  }

  move(view) {
    const { left, top, zoom } = (this.view = view);
    this.box = [left, top, left + this.pane.width / zoom, top + this.pane.height / zoom];
    this.filled = 1;
    this.redraw();
  }

  redraw() {
    if (this.due || !this.view) return;
    this.due = requestAnimationFrame(() => {
      this.due = null;
      for (let number = 0; number < this.panes; number++) {
        this.paint(this.pane.getContext("2d"), this.view, number);
        this.canvas.getContext("2d").drawImage(this.pane, number * (this.pane.width + GUTTER), 0);
      }
    });
  }
}
