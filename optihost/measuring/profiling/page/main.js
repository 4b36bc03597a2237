// The page's state, and the parts that show it. Whatever comes from a model is only ever set as text.

const models = JSON.parse(document.getElementById("data").textContent);
const trees = [];
const UNITS = { seconds: "s", flops: "FLOP", bytes: "B" };
const CARDS = [
  ["request", "seconds", "s"], ["load", "load_seconds", "s"], ["first answer", "first_answer_seconds", "s"],
  ["peak memory", "peak_bytes", "B"], ["arithmetic", "flops", "FLOP"], ["bytes moved", "bytes", "B"],
  ["live tensors", "live_bytes", "B"], ["weights", "weight_bytes", "B"],
];
const FLAME = { rows: 5, height: 24, narrowest: 0.002 };
const MAX_ROWS = 200;
const LARGE_SHARE = 1 / 3;
const isTimed = models[0].seconds !== null;
const state = { model: 0, metric: isTimed ? "seconds" : "flops", grouping: models[1] ? "matches" : "by_op", scope: null, chosen: null, zoom: 1 };

const byId = (id) => document.getElementById(id);
const tree = () => (trees[state.model] ??= scopeTree(models[state.model]));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function amount(number, unit) {
  if (!number) return "";
  const scales = unit === "s" ? [[1, ""], [1e-3, "m"], [1e-6, "µ"]] : [[1e12, "T"], [1e9, "G"], [1e6, "M"], [1e3, "k"], [1, ""]];
  const [size, prefix] = scales.find(([least]) => number >= 0.9995 * least) ?? scales.at(-1);
  return `${Number((number / size).toPrecision(3))} ${prefix}${unit}`;
}

const kind = (item) => item.op ?? `${item.count.toLocaleString("en")} node${item.count === 1 ? "" : "s"}`;
const caption = (item) => [kind(item), amount(item[state.metric], UNITS[state.metric])].filter(Boolean).join(" · ");
const title = (item) => (item.first ? `${item.name}/${item.label}` : item.name || "the whole model");
const origin = (item) => (item.was ? `${item.op} (was ${item.was})` : kind(item));
const dearest = (scope) => scope.members.reduce((best, each) => (best?.[state.metric] >= each[state.metric] ? best : each), null);
const describe = (item) => [title(item), origin(item), ...METRICS.map((key) => amount(item[key], UNITS[key]))].filter(Boolean).join(" · ");
const heat = (share) => `color-mix(in srgb, var(--hot) ${Math.round(85 * Math.sqrt(Math.min(share, 1) || 0))}%, var(--card))`;

function go(item) {
  state.scope = item.members ? item : item.parent;
  state.chosen = item.members ? null : item;
  byId("found").replaceChildren();
  showScope();
}

function tabs(id, key, choices, changed) {
  const buttons = choices.map(([value, label]) => {
    const onclick = () => {
      state[key] = value;
      changed();
    };
    const button = element("button", { onclick, title: label }, label);
    button.setAttribute("aria-pressed", state[key] === value);
    return button;
  });
  byId(id).replaceChildren(...buttons);
}

function showModel() {
  const model = models[state.model];
  const other = models[1 - state.model];
  if (other) tabs("models", "model", models.map((each, index) => [index, `${"AB"[index]}: ${each.model}`]), showModel);
  const shapes = Object.entries(model.input_shapes).map(([key, dims]) => `${key} [${dims?.map((d) => d ?? "?").join(", ") ?? "…"}]`);
  const inputs = shapes.slice(0, 6).join(", ") + (shapes.length > 6 ? ` and ${shapes.length - 6} more` : "");
  const threads = model.threads && `${model.threads} thread${model.threads === 1 ? "" : "s"}`;
  byId("about").textContent = [model.model, model.signature, inputs, threads, ...model.notes].filter(Boolean).join(" · ");
  const cards = CARDS.filter(([, key]) => model[key] !== null).map(([label, key, unit]) => {
    const compared = other?.[key] ? [element("small", {}, `${Math.round((100 * model[key]) / other[key])}% of ${"BA"[state.model]}`)] : [];
    return element("div", {}, element("small", {}, label), element("b", {}, amount(model[key], unit) || "0"), ...compared);
  });
  byId("cards").replaceChildren(...cards);
  // A scope with a small share is only marked, since opening it would hide most of what a reader has come for.
  const { root } = tree();
  const isLarge = (item) => item?.members && item[state.metric] > LARGE_SHARE * root[state.metric];
  state.scope = root;
  while (isLarge(dearest(state.scope))) state.scope = dearest(state.scope);
  state.chosen = dearest(state.scope);
  showScope();
}

function showScope() {
  const metrics = [["seconds", "time"], ["flops", "arithmetic"], ["bytes", "bytes moved"]];
  tabs("metrics", "metric", metrics.slice(isTimed ? 0 : 1), showScope);
  const path = [];
  for (let item = state.scope; item; item = item.parent) path.unshift(item);
  byId("path").replaceChildren(...path.map((item) => element("button", { onclick: () => go(item) }, item.label)));
  showFlame();
  showGraph();
  showTable();
}

function showFlame() {
  const total = state.scope[state.metric];
  const measure = (item) => (total ? item[state.metric] / total : item.count / (state.scope.count || 1));
  const bars = [];
  let rows = 0;
  const add = (item, left, row) => {
    const width = measure(item);
    if (width < FLAME.narrowest || row >= FLAME.rows) return;
    const onclick = () => go(item === state.scope ? (item.parent ?? item) : item);
    const bar = element("div", { onclick, title: describe(item) }, width > 0.03 ? `${item.label} · ${caption(item)}` : "");
    const background = heat(item.members ? 0.12 + 0.2 * width : 0.45 + width);
    Object.assign(bar.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${row * FLAME.height}px`, background });
    bars.push(bar);
    rows = Math.max(rows, row + 1);
    for (const member of item.members ?? []) {
      add(member, left, row + 1);
      left += measure(member);
    }
  };
  add(state.scope, 0, 0);
  byId("flame").replaceChildren(...bars);
  byId("flame").style.height = `${rows * FLAME.height}px`;
}

function showGraph() {
  const most = dearest(state.scope)?.[state.metric];
  const colour = (item) => heat(item[state.metric] / most);
  const view = { ...state, tree: tree(), showsWeights: byId("weights").checked, describe, caption, colour, go };
  const { width, leftOut } = drawGraph(byId("graph"), view);
  const canvas = byId("canvas");
  state.width = width;
  zoom(Math.max(Math.min((canvas.clientWidth - 20) / width, 1), 0.6));
  const omitted = leftOut ? `. ${leftOut} long edges are not drawn` : "";
  byId("details").textContent = describe(state.chosen ?? state.scope) + omitted;
  const focus = (byId("graph").querySelector(".chosen") ?? byId("graph").querySelector("g"))?.getBoundingClientRect();
  const frame = canvas.getBoundingClientRect();
  if (focus) canvas.scrollBy(focus.x + focus.width / 2 - frame.x - frame.width / 2, focus.y - frame.y - frame.height / 2);
}

function zoom(scale) {
  state.zoom = scale;
  byId("graph").style.width = `${state.width * scale}px`;
}

const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));

function showMatches() {
  const { metric } = state;
  const sorted = [...models[0].matches].sort((a, b) => Math.max(...b[metric]) - Math.max(...a[metric]));
  const rows = sorted.map(({ ops: [old, now], places, [metric]: amounts }) =>
    row("td", [old === now ? old : `${old} → ${now}`, String(places), ...amounts.map((each) => amount(each, UNITS[metric]))]));
  byId("table").replaceChildren(row("th", ["ops in A → in B", "places", "in A", "in B"]), ...rows);
}

function showTable() {
  const groupings = [["matches", "A → B"], ["by_op", "ops"], ["by_layer", "layers"], ["by_node", "nodes in this scope"]];
  tabs("groupings", "grouping", groupings.slice(models[1] ? 0 : 1), showTable);
  const { scope, metric, grouping } = state;
  if (grouping === "matches") return showMatches();
  const isNodes = grouping === "by_node";
  const all = isNodes ? tree().walk.slice(scope.place, scope.place + scope.count) : [...models[state.model][grouping]];
  const shown = all.sort((a, b) => b[metric] - a[metric]).slice(0, MAX_ROWS);
  const other = isNodes ? undefined : models[1 - state.model]?.[grouping];
  const others = other && new Map(other.map((share) => [share.name, share]));
  const keys = METRICS.slice(isTimed ? 0 : 1);
  const labels = ["time", "arithmetic", "bytes moved"].slice(isTimed ? 0 : 1);
  const rows = shown.map((item) => {
    const compared = others ? [amount(others.get(item.name)?.[metric], UNITS[metric])] : [];
    const name = item.name.startsWith(`${scope.name}/`) ? item.name.slice(scope.name.length + 1) : item.name;
    const made = row("td", [name, item.op ?? String(item.nodes), ...keys.map((key) => amount(item[key], UNITS[key])), ...compared]);
    if (item.was) made.children[1].append(element("small", {}, `was ${item.was}`));
    const end = `${(100 * item[metric]) / (shown[0][metric] || 1)}%`;
    made.firstChild.style.background = `linear-gradient(to right, ${heat(0.25)} ${end}, transparent ${end})`;
    return Object.assign(made, { className: "link", onclick: () => (isNodes ? go(item) : search(item.name, true)) });
  });
  const headings = ["name", isNodes ? "op" : "nodes", ...labels, ...(others ? [`in ${"BA"[state.model]}`] : [])];
  byId("table").replaceChildren(row("th", headings), ...rows);
}

function search(text, isTyped = false) {
  if (isTyped) byId("search").value = text;
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (leaf) => words.every((word) => (leaf.text ??= `${leaf.name} ${leaf.op} ${leaf.was}`.toLowerCase()).includes(word));
  const found = words.length ? tree().leaves.filter(matches).sort((a, b) => b[state.metric] - a[state.metric]) : [];
  const buttons = found.slice(0, 50).map((leaf) => element("button", { onclick: () => go(leaf) }, `${leaf.name} · ${caption(leaf)}`));
  const count = element("small", {}, `${found.length.toLocaleString("en")} found`);
  byId("found").replaceChildren(...(words.length ? [count, ...buttons] : []));
}

byId("search").oninput = (event) => search(event.target.value);
byId("search").onkeydown = (event) => event.key === "Enter" && byId("found").querySelector("button")?.click();
byId("weights").onchange = showGraph;
byId("in").onclick = () => zoom(state.zoom * 1.3);
byId("out").onclick = () => zoom(state.zoom / 1.3);
byId("canvas").onpointermove = (event) => event.buttons === 1 && byId("canvas").scrollBy(-event.movementX, -event.movementY);
showModel();
