const signed = value => (value < 0 ? "−" : "+") + Math.abs(value).toFixed(2);
const quoted = tokens => tokens.map(token => JSON.stringify(token)).join(", ");

function showGraph(figure) {
  const {tokens, nodes, edges, groups, group_edges: links, answer} = graphs[figure.dataset.id];
  const frame = figure.querySelector(".wide"), panel = figure.querySelector("section");
  const largest = Math.max(...groups.map(group => Math.abs(group.influence)));
  const wires = document.createElementNS("http://www.w3.org/2000/svg", "svg");

  const buttons = groups.map((group, index) => {
    const [first, last] = group.layers, layers = first === last ? first : `${first}-${last}`;
    const label = group.kind === "embedding" ? "embed" : `${group.kind} ${layers}`;
    const reading = group.reads === null ? "" : ` ←${tokens[group.reads].trim()}`;
    const button = element("button", {title: group.name, onclick: () => choose(index)},
      label, element("small", {}, signed(group.influence) + reading));
    button.classList.toggle("opposes", group.influence < 0);
    button.classList.toggle("doubtful", !group.is_borne_out);
    button.style.setProperty("--weight", Math.abs(group.influence) / largest);
    return button;
  });

  // The embeddings have the lowest row, and the layers are divided among three more.
  const depth = 1 + Math.max(...groups.map(group => group.layers[1]));
  const rowOf = group => group.kind === "embedding" ? 0 : 1 + Math.floor(3 * group.layers[0] / depth);
  const positions = [...new Set(groups.map(group => group.position))].sort((one, other) => one - other);
  const lines = ["tokens", "early", "middle", "late"].map((name, row) => element("tr", {}, element("th", {}, name),
    ...positions.map(position => element("td", {}, element("div", {},
      ...buttons.filter((_, index) => rowOf(groups[index]) === row && groups[index].position === position))))));
  const footer = element("tr", {}, element("th", {}),
    ...positions.map(position => element("th", {}, tokens[position].replaceAll("\n", "\\n"), element("small", {}, position))));
  frame.append(element("table", {}, element("tbody", {}, ...lines.reverse()), element("tfoot", {}, footer)), wires);

  function wire({sender, receiver, value}) {
    const line = document.createElementNS(wires.namespaceURI, "line"), origin = wires.getBoundingClientRect();
    [sender, receiver].forEach((end, number) => {
      const box = buttons[end].getBoundingClientRect();
      line.setAttribute(`x${number + 1}`, box.x + box.width / 2 - origin.x);
      line.setAttribute(`y${number + 1}`, (number ? box.bottom : box.top) - origin.y);
    });
    line.setAttribute("stroke-width", 1 + 8 * Math.abs(value) / largest);
    line.classList.toggle("opposes", value < 0);
    return line;
  }

  function neighbours(title, own, end) {
    const items = own.map(link => element("li", {}, `${signed(link.value)} `,
      element("button", {onclick: () => choose(link[end])}, groups[link[end]].name)));
    return items.length ? [element("p", {}, element("strong", {}, title)), element("ul", {}, ...items)] : [];
  }

  function member(node) {
    const into = edges.filter(edge => nodes[edge.receiver] === node).slice(0, 4);
    const inputs = into.map(edge => `${nodes[edge.sender].site} (${signed(edge.value)})`).join(", ");
    return element("li", {}, `${node.site}: ${signed(node.influence)}${inputs && `, from ${inputs}`}`);
  }

  function choose(index) {
    const group = groups[index], {lost, probability, says} = group.test;
    const [inputs, outputs] = ["receiver", "sender"].map(end => links.filter(link => link[end] === index));
    const members = nodes.filter(node => node.group === index).sort((one, other) => Math.abs(other.influence) - Math.abs(one.influence));
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    wires.replaceChildren(...[...inputs, ...outputs].map(wire));
    panel.replaceChildren(
      element("h3", {}, group.name),
      element("p", {}, `Its estimated influence is ${signed(group.influence)} logits, and it writes ${signed(group.score)} straight to the answer. `,
        `With it set to zero, the logit really changes by ${signed(-lost)}, ${quoted([answer])} gets ${(100 * probability).toFixed(1)}%, `,
        `and the model says ${quoted([says])}. `, element("strong", {}, group.is_borne_out ? "That bears it out." : "That does not bear it out.")),
      element("p", {}, `Read as logits, it raises ${quoted(group.promotes)} and lowers ${quoted(group.suppresses)}. In early layers such a reading says little.`),
      element("p", {}, element("strong", {}, "It is most active in")),
      element("ul", {}, ...group.examples.map(({before, token, activity}) =>
        element("li", {}, before, element("mark", {}, token), ` (${activity.toFixed(2)} of its activity here)`))),
      ...neighbours("It reads", inputs, "sender"),
      ...neighbours("It feeds", outputs, "receiver"),
      element("details", {}, element("summary", {}, `Its nodes (${members.length})`), element("ul", {}, ...members.map(member))));
  }
  choose(groups.reduce((best, group, index) => group.score > groups[best].score ? index : best, 0));
}

