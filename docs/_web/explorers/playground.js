// A whole buffer: its writes, its ring, and any unit's window on any record.

import { html } from "lit-html";
import { refusal } from "../model/refusals.js";
import { play, Ring, range, schedule } from "../model/ring.js";
import { eligible, windowOf } from "../model/units.js";
import { slider } from "../ui/options.js";
import { cell, choice } from "../ui/pictures.js";
import { listing } from "../ui/python.js";
import { listingOf } from "./playground/code.js";
import { ALL_WRITES, ARGUMENTS, fieldArguments, options } from "./playground/options.js";
import { result } from "./playground/result.js";

function sceneOf(state) {
  const lengths = state.lengths.match(/\d+/g).map(Number);
  const rows = play(lengths, state.environments);
  const planned = schedule(rows, state.steps_per_write, state.order);
  const writes = planned.slice(0, state.writes);
  const ring = new Ring(state.capacity, writes);
  const record = rows.flat().find(({ name }) => name === state.record);
  const anchors = refusal(state) ? [] : eligible(ring, state);
  const positions = anchors.includes(record) ? windowOf(record, anchors, state) : undefined;
  return { lengths, rows, writes, total: planned.length, ring, anchors, record, positions };
}

function stepper({ writes, total }, { control, set, preview }) {
  const done = writes.length;
  // At the end of the writes, stay at the end when a setting makes more of them.
  const clamped = ({ writes: n }) => ({ writes: n >= total ? ALL_WRITES : Math.max(n, 1) });
  const { draw } = slider(total, 1, total);
  const actions = { set: (to) => set(clamped(to)), preview };
  const option = { draw: (name, value) => draw(name, value, actions) };
  const button = (label, writes, possible) => html`<button type="button"
    aria-disabled=${!possible} @click=${() => actions.set({ writes })}>${label}</button>`;
  return html`<div class="stepper">
    ${button("First", 1, done > 1)} ${button("Back", done - 1, done > 1)}
    ${button("Next write", done + 1, done < total)}
    ${control("writes", `writes done, of ${total}`, option, done)}
  </div>`;
}

function timelines({ rows }, state, ui) {
  const kind = ({ write, slot }) => {
    if (write === undefined) return "unwritten";
    return slot === undefined ? "evicted" : "";
  };
  return rows.map(
    (row, environment) => html`<div class="timeline">
      <span>env ${environment}</span>
      <div class="strip">${row.map((record) => choice(record, state, ui, kind(record)))}</div>
    </div>`,
  );
}

function storage({ ring, anchors, writes, positions = [] }, state, ui) {
  const valid = positions.filter(({ role }) => role !== "padding").map(({ record }) => record);
  const place = (slot) => {
    const record = ring.slots[slot];
    const ineligible = !refusal(state) && !anchors.includes(record);
    const marks = [slot === ring.head && "head", record?.write === writes.length - 1 && "fresh"];
    return html`<div class="slot ${marks.filter(Boolean).join(" ")}">
      <b>${valid.includes(record) ? valid.indexOf(record) + 1 : ""}</b>
      ${record ? choice(record, state, ui, ineligible ? "ineligible" : "") : cell()}
      <small>${slot}</small>
    </div>`;
  };
  return html`<div class="strip storage">${range(state.capacity).map(place)}</div>`;
}

function view(state, ui) {
  const scene = sceneOf(state);
  const { control } = ui;
  return html`
    <div class="controls">
      ${control("lengths", "episode lengths")} ${control("environments")}
      ${control("steps_per_write", "steps per write")} ${control("order", "write order")}
      ${control("capacity")}
    </div>
    ${stepper(scene, ui)}
    <p class="key"><strong>Time order.</strong> Dashed records are not written yet, and grey ones
      have been evicted.</p>
    ${timelines(scene, state, ui)}
    <p class="key"><strong>Storage order.</strong> Struck-out records are not eligible. The numbers
      above count through the chosen window. The last write is underlined, and the next starts at
      the red bar.</p>
    ${storage(scene, state, ui)}
    <div class="controls">
      ${control("unit")} ${ARGUMENTS[state.unit].map((name) => control(name))}
      ${control("N", "frames in a stack, N")} ${state.N > 1 ? control("padding") : ""}
    </div>
    <div class="controls">
      ${control("field", "add a field")} ${fieldArguments(state).map((name) => control(name))}
    </div>
    <div class="result">${result(scene, state, ui)}</div>
    ${listing(listingOf(scene, state))}`;
}

export default { options, view };
