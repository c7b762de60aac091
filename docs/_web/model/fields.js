// The fields: what they read at a position, and what they ask of an anchor.

import { nStep } from "./laws.js";
import { finishes, hasPast, walk } from "./ring.js";

/** As a unit, these mean a Transition with that field. */
const isField = (unit) => unit === "NStep" || unit === "Goal";

export function fieldsOf({ unit, field = "none" }) {
  return [...new Set([isField(unit) ? unit : "none", field])].filter((name) => name !== "none");
}

export const hasField = (options, name) => fieldsOf(options).includes(name);

/** The records of a window that are positions in the batch. The rest only show what is read. */
export function inBatch(positions, { unit }) {
  return (isField(unit) ? positions.slice(0, 1) : positions).map(({ record }) => record);
}

export const offsetsOf = ({ offsets }) => [...new Set(offsets.match(/-?\d/g).map(Number))];

/** How many steps frames and fields read before a position. */
export function lookback(options) {
  const history = hasField(options, "Offsets") ? -Math.min(0, ...offsetsOf(options)) : 0;
  return options.N - 1 + history;
}

/** The field that needs the end of the episode, if there is one. */
export function needsEnd(options) {
  if (hasField(options, "ReturnToGo")) return "ReturnToGo";
  if (hasField(options, "Goal") && options.strategy === "final") return "Goal";
}

/** The record so many steps away, or else the nearest one in the run, as padding. */
export function atOffset(record, offset) {
  const side = [record, ...walk(record, offset < 0 ? -1 : 1).records];
  const found = side[Math.abs(offset)];
  return { record: found ?? side.at(-1), isPad: !found };
}

export const returnToGo = (record, { gamma }) => nStep(record, { n: Infinity, gamma }).reward;

/** The first record of a window that is in this record's episode. */
export function atStart({ trajectory }, records) {
  return records.find((other) => other.trajectory === trajectory);
}

// Obstacles, as in units.js.

export function lacksOffsets(record, options) {
  if (hasPast(record, lookback(options))) return;
  const offsets = offsetsOf(options);
  const lowest = options.N - 1 - walk(record, -1).records.length;
  const raised = new Set(offsets.map((offset) => Math.max(offset, lowest)));
  const what = `Offset ${Math.min(...offsets)}${options.N > 1 ? ", with the frames for it," : ""}`;
  return {
    text: `${what} needs a step that is not stored, and missing history is never padded.`,
    fix: { offsets: [...raised].join(" ") },
  };
}

export function lacksEnd(record, options) {
  const field = needsEnd(options);
  if (!field || finishes(record)) return;
  const [what, fix] =
    field === "Goal" ? ["A final goal", { strategy: "future" }] : [field, { field: "none" }];
  return { text: `${what} needs the end of the episode, and this run does not hold it.`, fix };
}
