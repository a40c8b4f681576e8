// Asks for the status when the server says to, and draws it. A hidden tab asks for nothing.

import { amount, clock, count, duration, html, percent, remark, short, some, svg } from "./elements.js";
import { drawGraph } from "./graph.js";
import { drawTimeline } from "./timeline.js";

const GONE = "The runtime is gone: it has closed, or cannot be reached.";
const REFUSED = "This address lacks the runtime's token. Open the address that the program gave.";
const PATIENCE = 15000; // milliseconds
const RETRY = 5; // seconds

const part = (id) => document.getElementById(id);
const drawn = new Map(); // by the id of a part, what it was last drawn from
const opened = new Map(); // the stacks that the user has opened or closed
let chosen = "";
let latest = null;
let timer = 0;
let turn = 0;

/** Redraws a part if its data have changed, unless the user is selecting text in it. */
function show(id, data, draw) {
  const [element, selection, key] = [part(id), getSelection(), JSON.stringify(data)];
  if (drawn.get(id) === key) return;
  if (!selection.isCollapsed && element.contains(selection.anchorNode)) return;
  drawn.set(id, key);
  const focused = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren(...[draw()].flat(2).filter(Boolean));
  if (focused) element.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

const state = (name) => html("span", { class: `state ${name}` }, name);

function drawJobs({ jobs, more_jobs, job: shown }) {
  const buttons = jobs.map((job) => {
    const button = html("button", { "aria-current": job.id === shown?.id, "data-key": job.id },
      html("span", { class: "row" }, html("span", { class: "cut" }, job.name), state(job.state)),
      html("small", {}, `${clock(job.started)} · ${duration(job.elapsed)}`));
    button.onclick = () => {
      chosen = job.id;
      poll();
    };
    return button;
  });
  return [buttons, !jobs.length && remark("None yet."), more_jobs > 0 && remark(`${count(more_jobs)} more are running.`)];
}

function drawNode(node) {
  const title = html("span", { class: "cut" }, `Node ${node.node} `, html("small", {}, node.machine));
  if (node.lost) return html("div", { class: "node row" }, title, state("lost"));
  const most = Math.max(1, ...node.history);
  const first = 60 - node.history.length;
  const points = node.history.map((cpu, n) => `${first + n},${1 - cpu / most}`);
  return html("div", { class: "node" },
    html("div", { class: "row" }, title),
    svg("svg", { viewBox: "0 0 59 1", preserveAspectRatio: "none", "aria-hidden": true },
      svg("polygon", { points: `${first},1 ${points.join(" ")} 59,1` })),
    html("small", { class: "row" },
      html("span", {}, `CPU ${node.cpu === null ? "–" : percent(node.cpu)}`), html("span", {}, amount(node.memory)), html("span", {}, `pid ${node.pid}`)));
}

function drawSummary(job, sampled) {
  if (!job) return [html("h1", {}, "No job yet"), remark("Jobs show here as soon as they are submitted.")];
  const marked = [...(job.stages ?? []), ...(job.edges ?? [])].some((one) => one.bottleneck);
  return [
    html("div", { class: "row" }, html("h1", { class: "cut" }, job.name), state(job.state)),
    html("small", {}, `${job.id} · started ${clock(job.started)} · ${duration(job.elapsed)} · ${some(job.instances, "instance")}`,
      job.state === "running" && sampled - job.counted > 3 && ` · counted at ${clock(job.counted)}, as counting this job takes time`),
    html("div", {}, job.metadata.map(([key, value]) => html("span", { class: "tag" }, `${key}: ${value}`))),
    job.state === "failed" && job.errors?.length
      ? html("p", { class: "verdict failed" }, job.errors[0].title)
      : html("p", { class: `verdict${marked ? " bottleneck" : ""}` }, job.explanation ?? "Waiting for its nodes to answer."),
  ];
}

function drawStages(stages) {
  const columns = {
    Stage: (stage) => stage.name,
    Instances: (stage) => count(stage.instances),
    Rounds: (stage) => count(stage.rounds),
    "Rounds/s": (stage) => short(stage.rate),
    Busy: (stage) => percent(stage.working),
    "Held back": (stage) => percent(stage.held),
    Failures: (stage) => count(stage.failures),
  };
  if (stages.some((stage) => stage.gang)) columns.Supersteps = (s) => (s.gang ? count(s.supersteps) : "–");
  if (stages.some((stage) => stage.watermark)) columns.Watermark = (stage) => stage.watermark ?? "–";
  return html("table", {},
    html("tr", {}, Object.keys(columns).map((name) => html("th", {}, name))),
    stages.map((stage) => html("tr", { class: stage.bottleneck ? "bottleneck" : "" },
      Object.values(columns).map((cell) => html("td", {}, cell(stage))))));
}

function drawCheckpoints({ checkpoints, events }) {
  return [
    !checkpoints ? remark("This job takes no checkpoints.")
      : html("p", {}, checkpoints.count ? `${count(checkpoints.count)} taken` : "None taken yet",
        checkpoints.count > 0 && checkpoints.age !== null && `, the last ${duration(checkpoints.age)} ago`, "."),
    events.map(({ time, text }) => html("p", {}, html("small", {}, `${clock(time)} `), text)),
  ];
}

function drawErrors(errors) {
  if (!errors.length) return remark("None.");
  return errors.map(({ title, text }) => [html("p", { class: "failed" }, title), text && html("pre", {}, text)]);
}

function drawStacks({ stacks, more_stacks }) {
  if (!stacks.length) return remark("No round is running.");
  const groups = stacks.map(({ where, others, age, text }, number) => {
    const details = html("details", (opened.get(where) ?? number === 0) ? { open: "" } : {},
      html("summary", { "data-key": where }, html("b", {}, where),
        html("span", { class: "muted" }, ` for ${duration(age)}`, others > 0 && `, and ${count(others)} more at this line`)),
      html("pre", {}, text));
    details.firstChild.onclick = () => void opened.set(where, !details.open);
    return details;
  });
  return [groups, more_stacks > 0 && remark(`Not shown: ${some(more_stacks, "stack")}.`)];
}

function draw(status) {
  const { job, nodes, more_nodes } = status;
  part("version").textContent = status.version;
  show("jobs", [status.jobs, status.more_jobs, job?.id], () => drawJobs(status));
  show("nodes", nodes, () => [nodes.map(drawNode), more_nodes > 0 && remark(`Not shown: ${some(more_nodes, "node")}.`)]);
  show("summary", job, () => drawSummary(job, status.sampled));
  for (const section of document.querySelectorAll("[data-detail]")) section.hidden = !job?.stages;
  if (!job?.stages) return;
  const room = part("graph").clientWidth;
  show("graph", [job.stages, job.edges, room], () => drawGraph(job, room));
  show("timeline", [job.timeline, job.state, room], () => drawTimeline(job.timeline, job.state === "running", room));
  show("stages", job.stages, () => drawStages(job.stages));
  show("checkpoints", [job.checkpoints, job.events], () => drawCheckpoints(job));
  show("errors", job.errors, () => drawErrors(job.errors));
  show("stacks", job.stacks, () => drawStacks(job));
}

function tell(trouble, pulse) {
  part("notice").hidden = !trouble;
  part("notice").textContent = trouble + (trouble && latest ? " This is the last that was seen of it." : "");
  part("pulse").textContent = pulse;
  document.body.classList.toggle("gone", Boolean(trouble));
}

async function ask() {
  try {
    const response = await fetch(`status.json?job=${chosen}`, {
      headers: { "Granules-Token": location.hash.slice(1) },
      signal: AbortSignal.timeout(PATIENCE),
    });
    if (!response.ok) return { trouble: response.status === 403 ? REFUSED : GONE };
    return { status: await response.json(), pause: Number(response.headers.get("Granules-Pause")) };
  } catch {
    return { trouble: GONE };
  }
}

async function poll() {
  clearTimeout(timer);
  if (document.hidden) return;
  const mine = ++turn;
  const { status, trouble, pause } = await ask();
  if (mine !== turn) return; // the user has chosen another job meanwhile
  timer = setTimeout(poll, (pause || RETRY) * 1000);
  if (trouble) return tell(trouble, "Disconnected");
  const pace = status.every > 2 ? `, every ${duration(Math.round(status.every))}` : "";
  tell("", status.sampled ? `Updated ${clock(status.sampled)}${pace}` : "Waiting for the nodes");
  draw((latest = status));
}

document.addEventListener("visibilitychange", poll);
addEventListener("hashchange", poll);
addEventListener("resize", () => latest && draw(latest));
poll();
