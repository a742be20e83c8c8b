function showAttention(figure) {
  const {tokens, heads} = patterns[figure.dataset.id], choice = figure.querySelector("select");
  let query = tokens.length - 1;
  const buttons = tokens.map((token, index) => {
    const button = document.createElement("button");
    button.append(token.replaceAll("\n", "\\n"), document.createElement("small"));
    button.onclick = button.onmouseenter = button.onfocus = () => { query = index; paint(); };
    return button;
  });

  function paint() {
    heads[choice.value][query].forEach((weight, key) => {
      buttons[key].style.setProperty("--weight", weight);
      buttons[key].setAttribute("aria-pressed", key === query);
      buttons[key].lastChild.textContent = key <= query ? weight.toFixed(2) : "";
    });
  }

  choice.append(...Object.keys(heads).map(head => new Option(head.split("@")[0], head)));
  choice.onchange = paint;
  figure.querySelector("p").append(...buttons);
  paint();
}

document.querySelectorAll(".attention").forEach(showAttention);
const tooltip = {theme: matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"};
const drawn = [...document.querySelectorAll(".plot")].map(plot =>
  vegaEmbed(plot, charts[plot.dataset.id], {actions: false, renderer: "svg", tooltip}));
Promise.all(drawn).then(() => {
  document.body.dataset.drawn = drawn.length;
  document.getElementById(location.hash.slice(1))?.scrollIntoView();  // The plots have moved it.
});
