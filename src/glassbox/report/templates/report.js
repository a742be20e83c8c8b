function showAttention(figure) {
  const {tokens, heads, queries = {}} = patterns[figure.dataset.id], choice = figure.querySelector("select");
  let query;
  const buttons = tokens.map((token, index) =>
    element("button", {onclick: () => paint(index)}, token.replaceAll("\n", "\\n"), element("small", {})));
  function paint(index) {
    query = index;
    heads[choice.value][query].forEach((weight, key) => {
      buttons[key].style.setProperty("--weight", weight);
      buttons[key].setAttribute("aria-pressed", key === query);
      buttons[key].lastChild.textContent = key <= query ? weight.toFixed(2) : "";
    });
  }
  const names = Object.keys(heads).sort((one, other) => one.localeCompare(other, "en", {numeric: true}));
  choice.append(...names.map(head => new Option(head)));
  choice.onchange = () => paint(queries[choice.value] ?? query ?? tokens.length - 1);
  figure.querySelector("p").append(...buttons);
  choice.onchange();
}

// A step, its sites and its evidence share a key. Pointing lights them up, and a click or a tap keeps them lit.
const keysOf = target => target.closest?.("[data-keys]")?.dataset.keys.split(" ").filter(Boolean) ?? [];
let chosen = [];
function light(keys) {
  const lit = keys.length ? keys : chosen;
  for (const each of document.querySelectorAll("[data-keys]")) {
    each.classList.toggle("lit", keysOf(each).some(key => lit.includes(key)));
  }
}
addEventListener("mouseover", event => light(keysOf(event.target)));
addEventListener("focusin", event => light(keysOf(event.target)));
addEventListener("click", event => {
  const link = event.target.closest("a"), keys = keysOf(event.target);
  if (keys.length || !link) light(chosen = keys);
  if (keys.length && link?.getAttribute("href").endsWith("circuit")) {
    const card = [...document.querySelectorAll(".card.lit")].find(each => each.getBoundingClientRect().width);
    if (card) event.preventDefault();
    card?.scrollIntoView({block: "center"});
  }
});

async function draw(plot) {
  const tooltip = {theme: matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"};
  const {view} = await vegaEmbed(plot, charts[plot.dataset.id], {actions: false, renderer: "svg", tooltip});
  // A finger cannot hover, so a tap writes the tooltip's text under the plot.
  view.addEventListener("click", (_, item) => {
    const parts = Object.entries(item?.tooltip ?? {}).map(([name, value]) => `${name}: ${value}`);
    plot.closest("figure").querySelector("output").textContent = parts.join("; ");
  });
}

const hinted = new ResizeObserver(entries => entries.forEach(({target}) => {
  const hint = target.previousElementSibling?.matches(".hint") ? target.previousElementSibling : null;
  const overflows = target.scrollWidth > target.clientWidth + 1;
  if (overflows && !hint) target.before(element("p", {className: "hint"}, "↔ This goes on sideways."));
  if (overflows && !hint && target.matches(".from-the-end")) target.scrollLeft = target.scrollWidth;
  if (!overflows) hint?.remove();
}));

document.querySelectorAll(".attention").forEach(showAttention);
document.querySelectorAll(".graph").forEach(showGraph);
Promise.all([...document.querySelectorAll(".plot")].map(draw)).then(drawn => {
  document.querySelectorAll(".wide").forEach(each => hinted.observe(each));
  document.body.dataset.drawn = drawn.length;
  document.getElementById(location.hash.slice(1))?.scrollIntoView();  // The plots have moved it.
});
