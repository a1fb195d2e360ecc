"use strict";

const byId = (id) => document.getElementById(id);
const table = byId("layers");
const scroller = table.parentElement;
const rows = [...table.tBodies[0].rows].map(readRow);
const layers = rows.filter((row) => row.status);
const collator = new Intl.Collator("en", { numeric: true });
let sorting = null; // or { key, sign }; without one the table is the outline
let listed = rows; // in the table's order

// A filter reaches into folded blocks, so its matches have folds of their own.
const folds = { outline: new Set(), matches: new Set() };
const isFiltered = () => Boolean(byId("filter").value.trim() || byId("status").value);
const folded = () => (isFiltered() ? folds.matches : folds.outline);

function readRow(element) {
  const [name, type, precision, local, error] = [...element.cells].map((cell) => cell.textContent);
  const number = (text) => (text === "inf" ? Infinity : text && Number(text));
  const data = element.dataset;
  for (const control of element.querySelectorAll("button, input")) control.tabIndex = -1;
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
    text: [name, type, precision, element.querySelector(".note").textContent].join("\n").toLowerCase(),
  };
}

const path = [];
for (const row of rows) {
  path.length = row.depth;
  row.blocks = [...path]; // those that hold it
  path.push(row);
}

// The table

// The closest match wins: a whole name, with what it holds; then a part of a name; then any column.
function matching(text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const rules = [
    (row) => [".", "@"].some((mark) => (row.name + mark).startsWith(text + mark)),
    (row) => words.every((word) => row.name.toLowerCase().includes(word)),
    (row) => words.every((word) => row.text.includes(word)),
  ];
  return rules.map((rule) => rows.filter(rule)).find((found) => found.length) ?? [];
}

function showRows() {
  const status = byId("status").value;
  const isWanted = (row) => (status ? row.status === status : row.status || !sorting);
  const found = new Set(matching(byId("filter").value.trim()).filter(isWanted));
  const blocks = new Set([...found].flatMap((row) => row.blocks).filter((row) => found.has(row)));
  const closed = new Set([...folded()].filter((row) => !sorting && blocks.has(row)));
  for (const row of rows) {
    row.element.hidden = !found.has(row) || row.blocks.some((block) => closed.has(block));
    if (!row.fold) continue;
    row.fold.hidden = !blocks.has(row);
    row.fold.setAttribute("aria-expanded", !closed.has(row));
    row.element.classList.toggle("folded", closed.has(row));
  }
  table.classList.toggle("flat", Boolean(sorting));
  byId("fold-all").disabled = byId("unfold-all").disabled = Boolean(sorting) || !blocks.size;
  byId("count").textContent = `${layers.filter(isShown).length} of ${layers.length} layers`;
  if (!current || !isShown(current)) makeCurrent(listed.find(isShown));
}

function isShown(row) {
  return !row.element.hidden;
}

function setFolded(chosen, isFolded) {
  for (const row of chosen) isFolded ? folded().add(row) : folded().delete(row);
  showRows();
}

// Matches begin at the top. While the filter is being deleted, the row that was at the top stays there.
let place = { filter: "", row: null, scrollTop: 0 };

function changeFilter() {
  const filter = byId("filter").value.trim();
  const edge = () => scroller.getBoundingClientRect().top + scroller.clientTop + table.tHead.offsetHeight;
  const top = edge();
  const isDeleting = !isFiltered() || (filter !== place.filter && place.filter.includes(filter));
  const kept = scroller.scrollTop === place.scrollTop && place.row;
  const row = isDeleting && (kept || listed.find((x) => isShown(x) && x.element.getBoundingClientRect().bottom > top + 1));
  folds.matches.clear();
  setFolded(row && !isFiltered() ? row.blocks : [], false);
  scroller.scrollTop = 0;
  if (row && isShown(row)) {
    scroller.scrollTop = row.element.getBoundingClientRect().top - edge();
    makeCurrent(row);
  }
  place = { filter, row: isFiltered() && row, scrollTop: scroller.scrollTop };
}

// A figure sorts worst first, then best first, then not at all.
function cycleSorting(header) {
  const key = header.dataset.key;
  const firstSign = "descending" in header.dataset ? -1 : 1;
  sortBy(sorting?.key !== key ? { key, sign: firstSign } : sorting.sign === firstSign ? { key, sign: -firstSign } : null);
  scroller.scrollTop = 0;
  table.tHead.scrollIntoView({ block: "nearest" });
}

function sortBy(order) {
  sorting = order;
  for (const header of table.tHead.rows[0].cells) {
    if (sorting && header.dataset.key === sorting.key) header.ariaSort = sorting.sign > 0 ? "ascending" : "descending";
    else header.removeAttribute("aria-sort");
  }
  listed = sorting ? [...rows].sort(compareRows) : rows;
  table.tBodies[0].replaceChildren();
  for (const row of listed) table.tBodies[0].append(row.element);
  showRows();
  makeCurrent(listed.find(isShown));
}

// Rows without the figure stay last. A block gains as much as all its layers, so by gain it follows the layers.
function compareRows(first, second) {
  const [a, b] = [first[sorting.key], second[sorting.key]];
  if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
  const blocksLast = sorting.key === "gain" && Boolean(first.fold) - Boolean(second.fold);
  return blocksLast || sorting.sign * (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
}

function reveal(target) {
  byId("filter").value = byId("status").value = "";
  place = { filter: "" };
  setFolded(target.blocks, false);
  for (const row of rows) row.element.classList.toggle("found", row === target);
  target.element.scrollIntoView({ block: "center" });
  target.element.focus({ preventScroll: true });
}

// Tab stops at one row alone, so that a single press gets past the table.
let current = null;

function makeCurrent(row) {
  if (current) current.element.tabIndex = -1;
  current = row;
  if (current) current.element.tabIndex = 0;
}

function pressInTable(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const shown = listed.filter(isShown);
  const step = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
  if (step) {
    const { element } = shown[Math.max(0, Math.min(shown.length - 1, shown.indexOf(current) + step))];
    element.focus({ preventScroll: true });
    element.scrollIntoView({ block: "nearest" });
  } else if (event.key === "ArrowLeft" || event.key === "ArrowRight") {
    setFolded([current], event.key === "ArrowLeft");
  } else if (event.key === " " && event.target === current.element) {
    current.element.querySelector("input")?.click();
  } else return;
  event.preventDefault();
}

byId("filter").oninput = byId("status").onchange = changeFilter;
byId("fold-all").onclick = () => setFolded(rows, true);
byId("unfold-all").onclick = () => setFolded(rows, false);
table.tBodies[0].onkeydown = pressInTable;
for (const row of rows) {
  row.element.addEventListener("focusin", () => makeCurrent(row));
  if (row.fold) row.fold.onclick = () => setFolded([row], !folded().has(row));
}
for (const header of table.querySelectorAll("th[data-key]")) header.onclick = () => cycleSorting(header);
showRows();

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
  if (event.key === "Enter") reveal(plotted[Math.max(pointed, 0)]);
});

for (const plot of document.querySelectorAll("#depth svg")) {
  plot.onclick = (event) => reveal(layerAt(event));
  plot.onpointerleave = () => (byId("cursor").hidden = true);
  plot.onpointermove = (event) => pointAt(layerAt(event));
}

// The next command. Each value was quoted, for a shell or for Python, when the page was written.

const boxes = [...document.querySelectorAll(".offer input")];
const mixes = [...document.querySelectorAll(".mix input")];
const ticked = new Map(); // value -> the search's choices that it undoes

function tick(box, checked) {
  if (checked) ticked.set(box.value, box.dataset.choices.split(" ").filter(Boolean));
  else ticked.delete(box.value);
  for (const other of boxes) other.checked = ticked.has(other.value);
  showCommand();
}

function nextCommand() {
  const { start, kept } = byId("next").dataset;
  const budget = mixes.find((mix) => mix.checked)?.value ?? start;
  if (kept === undefined) return [budget, ...ticked.keys()].filter(Boolean).join(" ");
  const names = [kept, ...ticked.keys()].filter(Boolean);
  return [budget, names.length && `keep_float=[${names.join(", ")}]`].filter(Boolean).join(", ");
}

function totalEffect() {
  const { drift, time } = byId("next").dataset;
  const chosen = [...new Set([...ticked.values()].flat())];
  const total = (shares) => chosen.reduce((sum, number) => sum + Number(shares.split(" ")[number]), 0);
  const gain = Math.round(100 * (1 - Math.sqrt(Math.max(1 - total(drift), 0))));
  const cost = time && `, for ${Math.round(100 * total(time)) || "under 1"}% more time`;
  const known = `Together: ${gain ? `about ${gain}` : "under 1"}% less error${cost}`;
  const without = [...ticked.values()].filter((choices) => !choices.length).length;
  const cause = drift ? "no rounded weight of their own" : "no search weighed the layers";
  const unknown = `No estimate for ${without} of the ${ticked.size} ticked: ${cause}`;
  return [chosen.length && known, without && unknown].filter(Boolean).join(". ");
}

// Once it differs from this result's, it stays in view.
function showCommand() {
  if (!byId("next")) return;
  byId("command").textContent = nextCommand();
  byId("effect").textContent = totalEffect();
  byId("copy").disabled = !byId("command").textContent;
  byId("copy").textContent = "Copy";
  byId("next").classList.toggle("changed", ticked.size > 0 || mixes.some((mix) => mix.checked && !mix.defaultChecked));
  byId("command").scrollTop = byId("command").scrollHeight; // what is new stands at its end
  for (const dot of document.querySelectorAll(".dot")) dot.classList.toggle("picked", dot.control.checked);
}

for (const box of boxes) box.onchange = () => tick(box, box.checked);
for (const mix of mixes) mix.onchange = showCommand;
if (byId("next")) {
  byId("command").tabIndex = -1;
  byId("copy").onclick = ({ target }) => {
    getSelection().selectAllChildren(byId("command")); // for a browser that grants no access to the clipboard
    navigator.clipboard?.writeText(byId("command").textContent).then(() => (target.textContent = "Copied"), () => {});
  };
}
showCommand();

// Going back. A page that is reloaded may be another result's, so it starts afresh.

function save() {
  const numbers = (set) => rows.flatMap((row, number) => (set.has(row) ? [number] : []));
  return {
    sorting,
    filter: byId("filter").value,
    status: byId("status").value,
    folds: Object.entries(folds).map(([name, set]) => [name, numbers(set)]),
    ticked: [...ticked.keys()],
    mix: mixes.findIndex((mix) => mix.checked),
    scrollTop: scroller.scrollTop,
    scrollY,
  };
}

function restore(saved) {
  byId("filter").value = place.filter = saved.filter;
  byId("status").value = saved.status;
  for (const [name, numbers] of saved.folds) folds[name] = new Set(numbers.map((number) => rows[number]));
  sortBy(saved.sorting);
  if (mixes[saved.mix]) mixes[saved.mix].checked = true;
  for (const value of saved.ticked) tick(boxes.find((box) => box.value === value), true);
  showCommand();
  scroller.scrollTop = saved.scrollTop;
  scrollTo(0, saved.scrollY);
}

try {
  const key = `nnexport ${location.pathname}`;
  const saved = sessionStorage.getItem(key);
  addEventListener("pagehide", () => sessionStorage.setItem(key, JSON.stringify(save())));
  if (saved && performance.getEntriesByType("navigation")[0]?.type === "back_forward") restore(JSON.parse(saved));
} catch {
  // A sandboxed frame has no storage.
}
