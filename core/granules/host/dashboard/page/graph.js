// A job's graph, drawn in layers from left to right. Stages take the even columns. An edge has a
// slot in each column that it crosses, and its label in the first, so it runs through no stage.
// Feedback edges return underneath.

import { amount, count, fit, percent, remark, short, some, svg } from "./elements.js";

const BOX = { width: 164, height: 78 };
const CHIP = { height: 36, step: 52 };
const LABEL = { width: 104, height: 46 };
const GAP = { x: 14, y: 20 };
const SMALLEST = 0.7; // of its natural size; a graph that is wider still scrolls

function columnsOf(stages, forward) {
  const depth = stages.map(() => 0);
  for (let pass = 0; pass < stages.length; pass++) {
    for (const { source, target } of forward) {
      depth[target] = Math.max(depth[target], depth[source] + 2);
    }
  }
  return depth;
}

function layOut(stages, forward) {
  const columns = [];
  const place = (column, slot) => ((columns[column] ??= []).push(slot), slot);
  const depth = columnsOf(stages, forward);
  const boxes = stages.map((stage, number) => {
    const outputs = stage.datasets.filter((data) => data.output).length;
    const above = BOX.height / 2 + (stage.datasets.length - outputs) * CHIP.step;
    return place(depth[number], { above, below: BOX.height / 2 + outputs * CHIP.step, from: [] });
  });
  const routes = forward.map(({ source, target }) => {
    const route = [boxes[source]];
    for (let column = depth[source] + 1; column < depth[target]; column++) {
      const half = route.length === 1 ? LABEL.height / 2 : 0;
      route.push(place(column, { above: half, below: half, from: [route.at(-1)] }));
    }
    boxes[target].from.push(route.at(-1));
    return [...route, boxes[target]];
  });
  let x = 36;
  columns.forEach((slots, column) => {
    const mean = (numbers) => numbers.reduce((a, b) => a + b, 0) / (numbers.length || 1);
    for (const slot of slots) slot.wish = mean(slot.from.map(({ y }) => y));
    slots.sort((a, b) => a.wish - b.wish);
    const width = column % 2 ? LABEL.width : BOX.width;
    let floor = -Infinity;
    for (const slot of slots) {
      Object.assign(slot, { x, width, y: Math.max(slot.wish, floor + slot.above) });
      floor = slot.y + slot.below + GAP.y;
    }
    const drift = mean(slots.map((slot) => slot.y - slot.wish));
    for (const slot of slots) slot.y -= drift;
    x += width + GAP.x * (slots.length > 1 || columns[column + 1]?.length > 1 ? 2.5 : 1);
  });
  const all = columns.flat();
  const top = Math.min(...all.map((slot) => slot.y - slot.above)) - 8;
  const bottom = Math.max(...all.map((slot) => slot.y + slot.below)) + 8;
  return { boxes, routes, top, bottom, width: x + 22 };
}

const head = (x, y, turn = 0) =>
  svg("path", { class: "head", d: "M0 0l-8 -4v8z", transform: `translate(${x} ${y}) rotate(${turn})` });

const bar = (x, y, width, share) => [
  svg("rect", { class: "track", x, y, width, height: 4, rx: 2 }),
  svg("rect", { class: "fill", x, y, width: width * Math.min(share, 1), height: 4, rx: 2 }),
];

function drawEdge(edge, path, x, y, end) {
  const kind = `edge${edge.feedback ? " feedback" : ""}${edge.bottleneck ? " bottleneck" : ""}`;
  const about = `${edge.name} (${edge.route}): ${count(edge.sent)} sent, ${amount(edge.byte_rate)}/s`;
  return svg("g", { class: kind },
    svg("title", {}, about),
    svg("path", { class: "wire", d: path }),
    head(end.x, end.y),
    edge.flagged && svg("text", { class: "flag", x, y: y - 22 }, "BOTTLENECK"),
    svg("text", { x, y: y - 7 }, `${short(edge.rate)} msg/s`),
    svg("text", { class: "muted", x, y: y + 16 }, `${short(edge.backlog)} waiting`));
}

function drawForward(edge, route) {
  let path = `M${route[0].x + BOX.width} ${route[0].y}`;
  route.slice(1).forEach((slot, number) => {
    const last = route[number];
    const middle = (last.x + last.width + slot.x) / 2;
    const end = slot === route.at(-1);
    path += `C${middle - 4} ${last.y} ${middle - 8} ${slot.y} ${slot.x - 7} ${slot.y}`;
    if (!end) path += `H${slot.x + slot.width}`;
  });
  return drawEdge(edge, path, route[1].x + LABEL.width / 2, route[1].y, route.at(-1));
}

function drawFeedback(edge, source, target, y, number) {
  const reach = 10 + (number % 3) * 3;
  const [from, to] = [source.x + BOX.width, { x: target.x, y: target.y + 26 }];
  const path = `M${from} ${source.y + 26}h${reach - 6}q6 0 6 6V${y - 6}q0 6 -6 6` +
    `H${to.x - reach - 2}q-6 0 -6 -6V${to.y + 6}q0 -6 6 -6H${to.x - 6}`;
  return drawEdge(edge, path, (from + to.x) / 2, y, to);
}

function drawDataset(data, box, number) {
  const x = box.x + BOX.width / 2;
  const away = BOX.height / 2 + (number + 1) * CHIP.step;
  const y = data.output ? box.y + away - CHIP.height : box.y - away;
  const start = data.output ? y - CHIP.step + CHIP.height : y + CHIP.height;
  const facts = data.output ? ["output"] : [
    `${short(data.rate)}/s`,
    data.share !== null && `${percent(data.share)} read`,
    data.backlog > 0 && `${short(data.backlog)} waiting`,
  ];
  const name = data.name === data.kind ? data.name : `${data.name} (${data.kind})`;
  return svg("g", { class: "dataset" },
    svg("title", {}, data.output ? name : `${name}: ${some(data.records, "record")}`),
    svg("rect", { x: box.x + 6, y, width: BOX.width - 12, height: CHIP.height, rx: 18 }),
    svg("text", { x, y: y + 15 }, fit(name, BOX.width - 32)),
    svg("text", { class: "muted", x, y: y + 29 }, fit(facts.filter(Boolean).join(" · "), 144)),
    number === 0 && [svg("path", { class: "wire", d: `M${x} ${start}v10` }), head(x, start + 16, 90)]);
}

function drawStage(stage, box) {
  const [x, y] = [box.x + BOX.width / 2, box.y - BOX.height / 2];
  const size = stage.gang ? `gang of ${count(stage.instances)}` : some(stage.instances, "instance");
  const pace = stage.gang ? `${short(stage.step_rate)} supersteps/s` : `${short(stage.rate)} rounds/s`;
  const sides = [false, true].map((output) => stage.datasets.filter((d) => d.output === output));
  return [
    sides.map((side) => side.map((data, number) => drawDataset(data, box, number))).flat(),
    svg("g", { class: `stage${stage.gang ? " gang" : ""}${stage.bottleneck ? " bottleneck" : ""}` },
      svg("title", {}, `${stage.name}: working ${percent(stage.working)} of the time`),
      svg("rect", { class: "box", x: box.x, y, ...BOX, rx: 8 }),
      svg("text", { class: "name", x, y: y + 20 }, fit(stage.name, BOX.width - 16, "600 13.5px")),
      svg("text", { class: "muted", x, y: y + 36 }, stage.instances < 100 ? `${size}, ${percent(stage.working)} busy` : size),
      svg("text", { class: "muted", x, y: y + 51 }, pace),
      stage.bottleneck
        ? svg("text", { class: "flag", x, y: y + 68 }, "BOTTLENECK")
        : bar(box.x + 14, y + 62, BOX.width - 28, stage.working)),
  ];
}

export function drawGraph({ stages, edges, more_stages, more_edges }, room) {
  const blamed = stages.some((stage) => stage.bottleneck); // then its edge is only coloured
  edges = edges.map((edge) => ({ ...edge, flagged: edge.bottleneck && !blamed }));
  const forward = edges.filter((edge) => !edge.feedback);
  const back = edges.filter((edge) => edge.feedback);
  const { boxes, routes, top, bottom, width } = layOut(stages, forward);
  const height = bottom - top + back.length * LABEL.height;
  const scale = Math.max(Math.min(room / width, 1), SMALLEST);
  const frame = { viewBox: `0 ${top} ${width} ${height}`, width: width * scale, height: height * scale };
  return [
    svg("svg", { ...frame, role: "img", "aria-label": "The job's stages and edges" },
      forward.map((edge, number) => drawForward(edge, routes[number])),
      back.map((edge, n) =>
        drawFeedback(edge, boxes[edge.source], boxes[edge.target], bottom + (n + 0.5) * LABEL.height, n)),
      stages.flatMap((stage, number) => drawStage(stage, boxes[number]))),
    more_stages + more_edges > 0 &&
      remark(`Not shown: ${some(more_stages, "stage")} and ${some(more_edges, "edge")}.`),
  ];
}
