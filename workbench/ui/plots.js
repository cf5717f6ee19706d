// Draws a run's plots as SVG, from the parts that plots.py puts into the widget's state.

// Okabe and Ito's colours, with grey for their black. Each kind of layer also has its own marker.
const STYLES = [
  ["#0072b2", "m-2.8 0a2.8 2.8 0 1 0 5.6 0a2.8 2.8 0 1 0-5.6 0"],
  ["#e69f00", "m-2.5-2.5h5v5h-5z"],
  ["#009e73", "m0-3.5 3.5 3.5-3.5 3.5-3.5-3.5z"],
  ["#cc79a7", "m0-3.5 3.5 6h-7z"],
  ["#56b4e9", "m0 3.5 3.5-6h-7z"],
  ["#d55e00", "m-2.5-3.5 6 3.5-6 3.5z"],
  ["#b8ab1e", "m-1-3.5h2v2.5h2.5v2h-2.5v2.5h-2v-2.5h-2.5v-2h2.5z"],
  ["#8c8c8c", "m2.5-3.5-6 3.5 6 3.5z"],
];
const [BLUE, ORANGE, RED, GREY] = ["#0072b2", "#e69f00", "#d55e00", "#8c8c8c"];
const MARGIN = { left: 48, right: 10, top: 6, bottom: 17 };

const escape = (text) => String(text).replace(/[&<>"']/g, (letter) => `&#${letter.charCodeAt(0)};`);
const digits = (value, count = 3) => String(Number(value.toPrecision(count)));
const percent = (value) => `${digits(100 * value)}%`;
const gigabytes = (value) => `${digits(value / 1e9)} GB`;
const most = (values, least = 0) => values.reduce((a, b) => (b > a ? b : a), least);

/** The events of one series of parts. */
class Events {
  memory = [];
  phases = [];
  points = [];
  layers = new Map();
  layerReports = 0;
  facts = {};
  count = 0;

  constructor(series) {
    this.series = series;
  }

  add(part) {
    for (const name of ["memory", "phases", "points"]) for (const row of part[name]) this[name].push(row);
    for (const [name, block, error, sparsity] of part.layers) this.layers.set(name, { name, block, error, sparsity });
    this.layerReports += part.layers.length;
    this.facts = part.facts;
    this.count += 1;
  }

  /** Layers by the last word of their names, which joins all experts. The last style takes what is left. */
  kinds() {
    const kinds = new Map();
    for (const layer of this.layers.values()) {
      const word = layer.name.replace(/(\.\d+)+$/, "").split(".").pop();
      const kind = kinds.has(word) || kinds.size < STYLES.length - 1 ? word : "other";
      if (!kinds.has(kind)) kinds.set(kind, []);
      kinds.get(kind).push(layer);
    }
    return [...kinds].map(([name, layers], index) => ({ name, layers, style: STYLES[index] }));
  }
}

// Each of the next three functions describes a chart: its ranges, and its series of [x, y, name] rows.

function memoryChart({ memory, phases, facts }) {
  const end = Math.max(memory.at(-1)?.[0] ?? 0, phases.at(-1)?.[0] ?? 0, 1);
  const level = (bytes) => (bytes ? [[0, bytes], [end, bytes]] : []);
  const series = [
    { name: "RAM", colour: BLUE, isFilled: true, rows: memory.map(([x, ram]) => [x, ram]) },
    { name: "GPU", colour: ORANGE, rows: memory.filter((row) => row[2] !== null).map(([x, , gpu]) => [x, gpu]) },
    { name: "RAM forecast", colour: GREY, isDashed: true, rows: level(facts.planned?.peak_bytes) },
    { name: "GPU forecast", colour: ORANGE, isDashed: true, rows: level(facts.planned?.peak_device_bytes) },
    { name: "Peak RAM (no samples were kept)", colour: BLUE, rows: level(memory.length ? 0 : facts.peak) },
  ].filter(({ rows }) => rows.length);
  const top = 1.25 * most(series.map(({ rows }) => most(rows.map((row) => row[1]))));
  const [unit, word] = end > 7200 ? [3600, "h"] : end > 300 ? [60, "min"] : [1, "s"];
  const time = (seconds) => `${digits(seconds / unit)} ${word}`;
  const axes = { x: [0, end], y: [0, top || 1e9], unit, xText: memory.length ? time : () => "", yText: gigabytes };
  const tip = ([x, y], name) => `${name}: ${gigabytes(y)}${memory.length ? ` at ${time(x)}` : ""}`;
  return { title: "Memory", hasKey: true, series, marks: phases, tip, ...axes };
}

/** Layers outside the blocks are drawn after the last block. */
function layerChart(title, field, events, kinds) {
  const layers = [...events.layers.values()];
  const blocks = events.facts.planned?.blocks ?? 1 + most(layers.map(({ block }) => block));
  const series = kinds.map(({ name, layers, style: [colour, marker] }) => {
    const rows = layers.map((layer) => [layer.block ?? blocks, layer[field], layer.name]);
    return { name, colour, marker, rows: rows.filter((row) => row[1] !== null) };
  });
  const last = layers.some(({ block }) => block === null) ? blocks : blocks - 1;
  const top = most(layers.map((layer) => layer[field]));
  const axes = { x: [-0.8, last + 0.8], y: [0, 1.1 * top || 0.1], isCounted: true, xText: String, yText: percent };
  return { title, aside: "by block", series, tip: ([, y, name]) => `${name}: ${percent(y)}`, ...axes };
}

/** Several trainings follow one another. Each begins with a measurement at step 0. */
function trainingChart(title, column, colour, { points }) {
  const series = [];
  let [earlier, last] = [0, 0];
  for (const point of points) {
    if (!series.length || point[0] === 0) {
      earlier += last;
      series.push({ name: title, colour, marker: column > 1 && STYLES[0][1], isJoined: true, rows: [] });
    }
    last = point[0];
    if (point[column] !== null) series.at(-1).rows.push([earlier + last, point[column]]);
  }
  const values = series.flatMap(({ rows }) => rows.map((row) => row[1]));
  const [low, high] = values.length ? [-most(values.map((x) => -x), -Infinity), most(values, -Infinity)] : [0, 1];
  const room = 0.1 * (high - low || Math.abs(high) || 1);
  const axes = { x: [0, earlier + last || 1], y: [low - room, high + room], isCounted: true, xText: String };
  const tip = ([x, y]) => `${digits(y, 4)} at step ${x}`;
  return { title, aside: "by step", series, tip, yText: (y) => digits(y, 4), ...axes };
}

function ticks([low, high], count, unit = 1, isCounted = false) {
  const rough = Math.max((high - low) / unit / Math.max(count, 1), isCounted ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = unit * power * [1, 2, 5, 10].find((digit) => digit * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step + 0);
}

/** A path through the least and the greatest row of each column of pixels, so that no peak is lost. */
function line(places) {
  const columns = new Map();
  for (const [x, y] of places) {
    const column = columns.get(Math.round(x));
    if (!column) columns.set(Math.round(x), { x, low: y, high: y });
    else Object.assign(column, { low: Math.max(column.low, y), high: Math.min(column.high, y) });
  }
  const corners = [...columns.values()].map(({ x, low, high }) => `${x} ${low}${low === high ? "" : `V${high}`}`);
  return corners.length ? `M${corners.join("L")}` : "";
}

/** One chart, with its tooltip and its zoom. */
class Figure {
  constructor(name, onSelect) {
    this.element = document.createElement("figure");
    this.element.dataset.plot = name;
    this.element.innerHTML = '<figcaption></figcaption><div><svg role="img"></svg></div><output hidden></output><u hidden></u>';
    [this.caption, this.frame, this.tooltip, this.box] = this.element.children;
    this.svg = this.frame.firstChild;

    let start = null;
    const isDrag = ([x, y]) => start && Math.abs(x - start[0]) > 6 && Math.abs(y - start[1]) > 6;
    const on = (type, react) =>
      this.frame.addEventListener(type, (event) => {
        const { left, top } = this.frame.getBoundingClientRect();
        if (this.chart) react([event.clientX - left, event.clientY - top], event);
      });
    on("pointerdown", (place, event) => {
      if (event.button) return;
      start = place;
      this.frame.setPointerCapture(event.pointerId);
    });
    on("pointermove", (place) => (isDrag(place) ? this.showBox(start, place) : this.showTooltip(place)));
    on("pointerleave", () => (this.tooltip.hidden = true));
    on("pointerup", (place) => {
      const layer = start && this.nearest(place)?.row[2];
      if (isDrag(place)) this.zoomTo(start, place);
      else if (layer) onSelect(layer);
      [start, this.box.hidden] = [null, true];
    });
    on("dblclick", () => this.zoomTo());
  }

  /** It does nothing unless `version` or the figure's size has changed. */
  update(version, describe, selected) {
    const size = [this.frame.clientWidth, this.frame.clientHeight];
    if (!size[0] || this.version === (version = JSON.stringify([version, size, selected]))) return;
    Object.assign(this, { version, size, selected, chart: describe() });
    this.draw();
  }

  get ranges() {
    return this.zoom ?? [this.chart.x, this.chart.y];
  }

  get edges() {
    return [[MARGIN.left, this.size[0] - MARGIN.right], [this.size[1] - MARGIN.bottom, MARGIN.top]];
  }

  place(row) {
    const { ranges, edges } = this;
    return ranges.map(([low, high], axis) => {
      const [from, to] = edges[axis];
      return Math.round(10 * (from + ((row[axis] - low) / (high - low)) * (to - from))) / 10;
    });
  }

  draw() {
    const { title, aside, hasKey, series, marks = [], unit, isCounted, xText, yText } = this.chart;
    const [[left, right], [bottom, top]] = this.edges;
    const text = (x, y, anchor, words) => `<text x="${x}" y="${y}" text-anchor="${anchor}">${escape(words)}</text>`;
    let [axes, data] = ["", ""];
    for (const value of ticks(this.ranges[1], (bottom - top) / 22)) {
      const [, y] = this.place([0, value]);
      axes += `<path class="wb-rule" d="M${left} ${y}H${right}"/>${text(left - 5, y + 3.5, "end", yText(value))}`;
    }
    for (const value of ticks(this.ranges[0], (right - left) / 45, unit, isCounted)) {
      const [x] = this.place([value, 0]);
      axes += text(x, bottom + 13, x > right - 10 ? "end" : "middle", xText(value));
    }
    marks.forEach(([seconds, name], index) => {
      const [x] = this.place([seconds, 0]);
      const room = Math.min(marks[index + 1] ? this.place(marks[index + 1])[0] : right, right) - x;
      data += `<path class="wb-mark" d="M${x} ${top}V${bottom}"/>`;
      if (room > 6 * name.length + 4) data += text(x + 3, top + 9, "start", name);
    });
    for (const { name, colour, rows, marker, isJoined, isFilled, isDashed } of series) {
      const places = rows.map((row) => this.place(row));
      data += `<g data-series="${escape(name)}" data-count="${rows.length}" color="${colour}">`;
      if (places.length && (!marker || isJoined)) {
        const path = line(places);
        if (isFilled) data += `<path class="wb-area" d="${path}V${bottom}H${places[0][0]}z"/>`;
        data += `<path class="wb-line${isDashed ? " wb-dashed" : ""}" d="${path}"/>`;
      }
      if (marker) data += `<path class="wb-points" d="${places.map(([x, y]) => `M${x} ${y}${marker}`).join("")}"/>`;
      const chosen = places[rows.findIndex((row) => row[2] && row[2] === this.selected)];
      data += chosen ? `<circle class="wb-ring" cx="${chosen[0]}" cy="${chosen[1]}" r="7"/></g>` : "</g>";
    }
    const [x, y, width, height] = [left - 4, top - 4, right - left + 8, bottom - top + 8];
    const clip = `x="${x}" y="${y}" width="${width}" height="${height}" viewBox="${x} ${y} ${width} ${height}"`;
    this.svg.innerHTML = `${axes}<svg ${clip}>${data}</svg>`;
    this.svg.setAttribute("aria-label", title);

    const key = ({ name, colour, isDashed }) =>
      `<span><i style="border-top:2px ${isDashed ? "dashed" : "solid"} ${colour}"></i>${name}</span>`;
    const after = this.zoom ? "<span>Double-click to zoom out</span>" : hasKey ? series.map(key).join("") : "";
    const caption = `<b>${title}</b> <small>${aside ?? ""}</small>${after}`;
    if (caption !== this.captionHtml) this.caption.innerHTML = this.captionHtml = caption;
  }

  nearest([x, y]) {
    let best = { distance: 20 };
    for (const { name, rows } of this.chart.series) {
      for (const row of rows) {
        const place = this.place(row);
        const distance = Math.hypot(place[0] - x, place[1] - y);
        if (distance < best.distance) best = { distance, row, name };
      }
    }
    return best.row && best;
  }

  showTooltip(place) {
    const found = this.nearest(place);
    this.tooltip.hidden = !found;
    this.frame.style.cursor = found?.row[2] ? "pointer" : "";
    if (found) this.tooltip.textContent = this.chart.tip(found.row, found.name);
  }

  showBox([x0, y0], [x1, y1]) {
    const [left, top] = [Math.min(x0, x1), Math.min(y0, y1) + this.frame.offsetTop];
    this.box.style.cssText = `left:${left}px;top:${top}px;width:${Math.abs(x1 - x0)}px;height:${Math.abs(y1 - y0)}px`;
    this.box.hidden = false;
  }

  zoomTo(...corners) {
    const ranges = this.ranges.map(([low, high], axis) => {
      const [from, to] = this.edges[axis];
      return corners.map((place) => low + ((place[axis] - from) / (to - from)) * (high - low)).sort((a, b) => a - b);
    });
    this.zoom = corners.length ? ranges : undefined;
    this.draw();
  }
}

export default {
  render({ model, el }) {
    const select = (name) => {
      model.send({ select: name });
      isPortraitAwaited = true;
    };
    const names = ["loss", "held-out", "memory", "error", "sparsity"];
    const figures = Object.fromEntries(names.map((name) => [name, new Figure(name, select)]));
    const legend = Object.assign(document.createElement("div"), { className: "wb-kinds" });
    const grid = Object.assign(document.createElement("div"), { className: "wb-plots" });
    grid.append(...names.map((name) => figures[name].element), legend);
    el.append(grid);

    const hidden = new Set();
    let [events, legendHtml, askedFor, isPortraitAwaited] = [new Events(), "", "", false];

    function read() {
      const [series, count] = model.get("sent");
      if (series !== events.series) {
        events = new Events(series);
        for (const figure of Object.values(figures)) figure.zoom = undefined;
      }
      while (events.count < count) {
        const part = model.get(`part${events.count}`);
        if (part?.series === series) events.add(part);
        else {
          if (askedFor !== (askedFor = `${series} ${events.count}`)) model.send({ missing: events.count });
          return setTimeout(draw, 1000);
        }
      }
    }

    function draw() {
      if (!grid.isConnected || !grid.clientWidth) return;
      read();
      const { series, points, facts, layerReports } = events;
      grid.classList.toggle("wb-trains", points.length > 0);
      const hasTeacher = points.some((point) => point[3] !== null);
      const heldOut = hasTeacher ? ["Held-out KL from the teacher", 3] : ["Held-out loss", 2];
      figures.loss.update([series, points.length], () => trainingChart("Training loss", 1, BLUE, events));
      figures["held-out"].update([series, points.length], () => trainingChart(...heldOut, RED, events));
      figures.memory.update([series, events.count], () => memoryChart(events));

      const version = [series, layerReports, facts.planned?.blocks, [...hidden]];
      const shown = () => events.kinds().filter(({ name }) => !hidden.has(name));
      for (const [field, title] of [["error", "Output error per layer"], ["sparsity", "Sparsity per layer"]]) {
        figures[field].update(version, () => layerChart(title, field, events, shown()), model.get("selected"));
      }
      if (legend.version === (legend.version = JSON.stringify(version))) return;
      const entry = ({ name, style: [colour, marker] }) =>
        `<button type="button" value="${escape(name)}" aria-pressed="${!hidden.has(name)}">` +
        `<svg viewBox="-5 -5 10 10"><path fill="${colour}" d="M0 0${marker}"/></svg>${escape(name)}</button>`;
      if (legendHtml !== (legendHtml = events.kinds().map(entry).join(""))) legend.innerHTML = legendHtml;
    }

    legend.addEventListener("click", ({ target }) => {
      const name = target.closest("button")?.value;
      if (name !== undefined && !hidden.delete(name)) hidden.add(name);
      draw();
    });
    const showSelection = () => {
      draw();
      const show = () => el.closest(".wb-live")?.querySelector(".wb-portrait")?.scrollIntoView({ block: "nearest" });
      if (isPortraitAwaited) setTimeout(show, 200);
      isPortraitAwaited = false;
    };
    model.on("change:sent", draw);
    model.on("change:selected", showSelection);
    const sizes = new ResizeObserver(draw);
    sizes.observe(grid);
    return () => {
      sizes.disconnect();
      model.off("change:sent", draw);
      model.off("change:selected", showSelection);
    };
  },
};
