"use strict";

const byId = (id) => document.getElementById(id);
const table = byId("layers");
const rows = [...table.tBodies[0].rows].map(readRow);
const layers = rows.filter((row) => row.status);
const collator = new Intl.Collator("en", { numeric: true });
let sorting = null; // or { key, sign }; without one the table is the outline

function readRow(element) {
  const [name, type, precision, local, error] = [...element.cells].map((cell) => cell.textContent);
  const number = (text) => (text === "inf" ? Infinity : text && Number(text));
  const data = element.dataset;
  return {
    element, name, type, precision,
    depth: Number(data.depth),
    order: Number(data.order),
    status: data.status,
    local: number(data.local),
    error: number(data.error),
    gain: number(data.gain),
    fold: element.querySelector(".fold"),
    readout: `${name} (${type}): adds ${local}, accumulated ${error}`,
    text: [name, type, precision, element.cells[5].firstChild?.data].join("\n").toLowerCase(),
  };
}

// The table

// The closest match wins: a layer's whole name, with what it holds; then a part of a name; then any column.
function matching(text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const rules = [
    (row) => [".", "@"].some((mark) => (row.name + mark).startsWith(text + mark)),
    (row) => words.every((word) => row.name.toLowerCase().includes(word)),
    (row) => words.every((word) => row.text.includes(word)),
  ];
  return rules.map((rule) => layers.filter(rule)).find((found) => found.length) ?? [];
}

// Matches begin at the top. When the filter is cleared, the row that was at the top stays there.
function changeFilter() {
  const box = table.parentElement;
  const edge = () => box.getBoundingClientRect().top + box.clientTop + table.tHead.offsetHeight;
  const top = edge();
  const first = [...table.tBodies[0].rows].find((row) => !row.hidden && row.getBoundingClientRect().bottom > top + 1);
  showRows();
  box.scrollTop = 0;
  const isCleared = !byId("filter").value.trim() && !byId("status").value;
  if (isCleared && first && !first.hidden) box.scrollTop = first.getBoundingClientRect().top - edge();
}

function showRows() {
  const text = byId("filter").value.trim();
  const status = byId("status").value;
  const flat = Boolean(sorting || status || text);
  const shown = new Set(flat ? matching(text).filter((row) => !status || row.status === status) : unfoldedRows());
  for (const row of rows) row.element.hidden = !shown.has(row);
  table.classList.toggle("flat", flat);
  byId("fold-all").disabled = byId("unfold-all").disabled = flat;
  byId("count").textContent = `${layers.filter((row) => shown.has(row)).length} of ${layers.length} layers`;
}

function unfoldedRows() {
  let foldedAt = Infinity;
  return rows.filter((row) => {
    if (row.depth > foldedAt) return false;
    foldedAt = isFolded(row) ? row.depth : Infinity;
    return true;
  });
}

function isFolded(row) {
  return row.element.classList.contains("folded");
}

function setFolded(chosen, folded) {
  for (const row of chosen.filter((row) => row.fold)) {
    row.element.classList.toggle("folded", folded);
    row.fold.setAttribute("aria-expanded", !folded);
  }
  showRows();
}

// A figure sorts worst first, then best first, then not at all. Rows without one stay last.
function cycleSorting(header) {
  const key = header.dataset.key;
  const firstSign = "descending" in header.dataset ? -1 : 1;
  if (sorting?.key !== key) sorting = { key, sign: firstSign };
  else sorting = sorting.sign === firstSign ? { key, sign: -firstSign } : null;
  for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
  if (sorting) header.setAttribute("aria-sort", sorting.sign > 0 ? "ascending" : "descending");
  const body = table.tBodies[0];
  body.replaceChildren();
  for (const row of sorting ? [...rows].sort(compareRows) : rows) body.append(row.element);
  showRows();
  table.parentElement.scrollTop = 0;
  table.tHead.scrollIntoView({ block: "nearest" });
}

function compareRows(first, second) {
  const [a, b] = [first[sorting.key], second[sorting.key]];
  if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
  return sorting.sign * (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
}

function reveal(target) {
  byId("filter").value = byId("status").value = "";
  setFolded(rows, false);
  for (const row of rows) row.element.classList.toggle("found", row === target);
  target.element.scrollIntoView({ block: "center" });
  target.element.querySelector("input")?.focus({ preventScroll: true });
}

byId("filter").oninput = byId("status").onchange = changeFilter;
byId("fold-all").onclick = () => setFolded(rows, true);
byId("unfold-all").onclick = () => setFolded(rows, false);
for (const row of rows) if (row.fold) row.fold.onclick = () => setFolded([row], !isFolded(row));
for (const header of table.querySelectorAll("th[data-key]")) header.onclick = () => cycleSorting(header);
showRows();
addEventListener("pageshow", showRows); // going back restores the controls, and fires none of their events

// The plot of drift along the depth

const plotted = layers.filter((row) => row.status === "measured").sort((a, b) => a.order - b.order);

// Where layers are narrower than the pointer, it takes the worst within reach.
function layerAt(event) {
  const box = event.currentTarget.getBoundingClientRect();
  const slot = box.width / plotted.length;
  const index = Math.max(0, Math.min(plotted.length - 1, Math.floor((event.clientX - box.left) / slot)));
  const reach = Math.floor(3 / slot);
  const near = plotted.slice(Math.max(0, index - reach), index + reach + 1);
  return near.reduce((worst, other) => (other.local > worst.local ? other : worst));
}

let pointed = -1;

function pointAt(row) {
  const box = document.querySelector("#depth svg").getBoundingClientRect();
  pointed = plotted.indexOf(row);
  const x = box.left + ((pointed + 0.5) * box.width) / plotted.length;
  byId("readout").textContent = row.readout;
  byId("cursor").hidden = false;
  byId("cursor").style.left = `${x - byId("depth").getBoundingClientRect().left - 1}px`;
}

byId("depth")?.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) pointAt(plotted[Math.max(0, Math.min(plotted.length - 1, pointed + step))]);
  if (event.key === "Enter" && pointed >= 0) reveal(plotted[pointed]);
});

for (const plot of document.querySelectorAll("#depth svg")) {
  plot.onclick = (event) => reveal(layerAt(event));
  plot.onpointerleave = () => (byId("cursor").hidden = true);
  plot.onpointermove = (event) => pointAt(layerAt(event));
}

// The next command. Each box's value was quoted, for a shell or for Python, when the page was written.

const boxes = [...document.querySelectorAll(".offer input")];
const ticked = new Map(); // value -> the search's choices that it undoes

function tick(box, checked) {
  if (checked) ticked.set(box.value, box.dataset.choices.split(" ").filter(Boolean));
  else ticked.delete(box.value);
  for (const other of boxes) other.checked = ticked.has(other.value);
  showCommand();
}

function nextCommand() {
  const data = byId("command").dataset;
  const parts = [data.start, ...ticked.keys()].filter(Boolean);
  return "python" in data && parts.length ? `keep_float=[${parts.join(", ")}]` : parts.join(" ");
}

function totalEffect() {
  const { saved, drift, time } = byId("next").dataset;
  const chosen = [...new Set([...ticked.values()].flat())];
  const total = (shares) => chosen.reduce((sum, number) => sum + Number(shares.split(" ")[number]), 0);
  const gain = Math.round(100 * (1 - Math.sqrt(Math.max(1 - total(drift), 0))));
  const ms = total(time) * saved;
  const cost = ms >= 0.001 ? `, for ${Number(ms.toPrecision(3))} ms` : ", for no measurable time";
  const known = `Together: ${gain ? `about ${gain}` : "under 1"}% less error${saved ? cost : ""}`;
  const without = [...ticked.values()].filter((choices) => !choices.length).length;
  const cause = drift ? "no rounded weight of their own" : "no search weighed the layers";
  const unknown = `No estimate for ${without} of the ${ticked.size} ticked: ${cause}`;
  return [chosen.length && known, without && unknown].filter(Boolean).join(". ");
}

function showCommand() {
  byId("command").textContent = nextCommand();
  byId("effect").textContent = totalEffect();
  byId("copy").disabled = !byId("command").textContent;
  byId("copy").textContent = "Copy";
  byId("copy-here").textContent = `Copy the command (${ticked.size} ticked)`;
  byId("to-command").textContent = ticked.size ? `${ticked.size} ticked: see the command` : "";
  byId("to-command").hidden = byId("copy-here").hidden = !ticked.size;
}

if (boxes.length) {
  for (const box of boxes) {
    box.onchange = () => {
      tick(box, box.checked);
      box.closest("label").after(byId("copy-here")); // one Tab away, wherever the box is
    };
  }
  byId("copy").onclick = byId("copy-here").onclick = ({ target }) => {
    getSelection().selectAllChildren(byId("command")); // for a browser that grants no access to the clipboard
    navigator.clipboard?.writeText(byId("command").textContent).then(() => (target.textContent = "Copied"), () => {});
  };
  addEventListener("pageshow", () => boxes.filter((box) => box.checked).forEach((box) => tick(box, true)));
  showCommand();
}
