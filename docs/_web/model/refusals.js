// The options that the package refuses, with its messages.

import { hasField, needsEnd } from "./fields.js";

/** What a goal's other options must be under any strategy but "future". */
export const FUTURE_ONLY = { gamma: 1, overflow: "renormalize" };

function fault(options) {
  const { unit, episode_boundary, short_sequence, strategy } = options;
  const crosses = unit === "Sequence" && episode_boundary === "include_reset";
  if (crosses && short_sequence === "drop") {
    return (
      'episode_boundary="include_reset" fills short episodes from their neighbours, ' +
      'so there is nothing to drop. Use short_sequence="pad".'
    );
  }
  const given = Object.entries(FUTURE_ONLY).some(([name, value]) => options[name] !== value);
  if (hasField(options, "Goal") && strategy !== "future" && given) {
    return `strategy='${strategy}' has no use for gamma or overflow. Leave them out.`;
  }
  if (crosses && needsEnd(options)) {
    return (
      `${needsEnd(options)} cannot be exact on Sequence: a later episode in the window may be ` +
      "unfinished. Keep windows within one."
    );
  }
}

export function refusal(options) {
  const message = fault(options);
  return message && `ValueError: ${message}`;
}
