// The graph of topics and gates, laid out left to right, or as an indented list on a narrow screen.

import { h, svg } from "../dom.js";
import { capitalize, formatCount, formatNumber, pluralize } from "../format.js";
import { buildPageUrl, getGateTone, getRecentRate } from "./common.js";

const [NODE_WIDTH, NODE_HEIGHT, COLUMN_STEP, ROW_STEP, PADDING] = [204, 50, 262, 66, 14];
const INDENT = 38;
const MAX_NAME_LENGTH = 26;
const narrowScreenQuery = matchMedia("(max-width: 760px)");

export function renderGraph(gates) {
  const { nodes, edges } = buildGraph(gates);
  layOutNodes(nodes, edges);
  const causeEffectPairs = gates
    .filter((gate) => gate.open_incidents && gate.state !== "stopped")
    .flatMap(({ gate, status }) => status.watching.flatMap(({ causes }) => causes.map((cause) => [cause, gate])));
  const affected = new Set(causeEffectPairs.map(([, gate]) => gate));
  const causes = new Set(causeEffectPairs.map(([cause]) => cause).filter((cause) => !affected.has(cause)));
  const findGateNode = (name) => nodes.find((node) => node.gate?.gate === name);
  const isOnIncidentPath = (edge) =>
    causeEffectPairs.some(
      ([cause, gate]) =>
        findReachableNodes(findGateNode(cause), edges).has(edge.from) &&
        findReachableNodes(edge.to, edges).has(findGateNode(gate)),
    );
  const [width, height] = [
    Math.max(...nodes.map(({ x }) => x)) + NODE_WIDTH,
    Math.max(...nodes.map(({ y }) => y)) + NODE_HEIGHT,
  ];
  return h(
    "div.graph",
    svg(
      "svg",
      { width: width + 2, height: height + 4 },
      edges.map((edge) => renderEdge(edge, isOnIncidentPath(edge))),
      nodes.map((node) => (node.gate ? renderGate(node, causes, affected) : renderTopic(node))),
    ),
  );
}

function buildGraph(gates) {
  const [nodes, edges] = [new Map(), []];
  const getOrCreateNode = (key, details) => nodes.get(key) ?? nodes.set(key, { column: 0, ...details }).get(key);
  const getTopicNode = (name) => getOrCreateNode(`topic ${name}`, { name });
  for (const gate of gates) {
    const { source, clean, quarantine } = gate.status;
    const gateNode = getOrCreateNode(`gate ${gate.gate}`, { name: gate.gate, gate });
    if (source) edges.push({ from: getTopicNode(source), to: gateNode });
    if (clean) edges.push({ from: gateNode, to: getTopicNode(clean) });
    if (quarantine) edges.push({ from: gateNode, to: getTopicNode(quarantine), style: "dashed" });
    if (quarantine) getTopicNode(quarantine).quarantineOf = gate;
  }
  for (const { gate, status } of gates) {
    const to = nodes.get(`gate ${gate}`);
    for (const from of status.upstream.map((name) => nodes.get(`gate ${name}`))) {
      if (from && !findReachableNodes(from, edges).has(to)) edges.push({ from, to, style: "dashed" });
    }
  }
  return { nodes: [...nodes.values()], edges };
}

/** Returns `start` and every node downstream of it. */
function findReachableNodes(start, edges) {
  const reachable = new Set([start]);
  for (const node of reachable) for (const edge of edges) if (edge.from === node) reachable.add(edge.to);
  return reachable;
}

/** Positions each node to the right of all its predecessors, and in the first predecessor's row if that is free. */
function layOutNodes(nodes, edges) {
  const getSuccessors = (node) => edges.filter((edge) => edge.from === node).map((edge) => edge.to);
  const assignColumn = (node, column, path) => {
    if (path.includes(node) || (column && column <= node.column)) return; // gates across workers may form a cycle
    node.column = column;
    for (const next of getSuccessors(node)) assignColumn(next, column + 1, [...path, node]);
  };
  const sources = nodes.filter((node) => !edges.some((edge) => edge.to === node));
  for (const source of sources) assignColumn(source, 0, []);
  let row = 0;
  const assignPosition = (node) => {
    Object.assign(node, {
      x: 1 + node.column * (narrowScreenQuery.matches ? INDENT : COLUMN_STEP),
      y: PADDING + row * ROW_STEP,
    });
    const startRow = row;
    if (narrowScreenQuery.matches) row += 1;
    for (const next of getSuccessors(node)) if (next.y === undefined) assignPosition(next);
    if (row === startRow) row += 1;
  };
  for (const node of [...sources, ...nodes]) if (node.y === undefined) assignPosition(node);
}

function renderEdge({ from, to, style }, isOnIncidentPath) {
  const [x1, y1, x2, y2] = [from.x + NODE_WIDTH, from.y + NODE_HEIGHT / 2, to.x - 1, to.y + NODE_HEIGHT / 2];
  const middle = (x1 + x2) / 2;
  const curve = `M${x1},${y1}C${middle},${y1} ${middle},${y2} ${x2 - 6},${y2}`;
  const elbow = `M${from.x + INDENT / 2},${y1}V${y2}H${x2 - 6}`;
  return svg(
    "g.edge",
    { class: [style, isOnIncidentPath && "bad"].filter(Boolean).join(" ") },
    svg("path.edge-line", { d: narrowScreenQuery.matches ? elbow : curve }),
    svg("path.arrow", { d: `M${x2},${y2}l-7,-4v8z` }),
  );
}

function renderBox({ x, y, name }, radius, detail) {
  const truncatedName =
    name.length > MAX_NAME_LENGTH ? `${name.slice(0, 11)}…${name.slice(12 - MAX_NAME_LENGTH)}` : name;
  return [
    svg("title", name),
    svg("rect.box", { x, y, width: NODE_WIDTH, height: NODE_HEIGHT, rx: radius }),
    svg("text.name", { x: x + NODE_WIDTH / 2, y: y + 22 }, truncatedName),
    svg("text.detail", { x: x + NODE_WIDTH / 2, y: y + 38 }, detail),
  ];
}

function renderTopic(node) {
  const gate = node.quarantineOf;
  if (!gate) return svg("g.topic", renderBox(node, NODE_HEIGHT / 2, "topic"));
  const detail = `quarantine · ${formatCount(gate.status.quarantine_open)} open`;
  return svg("a.topic", { href: buildPageUrl("quarantine", gate.gate) }, renderBox(node, NODE_HEIGHT / 2, detail));
}

function renderGate(node, causes, affected) {
  const { gate, name, x, y } = node;
  const activityText = gate.state === "running" ? `${formatNumber(getRecentRate(gate))}/s` : capitalize(gate.state);
  const statusText = gate.open_incidents
    ? pluralize(gate.open_incidents, "incident")
    : gate.status.clean
      ? "gate"
      : "observer";
  const impactLabel = causes.has(name) ? "Upstream cause" : affected.has(name) && "Affected";
  return svg(
    "a.gate",
    {
      href: buildPageUrl("gates", name),
      class: causes.has(name) ? "bad" : affected.has(name) ? "warn" : getGateTone(gate),
    },
    renderBox(node, 8, `${statusText} · ${activityText}`),
    impactLabel && svg("rect.impact-label", { x: x + NODE_WIDTH / 2 - 52, y: y - 11, width: 104, height: 18, rx: 9 }),
    impactLabel && svg("text.impact-label", { x: x + NODE_WIDTH / 2, y: y + 2 }, impactLabel),
  );
}
