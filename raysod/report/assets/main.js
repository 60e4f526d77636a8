const data = JSON.parse(byId("data").textContent);

for (const scale of data.viewer.scales) scale.palette = new Uint32Array(await unpack(scale.palette));
const viewer = data.viewer.slides.length ? new Viewer(data.viewer) : null;

const pictured = new Set(data.viewer.slides.map((slide) => slide.id));
const linkToSlide = (id) => pictured.has(id) && (() => viewer.visit(id));
for (const host of document.querySelectorAll("[data-table]")) {
  const name = host.dataset.table;
  new Table(host, data.tables[name], name === "slides" ? linkToSlide : undefined);
}
for (const button of document.querySelectorAll("[data-square]")) {
  const { slide, square } = button.dataset;
  button.onclick = () => viewer.visit(slide, square.split(",").map(Number));
}
