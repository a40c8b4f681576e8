// Making elements, and wording numbers. A string only ever becomes a text node, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(2).filter(Boolean));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const remark = (text) => html("p", { class: "muted" }, text);

const ruler = document.createElement("canvas").getContext("2d");

/** SVG does not cut text to a width by itself. */
export function fit(text, width, font = "12px") {
  ruler.font = `${font} system-ui, sans-serif`;
  if (ruler.measureText(text).width <= width) return text;
  const letters = [...text];
  while (letters.length && ruler.measureText(`${letters.join("")}…`).width > width) letters.pop();
  return `${letters.join("")}…`;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const count = (number) => number.toLocaleString("en");
export const some = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const short = (number) => compact.format(number < 1 ? +number.toFixed(2) : number);
export const percent = (share) => `${Math.round(share * 100)}%`;
export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });

export function amount(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  while (bytes >= 999.5 && units.length > 1) {
    bytes /= 1000;
    units.shift();
  }
  return `${short(bytes)} ${units[0]}`;
}

export function duration(seconds) {
  const whole = Math.floor(seconds);
  if (whole >= 3600) return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
  if (whole >= 100) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (seconds >= 0.9995 || seconds <= 0) return `${short(Math.max(seconds, 0))} s`;
  return seconds >= 0.001 ? `${short(seconds * 1e3)} ms` : `${short(seconds * 1e6)} µs`;
}
