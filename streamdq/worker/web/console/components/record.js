// A quarantined record, with its failing fields highlighted.

import { h } from "../dom.js";
import { formatDateTime } from "../format.js";

const MAX_LINES = 400; // failing lines are shown up to twice this limit

const isNested = (value) => value !== null && typeof value === "object" && !JSON.isRawJSON?.(value);
// Strips list markers and quotes, so that nested, flattened and list forms of a field's path compare equal.
const normalizePath = (path) => path.replace(/\[\*?\]|["`]/g, "");

export const renderViolations = (violations) =>
  h(
    "ul.violations",
    violations.map(({ rule, message }) => h("li", h("code.rule", rule), h("span", message))),
  );

export function renderRecord(record, checkbox, open) {
  const failingPaths = new Set(record.violations.flatMap((violation) => violation.fields).map(normalizePath));
  const renderMetadata = (name, value, path) => [
    h("dt", name),
    h("dd", { class: failingPaths.has(path) && "failing" }, value ?? "null"),
  ];
  return h(
    "li.record",
    checkbox,
    h(
      "details.grow",
      { open },
      h("summary", renderViolations(record.violations), h("time.muted", formatDateTime(record.quarantined_at))),
      h(
        "div.record-details",
        h(
          "div",
          record.note && h("p.muted", `No value is shown: ${record.note}.`),
          record.value && h("pre", renderValueLines(record.value, failingPaths)),
          record.raw && h("pre", h("span", record.raw)),
        ),
        h(
          "dl",
          renderMetadata("Origin", record.origin),
          renderMetadata("Timestamp", record.timestamp),
          renderMetadata("Key", record.key, "$key"),
          record.headers.map(([name, value]) => renderMetadata(`Header ${name}`, value, `$headers.${name}`)),
        ),
      ),
    ),
  );
}

function renderValueLines(document, failingPaths) {
  const lines = [];
  let omittedCount = 0;
  const addLine = (depth, path, ...parts) => {
    const isFailing = failingPaths.has(path);
    if (lines.length < MAX_LINES * (isFailing ? 2 : 1))
      lines.push(h(isFailing ? "mark" : "span", "  ".repeat(depth), parts));
    else omittedCount += 1;
  };
  const visitValue = (value, depth, path, label, comma) => {
    if (!isNested(value)) return addLine(depth, path, label, JSON.stringify(value), comma);
    const isList = Array.isArray(value);
    const members = Object.entries(value);
    addLine(depth, path, label, isList ? "[" : "{");
    members.forEach(([name, member], index) => {
      const memberPath = isList ? path : [path, name].filter(Boolean).join(".");
      visitValue(
        member,
        depth + 1,
        memberPath,
        !isList && h("i", `${JSON.stringify(name)}: `),
        index < members.length - 1 && ",",
      );
    });
    addLine(depth, null, isList ? "]" : "}", comma);
  };
  visitValue(document, 0, "", null, null);
  return [lines, omittedCount > 0 && h("span.muted", `… and ${omittedCount} more lines`)];
}
