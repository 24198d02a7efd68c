"use strict";
const byId = (id) => document.getElementById(id);
const { states, trades, colours } = JSON.parse(byId("steps").textContent);
const cells = new Map([...document.querySelectorAll("[data-piece]")].map((cell) => [cell.dataset.piece, cell]));
const points = byId("trail").querySelector("path").getAttribute("d").match(/-?[\d.]+/g).map(Number);
const [slider, button] = [byId("step"), byId("play")];
let timer = null;

function show(step) {
  slider.value = step;
  trades.forEach(([name, before, after], index) => {
    const [cell, type] = [cells.get(name), index < step ? after : before];
    if (!cell) return;
    cell.style.background = colours[type];
    cell.title = `${name}: ${type}`;
    cell.classList.toggle("changed", index === step - 1 && step < trades.length);
  });
  [byId("step-size").textContent, byId("step-kl").textContent] = states[step];
  const [name, before, after] = trades[step - 1] ?? ["the start"];
  byId("change").textContent = `Step ${step} of ${trades.length}: ${name}` + (after ? `, ${before} → ${after}` : "");
  const [x, y] = [points[2 * step] - points.at(-2), points[2 * step + 1] - points.at(-1)];
  byId("here").setAttribute("transform", `translate(${x} ${y})`);
}

function pause() {
  clearInterval(timer);
  timer = null;
  button.textContent = "Play";
}

function advance() {
  show(slider.valueAsNumber + 1);
  if (slider.valueAsNumber === trades.length) pause();
}

button.addEventListener("click", () => {
  if (timer) return pause();
  if (slider.valueAsNumber === trades.length) show(0);
  timer = setInterval(advance, Math.min(600, 15000 / trades.length));
  button.textContent = "Pause";
});
slider.addEventListener("input", () => {
  pause();
  show(slider.valueAsNumber);
});
show(trades.length);
