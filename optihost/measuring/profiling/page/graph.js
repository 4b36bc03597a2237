// Draws the members of one scope, and what they read from outside it. dagre places them.

const BOX = { width: 188, height: 38 };
const MAX_OUTSIDE = 8;
const MAX_EDGES = 400;

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function shortened(label, room) {
  return label.length <= room ? label : `${label.slice(0, room / 2 - 1)}…${label.slice(-room / 2)}`;
}

function layOut(tree, scope, isShown) {
  const layout = new dagre.graphlib.Graph().setGraph({ nodesep: 14, ranksep: 22, edgesep: 8, marginx: 12, marginy: 12 });
  const ids = new Map();
  const add = (item) => {
    ids.set(item, String(ids.size));
    layout.setNode(ids.get(item), { ...BOX, item });
  };
  scope.members.filter(isShown).forEach(add);
  const room = ids.size + MAX_OUTSIDE;
  for (const member of scope.members.filter(isShown)) {
    for (const leaf of tree.walk.slice(member.place, member.place + member.count)) {
      for (const input of leaf.inputs.map((number) => tree.leaves[number])) {
        if (holds(member, input) || !isShown(input) || layout.edgeCount() >= MAX_EDGES) continue;
        const source = standIn(scope, input);
        if (!ids.has(source) && ids.size < room) add(source);
        if (ids.has(source)) layout.setEdge(ids.get(source), ids.get(member), {});
      }
    }
  }
  // An edge costs dagre a node for each rank that it crosses, so one value that a long chain reads would take minutes.
  const order = new Map(layout.nodes().map((id, position) => [id, position]));
  const span = (edge) => Math.min(Math.abs(order.get(edge.w) - order.get(edge.v)), scope.members.length);
  const longestLast = layout.edges().sort((a, b) => span(a) - span(b));
  let budget = 3000;
  let leftOut = 0;
  for (const edge of longestLast) {
    if ((budget -= span(edge)) < 0 && ++leftOut) layout.removeEdge(edge);
  }
  dagre.layout(layout);
  return { layout, leftOut };
}

// `view` says what is open and chosen, how to describe and colour an item, and what a click does.
function drawGraph(svg, view) {
  const isShown = (item) => view.showsWeights || !item.isWeight || (view.chosen && holds(item, view.chosen));
  const { layout, leftOut } = layOut(view.tree, view.scope, isShown);
  const size = layout.nodeCount() ? layout.graph() : { width: 1, height: 1 };
  const tip = svgElement("path", { d: "M0 0L6 3L0 6z" });
  const marker = { id: "tip", markerWidth: 6, markerHeight: 6, refX: 6, refY: 3, orient: "auto" };
  svg.setAttribute("viewBox", `0 0 ${size.width} ${size.height}`);
  svg.replaceChildren(svgElement("marker", marker, tip));
  for (const edge of layout.edges()) {
    const points = layout.edge(edge).points.map(({ x, y }) => `${x} ${y}`);
    svg.append(svgElement("path", { d: `M${points.join("L")}`, "marker-end": "url(#tip)" }));
  }
  for (const { x, y, item } of layout.nodes().map((id) => layout.node(id))) {
    const isOutside = item.parent !== view.scope;
    const kinds = [item.members && "scope", isOutside && "outside", item === view.chosen && "chosen"];
    const fill = isOutside ? "var(--paper)" : view.colour(item);
    const box = svgElement(
      "g",
      { class: kinds.filter(Boolean).join(" "), transform: `translate(${x - BOX.width / 2} ${y - BOX.height / 2})` },
      svgElement("title", {}, view.describe(item)),
      svgElement("rect", { ...BOX, rx: item.members ? 10 : 3, style: `fill: ${fill}` }),
      svgElement("text", { x: BOX.width / 2, y: 16 }, shortened(item.label, 24)),
      svgElement("text", { x: BOX.width / 2, y: 30 }, shortened(view.caption(item), 32)),
    );
    box.addEventListener("click", () => view.go(item));
    svg.append(box);
  }
  return { width: size.width, leftOut };
}
