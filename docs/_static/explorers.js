// Draws results that the package computed when the site was built. No rule of sampling is here.
"use strict";

const COLOURS = ["#56B4E9", "#E69F00", "#2DBE96", "#CC79A7"];
const REGIONS = ["padding", "burn-in", "learning", "bootstrap"];

function make(tag, attributes = {}, ...children) {
  const node = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Builds a slider per numeric option and a menu per other one, and calls `draw` on any change.
function explorer(id, draw) {
  const root = document.getElementById(id);
  if (!root) return;
  const data = JSON.parse(root.querySelector("script").textContent);
  const setting = {};
  const update = () => {
    const fields = draw(root.querySelector(".view"), data, setting, Object.values(setting).join("|"));
    const values = { ...setting, ...fields };
    root.querySelector("pre").textContent = data.code.replace(/\{(\w+)\}/g, (_, name) => values[name]);
  };
  Object.entries(data.options).forEach(([name, values], number) => {
    setting[name] = data.start[number];
    const numeric = typeof values[0] === "number";
    const input = numeric
      ? make("input", { name, type: "range", min: 0, max: values.length - 1 })
      : make("select", { name }, ...values.map((value, at) => make("option", { value: at }, value)));
    const shown = make("b");
    const read = () => {
      setting[name] = values[input.value];
      if (numeric) input.setAttribute("aria-valuetext", (shown.textContent = setting[name]));
    };
    input.value = values.indexOf(setting[name]);
    read();
    input.addEventListener("input", () => (read(), update()));
    root.querySelector(".controls").append(make("label", {}, make("span", {}, `${name} `, shown), input));
  });
  update();
}

let anchor = 10;

function drawWindows(view, data, setting, key) {
  const store = data.stores[`${setting["write order"]}|${setting["ring has wrapped"]}`];
  const results = data.results[key];
  const status = view.querySelector("[role=status]") ?? make("p", { role: "status" });
  if (typeof results === "string") {
    status.textContent = `ValueError: ${results}`;
    view.replaceChildren(status);
    return store.fields;
  }
  anchor = Math.min(anchor, results.length - 1);
  const name = (slot) => "abcd"[store.records[slot][0]] + store.records[slot][1];
  const colour = (slot) => `--colour: ${COLOURS[store.records[slot][0]]}`;
  const eligible = (slot) => typeof results[slot] === "string";
  const cells = eligible(anchor)
    ? results[anchor].match(/../g).map((cell) => ({ slot: parseInt(cell[0], 16), region: +cell[1] }))
    : [];

  const strip = make("div", { class: "strip storage" });
  results.forEach((_, slot) => {
    const positions = cells.flatMap((cell, at) => (cell.slot === slot && cell.region ? [at] : []));
    const button = make(
      "button",
      {
        class: `cell ${eligible(slot) ? "" : "ineligible"} ${slot === anchor ? "anchor" : ""}`,
        style: colour(slot),
        "aria-pressed": slot === anchor,
        "aria-label": `${name(slot)} in slot ${slot}${eligible(slot) ? "" : ", ineligible"}`,
      },
      name(slot),
    );
    button.addEventListener("click", () => {
      anchor = slot;
      drawWindows(view, data, setting, key);
      view.querySelector("button.anchor").focus();
    });
    const mark = make("small", { class: positions.length ? "read" : "" }, positions.join());
    strip.append(make("div", {}, button, mark));
  });

  status.textContent = eligible(anchor)
    ? `${name(anchor)} is an anchor. Its window, in time order:`
    : `${name(anchor)} is not eligible. ${data.reasons[results[anchor]]}`;
  const row = (title, content) =>
    make("tr", {}, make("th", { scope: "row" }, title), ...cells.map((...cell) => make("td", {}, content(...cell))));
  const mask = (title, holds) => row(title, (cell) => (holds(cell.region) ? "1" : "·"));
  const record = ({ slot, region }) => {
    const marked = slot === anchor && region ? "anchor" : "";
    return make("span", { class: `cell ${REGIONS[region]} ${marked}`, style: colour(slot) }, name(slot));
  };
  const table = make(
    "table",
    { class: "window" },
    row("position", (_, at) => at),
    row("record", record),
    row("index", (cell) => cell.slot),
    mask("validity_mask", (region) => region > 0),
    ...["burn_in_mask", "learning_mask", "bootstrap_mask"].map((title, at) => mask(title, (region) => region === at + 1)),
  );
  const hint = "The storage, in slot order. Pick an anchor; struck-out records are ineligible. " +
    "The number under a record is its position in the window.";
  view.replaceChildren(make("p", {}, hint), strip, status, ...(cells.length ? [table] : []));
  return store.fields;
}

function chart(title, xLabel, first, sampled, exact) {
  const [left, width, base, height] = [44, 290, 170, 150];
  const top = Math.min(1, Math.ceil(Math.max(...sampled, ...exact) * 10) / 10);
  const step = width / sampled.length;
  const y = (value) => base - (height * value) / top;
  const text = (x, y, content, more = {}) => make("svg:text", { x, y, "text-anchor": "middle", ...more }, content);
  const label = `${title}. Sampled: ${sampled.join(", ")}. Exact: ${exact.join(", ")}.`;
  const svg = make("svg:svg", { viewBox: "0 0 340 210", role: "img", "aria-label": label });
  for (const value of [0, top / 2, top]) {
    svg.append(make("svg:line", { x1: left, x2: left + width, y1: y(value), y2: y(value) }));
    svg.append(text(left - 4, y(value) + 4, +value.toFixed(2), { "text-anchor": "end" }));
  }
  sampled.forEach((value, at) => {
    const x = left + step * (at + 0.5);
    svg.append(make("svg:rect", { x: x - 0.4 * step, width: 0.8 * step, y: y(value), height: base - y(value) }));
    svg.append(make("svg:circle", { cx: x, cy: y(exact[at]), r: 3 }));
    if (sampled.length < 14 || (first + at) % 4 === 0) svg.append(text(x, base + 15, first + at));
  });
  svg.append(text(left + width / 2, 204, xLabel));
  svg.append(text(-95, 10, "probability", { transform: "rotate(-90)" }));
  return make("figure", {}, make("figcaption", {}, title), svg);
}

function drawDistributions(view, data, setting, key) {
  const result = data.results[key];
  view.replaceChildren(
    make(
      "div",
      { class: "charts" },
      chart("The batch's offset", "offset k", 0, result.offsets, result["exact offsets"]),
      chart("A position is valid", "steps from the anchor", -setting.history, result.masks, result["exact masks"]),
    ),
    make("p", {}, `Bars: ${data.draws} sampled batches. Dots: the exact law.`),
  );
  return {};
}

explorer("window-explorer-app", drawWindows);
explorer("distribution-explorer-app", drawDistributions);
