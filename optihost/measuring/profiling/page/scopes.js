"use strict";
// The tree of name scopes. A scope with many members is split into runs, so that every view has few things to draw.

const MAX_MEMBERS = 160;
const MAX_DEPTH = 40;
const METRICS = ["seconds", "flops", "bytes"];
const WEIGHT_OPS = new Set(["Const", "VarHandleOp", "ReadVariableOp", "VariableV2", "NoOp"]);

// Returns the root and the leaves. A leaf is a node of the model, and `place` is its position in a walk of the tree.
function scopeTree(model) {
  const root = { label: "all", name: "", members: [], scopes: new Map() };
  const leaves = model.nodes.map(([name, op, seconds, flops, bytes, inputs, was]) => {
    const parts = name.split("/");
    const label = parts.splice(Math.min(parts.length - 1, MAX_DEPTH)).join("/");
    let scope = root;
    for (const part of parts) {
      if (!scope.scopes.has(part)) {
        const inner = { label: part, name: scope.name ? `${scope.name}/${part}` : part, members: [], scopes: new Map() };
        scope.scopes.set(part, inner);
        scope.members.push(inner);
      }
      scope = scope.scopes.get(part);
    }
    const leaf = { label, name, op: model.ops[op], seconds, flops, bytes, inputs, was, count: 1 };
    leaf.isWeight = WEIGHT_OPS.has(leaf.op);
    scope.members.push(leaf);
    return leaf;
  });
  const walk = [];
  complete(root, walk);
  return { root, leaves, walk };
}

function complete(item, walk) {
  item.place = walk.length;
  if (!item.members) {
    walk.push(item);
    return;
  }
  // A scope that holds only another scope is one step for the reader.
  while (item.parent && item.members.length === 1 && item.members[0].members) {
    const [only] = item.members;
    Object.assign(item, { label: `${item.label}/${only.label}`, name: only.name, members: only.members });
  }
  while (item.members.length > MAX_MEMBERS) item.members = runs(item);
  for (const member of item.members) {
    member.parent = item;
    complete(member, walk);
  }
  for (const key of [...METRICS, "count"]) item[key] = item.members.reduce((sum, member) => sum + member[key], 0);
  item.isWeight = item.members.every((member) => member.isWeight);
}

function runs(scope) {
  const length = Math.min(Math.ceil(Math.sqrt(scope.members.length)), MAX_MEMBERS / 2);
  const found = [];
  for (let start = 0; start < scope.members.length; start += length) {
    const members = scope.members.slice(start, start + length);
    const first = members[0].first ?? members[0].label;
    const last = members.at(-1).last ?? members.at(-1).label;
    found.push({ label: `${first} … ${last}`, name: scope.name, first, last, members });
  }
  return found;
}

function holds(scope, item) {
  return scope.place <= item.place && item.place < scope.place + scope.count;
}

// What a leaf appears as while `scope` is open: a member of that scope, or the largest scope beside it.
function standIn(scope, leaf) {
  let item = leaf;
  while (item.parent !== scope && !(holds(item.parent, scope) && !holds(scope, leaf))) item = item.parent;
  return item;
}
