const form = document.getElementById("query");
const distinct = values => [...new Set(values)];
const range = count => [...Array(count).keys()];
const weightsOf = entry => entry.backend === "local-full" ? entry.model : `${entry.model} on ${entry.backend}`;

function cell(tag, text, share, properties) {
  const made = element(tag, properties, text);
  made.style.setProperty("--share", share);
  return element("td", {}, made);
}

function grid(caption, columns, rows, cellAt) {
  const header = element("tr", {}, ...["", ...columns].map(label => element("th", {}, label)));
  const lines = rows.map((label, row) =>
    element("tr", {}, element("th", {}, label), ...columns.map((_, column) => cellAt(row, column))));
  const table = element("div", {className: "wide"}, element("table", {className: "grid"}, header, ...lines));
  return element("figure", {}, table, element("figcaption", {}, caption));
}

function headMap(shown, all) {
  const heads = all.flatMap(entry => entry.sites).filter(site => /^\d+\.\d+$/.test(site));
  if (!heads.length) return "";
  const [layers, columns] = [0, 1].map(part => range(1 + Math.max(...heads.map(head => +head.split(".")[part]))));
  return grid("Circuits that use each head, by layer (down) and head. Choose one.", columns, layers, (layer, head) => {
    const site = `${layer}.${head}`, users = shown.filter(entry => entry.sites.includes(site));
    const title = `${site}: ${users.map(entry => entry.behavior).join(", ") || "none"}`;
    const onclick = () => { form.site.value = form.site.value === site ? "" : site; remember(); };
    return cell("button", users.length || "", users.length / shown.length, {title, onclick});
  });
}

function overlaps(shown) {
  const labels = shown.map((entry, number) => `${entry.behavior} ${number + 1}`);
  const numbers = shown.map((_, number) => number + 1);
  return grid("Sites that two circuits share. The diagonal is their size.", numbers, labels, (row, column) => {
    const [one, other] = [shown[row], shown[column]], both = one.sites.filter(site => other.sites.includes(site));
    const title = `${one.behavior} and ${other.behavior}: ${both.join(", ") || "none"}`;
    return cell("span", both.length || "", both.length / distinct([...one.sites, ...other.sites]).length, {title});
  });
}

function checkTable(checks) {
  const line = (tag, cells) => element("tr", {}, ...cells.map(text => element(tag, {}, text)));
  const lines = Object.entries(checks).map(([name, {value, interval, threshold, passed}]) => line("td", [
    name,
    (value?.toFixed(3) ?? "none") + (interval ? ` [${interval.map(end => end.toFixed(3)).join(", ")}]` : ""),
    threshold,
    passed ? "passed" : "FAILED",
  ]));
  const header = line("th", ["Check", "Value [95% interval]", "Threshold", "Result"]);
  return lines.length ? element("div", {className: "wide"}, element("table", {}, header, ...lines)) : "";
}

function card(entry) {
  const accuracy = entry.accuracy === null ? "" : `, accuracy ${entry.accuracy.toFixed(2)}`;
  const failed = Object.keys(entry.checks).filter(name => !entry.checks[name].passed);
  const explains = entry.explains ? `, explains ${entry.explains}` : "";
  const steps = entry.steps?.total ? ` (${entry.steps.confirmed} of ${entry.steps.total} steps confirmed)` : "";
  const outcome = `: ${entry.verdict}${explains}${steps}${failed.length ? ` (fails ${failed.join(", ")})` : ""}${accuracy}`;
  const link = entry.report ? [". ", element("a", {href: entry.report}, "The report")] : [];
  return element("details", {},
    element("summary", {}, element("strong", {}, entry.behavior), `${outcome}, ${entry.circuit.length} sites`, ...link),
    element("p", {}, `${entry.about} Area: ${entry.area}. Mechanism: ${entry.mechanism}.`),
    checkTable(entry.checks),
    element("p", {}, `Circuit: ${entry.circuit.join(", ") || "none"}.`),
    element("ul", {}, ...entry.caveats.map(caveat => element("li", {}, caveat))),
    entry.predict ? element("p", {}, "The program's comments are the scientist's words, which the report checks.") : "",
    entry.predict ? element("pre", {}, entry.predict) : "");
}

function matches(entry) {
  const site = form.site.value.trim().split("@")[0].replace(/\.([qkv]|in)$/, "").replace(/^L(\d+)H(\d+)$/i, "$1.$2");
  return `${entry.behavior} ${entry.area} ${entry.about}`.toLowerCase().includes(form.behavior.value.toLowerCase())
    && ["model", "verdict"].every(name => ["", entry[name]].includes(form[name].value))
    && (!site || entry.sites.includes(site));
}

function draw() {
  const found = entries.filter(matches);
  document.getElementById("count").textContent = `${found.length} of ${entries.length} entries`;
  document.getElementById("models").replaceChildren(...distinct(found.map(weightsOf)).map(weights => {
    const [all, own] = [entries, found].map(some => some.filter(entry => weightsOf(entry) === weights));
    const circuits = own.filter(entry => entry.sites.length);
    const maps = circuits.length ? [headMap(circuits, all), overlaps(circuits)] : [];
    return element("section", {}, element("h2", {}, weights), element("div", {className: "maps"}, ...maps), ...own.map(card));
  }));
}

// The filters live in the address, so a link or the Back button brings them and their entries together.
function remember() {
  const chosen = [...new FormData(form)].filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(chosen)}`);
  draw();
}

function recall() {
  const chosen = new URLSearchParams(location.hash.slice(1));
  for (const field of form.elements) field.value = chosen.get(field.name) ?? "";
  draw();
}

for (const name of ["model", "verdict"]) {
  form[name].append(...distinct(entries.map(entry => entry[name])).sort().map(value => element("option", {}, value)));
}
form.addEventListener("input", remember);
addEventListener("pageshow", recall);
addEventListener("hashchange", recall);
form.addEventListener("submit", event => event.preventDefault());
recall();
