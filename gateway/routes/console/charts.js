import { h, sum } from "./ui.js";

const [HEIGHT, LEFT, TOP, BOTTOM] = [220, 52, 8, 22];

// Each series has a name, a tone and a value for each label.
export function stackedBars(title, labels, series, format, width = 720) {
  const most = roundUp(Math.max(...labels.map((_, at) => sum(series, (each) => each.values[at]))));
  const step = (width - LEFT) / labels.length;
  const y = (value) => HEIGHT - BOTTOM - (value / most) * (HEIGHT - TOP - BOTTOM);
  const grid = [0, 0.5, 1].flatMap((part) => [
    h("line", { x1: LEFT, x2: width, y1: y(part * most), y2: y(part * most) }),
    h("text", { x: LEFT - 8, y: y(part * most) + 4, "text-anchor": "end" }, format(part * most).replace(/\.00$/, "")),
  ]);
  const bars = labels.flatMap((label, at) => {
    let below = 0;
    return series.filter((each) => each.values[at]).map(({ name, tone, values }) => {
      const [bottom, top] = [y(below), y((below += values[at]))];
      const box = { x: LEFT + (at + 0.14) * step, y: top, width: 0.72 * step, height: bottom - top };
      return h(`rect.${tone}`, box, h("title", {}, `${label}, ${name}: ${format(values[at])}`));
    });
  });
  const every = Math.ceil(labels.length / 6);
  const ticks = labels.map((label, at) =>
    at % every === 0 && h("text", { x: LEFT + (at + 0.5) * step, y: HEIGHT - 5, "text-anchor": "middle" }, label));
  return [
    h("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": title }, grid, bars, ticks),
    h("div.legend", {}, series.map(({ name, tone }) => h(`span.${tone}`, {}, name))),
  ];
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((multiple) => multiple * unit >= value);
}
