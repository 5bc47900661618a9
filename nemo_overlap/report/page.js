"use strict";
// Draws the timelines. Names from a trace reach the page only through textContent.
const LABEL_WIDTH = 100, LANE_HEIGHT = 17, AXIS_HEIGHT = 18, SHORTEST_VIEW_US = 10;
const byId = (id) => document.getElementById(id);
const timelines = JSON.parse(byId("timelines").textContent);
const canvases = [...document.querySelectorAll("canvas")];
const whole = Math.max(SHORTEST_VIEW_US, ...timelines.map((timeline) => timeline.span));
let view = { start: 0, length: whole };
let drag = null;

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const laneColour = (lane) => colour({ steps: "idle", compute: "compute", exposed: "exposed" }[lane] ?? "transfer");
const milliseconds = (us) => `${Number((us / 1000).toFixed(3))} ms`;
const plotWidth = (canvas) => canvas.clientWidth - LABEL_WIDTH;
const xOf = (canvas, us) => LABEL_WIDTH + ((us - view.start) / view.length) * plotWidth(canvas);
const timeAt = (canvas, x) => view.start + (Math.max(0, x - LABEL_WIDTH) / plotWidth(canvas)) * view.length;

function drawAxis(canvas, pen, height) {
  const rough = (view.length * 110) / plotWidth(canvas);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  for (let us = Math.ceil(view.start / gap) * gap; us < view.start + view.length; us += gap) {
    pen.fillStyle = colour("line");
    pen.fillRect(xOf(canvas, us), 0, 1, height);
    pen.fillStyle = colour("faint");
    const fits = xOf(canvas, us) + 4 + pen.measureText(milliseconds(us)).width <= canvas.clientWidth;
    if (fits) pen.fillText(milliseconds(us), xOf(canvas, us) + 4, height - 4);
  }
}

function draw(canvas, { lanes }) {
  const height = lanes.length * LANE_HEIGHT + AXIS_HEIGHT;
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  if (plotWidth(canvas) <= 0) return;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  drawAxis(canvas, pen, height);
  lanes.forEach(([lane, bars], row) => {
    pen.fillStyle = colour("faint");
    pen.fillText(lane, 0, row * LANE_HEIGHT + 12);
    pen.fillStyle = laneColour(lane);
    for (const [start, end, busy] of bars) {
      const left = Math.max(LABEL_WIDTH, xOf(canvas, start)), right = Math.min(canvas.clientWidth, xOf(canvas, end));
      if (right <= left) continue;
      pen.globalAlpha = Math.min(1, busy / (end - start)); // a bar that stands for several has gaps inside
      pen.fillRect(left, row * LANE_HEIGHT + 1, right - left - (lane === "steps" ? 2 : 0), LANE_HEIGHT - 3);
    }
    pen.globalAlpha = 1;
  });
  if (drag?.canvas === canvas) {
    pen.globalAlpha = 0.25;
    pen.fillStyle = colour("ink");
    pen.fillRect(drag.from, 0, drag.to - drag.from, height);
  }
}

function show(start, length) {
  length = Math.min(whole, Math.max(SHORTEST_VIEW_US, length));
  view = { start: Math.min(Math.max(0, start), whole - length), length };
  byId("range").textContent = `${milliseconds(view.start)} to ${milliseconds(view.start + length)}`;
  canvases.forEach((canvas, index) => draw(canvas, timelines[index]));
}

function describe(canvas, { lanes, names }, pointer) {
  const [, bars] = lanes[Math.floor(pointer.offsetY / LANE_HEIGHT)] ?? [null, []];
  const us = timeAt(canvas, pointer.offsetX), pixel = view.length / plotWidth(canvas);
  const bar = pointer.offsetX >= LABEL_WIDTH && bars.find(([start, end]) => start - pixel <= us && us <= end + pixel);
  const tip = byId("tip");
  tip.hidden = !bar;
  if (!bar) return;
  const [start, , busy, events, name] = bar;
  const others = events > 1 ? ` and ${events - 1} more` : "";
  tip.textContent = `${names[name]}${others}\n${milliseconds(busy)}, from ${milliseconds(start)}`;
  tip.style.left = "0";
  tip.style.left = `${Math.min(pointer.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${pointer.clientY + 16}px`;
}

canvases.forEach((canvas, index) => {
  canvas.onpointerdown = (pointer) => {
    drag = { canvas, from: pointer.offsetX, to: pointer.offsetX };
    canvas.setPointerCapture(pointer.pointerId);
  };
  canvas.onpointermove = (pointer) => {
    describe(canvas, timelines[index], pointer);
    if (!drag) return;
    drag.to = pointer.offsetX;
    draw(canvas, timelines[index]);
  };
  canvas.onpointerup = canvas.onpointercancel = () => {
    if (!drag) return;
    const [start, end] = [drag.from, drag.to].sort((a, b) => a - b).map((x) => timeAt(canvas, x));
    const dragged = Math.abs(drag.to - drag.from) > 4;
    drag = null;
    show(dragged ? start : view.start, dragged ? end - start : view.length);
  };
  canvas.onpointerleave = () => (byId("tip").hidden = true);
});
byId("earlier").onclick = () => show(view.start - view.length / 2, view.length);
byId("later").onclick = () => show(view.start + view.length / 2, view.length);
byId("closer").onclick = () => show(view.start + view.length / 4, view.length / 2);
byId("whole").onclick = () => show(0, whole);
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => show(view.start, view.length);
show(0, whole);
