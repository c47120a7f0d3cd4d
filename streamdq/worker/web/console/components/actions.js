// Operator actions on a gate, and the action log.

import { getGatePath, postJson } from "../api.js";
import { h } from "../dom.js";
import { formatDateTime, pluralize } from "../format.js";
import {
  renderBadge,
  renderEmptyState,
  renderField,
  renderNotice,
  renderOperatorButton,
  renderSelect,
} from "./common.js";
import { openDialog } from "./dialog.js";

const DURATION_OPTIONS = [
  ["15m", "15 minutes"],
  ["1h", "1 hour"],
  ["4h", "4 hours"],
  ["1d", "1 day"],
  ["7d", "7 days"],
];
const ACTION_TEXTS = {
  pause: ["Pause", "The gate stops on every worker. Records wait in the source topic."],
  resume: ["Resume", "The gate continues from where it stopped."],
  override: [
    "Override",
    "For the selected duration the rule only warns, so records that break it go to the clean topic.",
  ],
  silence: ["Silence", "Alerts are suppressed for the selected duration. Incidents are still recorded."],
};

function openActionDialog(
  gate,
  kind,
  onChange,
  { content, fixedFields, submitLabel = ACTION_TEXTS[kind][0], description = ACTION_TEXTS[kind][1] } = {},
) {
  const submit = async (data) => {
    const { subject, ...fields } = Object.fromEntries(data);
    await postJson(getGatePath(gate.gate, "actions"), { kind, subject: subject || null, ...fields, ...fixedFields });
  };
  openDialog({ title: `${submitLabel}: ${gate.gate}`, description, content, submitLabel, submit, onChange });
}

export function renderActionButtons(gate, onChange) {
  const createDialogOpener = (kind, label, options) => () => {
    const content = h(
      "div.field-grid",
      renderField(label, renderSelect({ name: "subject" }, options)),
      renderField("For", renderSelect({ name: "for" }, DURATION_OPTIONS, "1h")),
    );
    openActionDialog(gate, kind, onChange, { content });
  };
  const [rules, monitors] = [gate.status.rules, gate.status.monitors].map((names) => names.map((name) => [name, name]));
  const toggleKind = gate.in_force.some((action) => action.kind === "pause") ? "resume" : "pause";
  return [
    renderOperatorButton(
      "button",
      "Silence alerts",
      createDialogOpener("silence", "Monitor", [["", "Every monitor"], ...monitors]),
      monitors.length,
    ),
    renderOperatorButton("button", "Override a rule", createDialogOpener("override", "Rule", rules), rules.length),
    renderOperatorButton(toggleKind === "resume" ? "button.primary" : "button", ACTION_TEXTS[toggleKind][0], () =>
      openActionDialog(gate, toggleKind, onChange),
    ),
  ];
}

export function renderActiveActions(gate, onChange) {
  return gate.in_force.map((action) => {
    const endOptions = {
      fixedFields: { subject: action.subject, for: "0s" },
      submitLabel: `End ${action.kind}`,
      description: describeAction(action),
    };
    return renderNotice(
      "warn",
      h("span.grow", h("strong", describeAction(action)), ` by ${action.by}: ${action.reason}`),
      action.until &&
        renderOperatorButton("button", "End now", () => openActionDialog(gate, action.kind, onChange, endOptions)),
    );
  });
}

function describeAction({ kind, subject, at, until, records }) {
  const subjectText = subject ?? "every monitor";
  if (until === at) return `Ended the ${kind} of ${subjectText}`;
  if (until) return `${kind === "override" ? "Overrode" : "Silenced"} ${subjectText} until ${formatDateTime(until)}`;
  if (records) return `${kind === "released" ? "Released" : "Discarded"} ${pluralize(records, "record")}`;
  return kind === "pause" ? "Paused" : "Resumed";
}

export function renderActionLog({ actions, runs }) {
  const entries = [...actions, ...runs].sort((a, b) => new Date(b.at) - new Date(a.at));
  if (!entries.length)
    return renderEmptyState("No actions", "Pauses, overrides, silences, replays and discards are listed here.");
  const renderEntry = (entry) =>
    h(
      "li",
      h(
        "div.grow",
        h("strong", describeAction(entry)),
        h("p", entry.reason),
        entry.fix && h("p", h("code", entry.fix)),
        h("small.muted.metadata", h("span", formatDateTime(entry.at)), h("span", entry.by)),
      ),
      entry.waived?.length > 0 && renderBadge("warn", "Waived", entry.waived.join(", ")),
    );
  return h("ul.entries", entries.map(renderEntry));
}
