// Dialogs that replay quarantined records, with a preview of the fix, or discard them.

import { getGatePath, getJson, postJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { capitalize, formatCount, pluralize } from "../format.js";
import { renderBadge, renderError, renderField, renderLoading, renderNotice, renderTable } from "./common.js";
import { openDialog } from "./dialog.js";

const MAX_EXAMPLES = 3;
const STRING_FUNCTIONS = ["upper", "lower", "trim"];

/** `target` is {selection, recordCount, rules}: the API filter, its match count, and failed rules by frequency. */
export function openReplayDialog(gate, target, onChange) {
  const path = getGatePath(gate, "quarantine/replay");
  const fixInput = h("textarea.code", {
    name: "fix",
    rows: 2,
    spellcheck: "false",
    placeholder: "field = expression, …",
  });
  const preview = h("div.stack", { role: "status" });
  const buildRequest = (data) => ({
    ...target.selection,
    fix: [data.get("fix").trim()].filter(Boolean),
    waive: data.getAll("waive"),
  });
  let latestRequestId = 0;

  function invalidatePreview() {
    setChildren(preview);
    return ++latestRequestId;
  }

  async function showPreview() {
    const requestId = invalidatePreview();
    setChildren(preview, renderLoading("Re-evaluating the records…"));
    const body = { ...buildRequest(new FormData(fixInput.form)), by: "console", reason: "preview", dry_run: true };
    const result = await postJson(path, body).then(renderReplayResult, renderError);
    if (requestId === latestRequestId) setChildren(preview, result);
  }

  function renderSuggestion(expression) {
    const onclick = () => {
      fixInput.value = expression;
      showPreview();
    };
    return h("button.chip.code", { type: "button", onclick }, expression);
  }

  function showSuggestions({ inputs, fields_of }) {
    const fixableInputs = inputs.filter(({ type, sensitive }) => type === "string" && !sensitive);
    const input = fixableInputs.find(({ name }) => fields_of[target.rules[0]]?.includes(name));
    setChildren(
      suggestions,
      input && STRING_FUNCTIONS.map((sqlFunction) => renderSuggestion(`${input.name} = ${sqlFunction}(${input.name})`)),
    );
  }

  const suggestions = h("div.row");
  getJson(getGatePath(gate, "form")).then(showSuggestions, (error) => setChildren(preview, renderError(error)));
  const renderWaiver = (rule) =>
    h("label.checkbox", h("input", { type: "checkbox", name: "waive", value: rule }), h("code", rule));
  const content = h(
    "div.stack",
    { oninput: invalidatePreview },
    renderField("Fix, in SQL", fixInput, "Leave it empty to evaluate the unchanged records against the current rules."),
    suggestions,
    h(
      "details",
      h("summary", "Waive rules"),
      h("div.row.waivers", target.rules.filter((rule) => !["decode", "deliver"].includes(rule)).map(renderWaiver)),
    ),
    h(
      "div.row",
      h("button", { type: "button", onclick: showPreview }, "Preview"),
      h("small.muted", "A preview changes nothing."),
    ),
    preview,
  );
  openDialog({
    title: `Fix and replay ${pluralize(target.recordCount, "record")}`,
    description: "Those that pass go to the clean topic. The others stay open.",
    content,
    submitLabel: "Replay",
    submit: async (data, auditFields) =>
      renderReplayResult(await postJson(path, { ...buildRequest(data), ...auditFields })),
    onChange,
  });
}

export function openDiscardDialog(gate, target, onChange) {
  async function submit(_, auditFields) {
    const { discarded, notes } = await postJson(getGatePath(gate, "quarantine/discard"), {
      ...target.selection,
      ...auditFields,
    });
    return [renderNotice("good", h("strong", `Discarded ${pluralize(discarded, "record")}.`)), renderNotes(notes)];
  }
  const description = "The records are closed permanently, and can no longer be replayed.";
  openDialog({
    title: `Discard ${pluralize(target.recordCount, "record")}`,
    description,
    submitLabel: "Discard",
    danger: true,
    submit,
    onChange,
  });
}

export const renderNotes = (notes) => notes.map((note) => h("small.muted", capitalize(note)));

function renderReplayResult({ dry_run, selected, released, still_failing, examples, reasons, cancelled, notes }) {
  const releasedText = dry_run ? "would be released" : "released";
  const headline = `${formatCount(released)} of ${pluralize(selected, "record")} ${releasedText}.`;
  const remainingText = still_failing ? `${formatCount(still_failing)} ${dry_run ? "would stay" : "still"} open.` : "";
  const renderChange = ({ field, before, after }) =>
    h("div.code", `${field}: `, h("del", before), " → ", h("ins", after));
  const renderVerdict = ({ failing }) =>
    failing.length ? renderBadge("bad", "Still fails", failing.join(", ")) : renderBadge("good", "Passes");
  const renderReason = ({ kind, detail }) =>
    kind === "rule" ? ["They break ", h("code", detail)] : capitalize(detail);
  return [
    renderNotice(
      released && !cancelled ? "good" : "warn",
      h("strong", headline),
      remainingText,
      cancelled && " The worker stopped before the replay finished.",
    ),
    dry_run &&
      examples.length > 0 &&
      renderTable(
        ["Record", "Change", "Result"],
        examples
          .slice(0, MAX_EXAMPLES)
          .map((example) => [h("code", example.origin), example.changes.map(renderChange), renderVerdict(example)]),
      ),
    reasons.length > 0 &&
      renderTable(
        ["Why they stay open", "#Records"],
        reasons.map((reason) => [renderReason(reason), formatCount(reason.records)]),
      ),
    renderNotes(notes),
  ];
}
