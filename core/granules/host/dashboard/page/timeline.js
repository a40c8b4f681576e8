// Rounds and supersteps over time. Positions come as whole parts of the window.

import { duration, fit, html, remark, some, svg } from "./elements.js";

const LANE = 20;
const NAMES = 190;
const TICKS = 8; // at most

export function drawTimeline(timeline, running, room) {
  if (!timeline) {
    return remark(running ? "No round has been seen yet." : "Rounds are recorded while a job is watched, or with trace=True.");
  }
  const { lanes, spans, seconds, parts, kinds, sampled, more_lanes } = timeline;
  const [width, height] = [Math.max(room, 520), lanes.length * LANE];
  const x = (part) => NAMES + (part / parts) * (width - NAMES - 1);
  const block = (kind, lane, from, to, gap = 0) => svg("rect", {
    class: kind, x: x(from), y: lane * LANE + 3, width: Math.max(x(to) - x(from) - gap, 0.7), height: LANE - 6,
  });
  const power = 10 ** Math.floor(Math.log10(seconds / TICKS));
  const step = power * ([1, 2, 5].find((times) => times * power * TICKS >= seconds) ?? 10);
  const ticks = Array.from({ length: Math.floor(seconds / step) + 1 }, (_, tick) => {
    const at = x(((tick * step) / seconds) * parts);
    const anchor = tick === 0 ? "start" : at > width - 30 ? "end" : "middle";
    return [
      svg("line", { class: "grid", x1: at, x2: at, y1: 0, y2: height + 3 }),
      svg("text", { class: "muted", x: at, y: height + 16, "text-anchor": anchor }, duration(tick * step)),
    ];
  });
  const keys = [...new Set(spans.map((span) => span[1]))].sort().map((kind) =>
    html("span", { class: "key" },
      svg("svg", { width: 9, height: 9 }, svg("rect", { class: `span ${kinds[kind]}`, width: 9, height: 9, rx: 2 })),
      kinds[kind]));
  return [
    svg("svg", { width, height: height + 20, role: "img", "aria-label": "Rounds over time" },
      lanes.map(({ name, start, end }, lane) => [
        svg("text", { x: 0, y: lane * LANE + 14 }, svg("title", {}, name), fit(name, NAMES - 10)),
        block("lane", lane, start, end),
      ]),
      ticks,
      spans.map(([lane, kind, from, to]) => block(`span ${kinds[kind]}`, lane, from, to, 0.7))),
    html("p", {}, html("small", {}, keys,
      sampled && "Too many to record them all: the shaded part of each lane is a sample. ",
      more_lanes > 0 && `Not shown: ${some(more_lanes, "lane")}.`)),
  ];
}
