import { getGatePath, getJson, parseJson, postJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { pluralize } from "../format.js";
import {
  buildPageUrl,
  renderCard,
  renderEmptyState,
  renderError,
  renderField,
  renderGateSelect,
  renderHeading,
  renderLoading,
  renderNotice,
} from "../components/common.js";
import { renderViolations } from "../components/record.js";

const UNITS_PER_MS = { s: 0.001, ms: 1, us: 1000, ns: 1_000_000 };

export function renderValidatePage({ root, gate, gates, signal }) {
  const localGates = gates.filter((candidate) => candidate.runs_here);
  const fetchForm = (name) => getJson(getGatePath(name, "form"), {}, signal);
  const title = renderHeading(
    "Try a record",
    "Validate a record through the API that source applications use. Nothing is saved, and no id is claimed.",
    renderGateSelect("try", localGates, gate),
  );

  async function loadPage() {
    if (gate) return setChildren(root, title, renderValidationForm(gate, await fetchForm(gate)));
    // Default to the first gate that has examples.
    const forms = await Promise.all(localGates.slice(0, 10).map((localGate) => fetchForm(localGate.gate)));
    location.replace(
      buildPageUrl(
        "try",
        localGates[
          Math.max(
            forms.findIndex((form) => Object.keys(form.examples).length),
            0,
          )
        ].gate,
      ),
    );
  }
  loadPage().catch((error) => setChildren(root, title, renderError(error)));
}

/** The request body is the text of `jsonInput`. Each input shows and edits one field of it. */
function renderValidationForm(gate, { inputs, examples, fields_of }) {
  const jsonInput = h("textarea.code", { rows: 9, spellcheck: "false", "aria-label": "JSON", oninput: syncInputs });
  const verdictPanel = h("div.stack", { role: "status" });
  const inputElements = inputs.map((input, index) => {
    const element = h("input", {
      list: input.choices.length > 0 && `choices-${index}`,
      spellcheck: "false",
      autocomplete: "off",
    });
    element.oninput = () => {
      setRecord(withField(parseRecord(), input.steps, parseInputValue(element.value, input)));
      if (input.is_discriminator) syncInputs(element);
    };
    return element;
  });
  let latestRequestId = 0;

  function parseRecord() {
    try {
      return parseJson(jsonInput.value);
    } catch {
      return {};
    }
  }

  function setRecord(value) {
    jsonInput.value = JSON.stringify(value, null, 2);
    invalidateVerdict();
  }

  function invalidateVerdict() {
    inputElements.forEach((element) => element.removeAttribute("aria-invalid"));
    setChildren(
      verdictPanel,
      renderEmptyState("No verdict yet", "Fill in the record, or pick an example, and validate it."),
    );
    return ++latestRequestId;
  }

  /** Shows the record in every input except `editedElement`, and only the inputs of the record's case. */
  function syncInputs(editedElement) {
    const record = parseRecord();
    inputs.forEach(({ steps }, index) => {
      const value = steps.reduce((parent, step) => parent?.[step], record) ?? "";
      if (inputElements[index] === editedElement) return;
      inputElements[index].value = typeof value === "string" ? value : JSON.stringify(value);
    });
    const caseName = inputElements[inputs.findIndex((input) => input.is_discriminator)]?.value;
    inputs.forEach((input, index) => {
      inputElements[index].parentElement.hidden = input.case !== undefined && input.case !== caseName;
    });
    invalidateVerdict();
  }

  async function validateRecord(event) {
    event?.preventDefault();
    const requestId = invalidateVerdict();
    setChildren(verdictPanel, renderLoading("Validating…"));
    const response = await postJson(getGatePath(gate, "validate"), jsonInput.value).catch((error) => ({ error }));
    if (requestId !== latestRequestId) return;
    if (response.error) return setChildren(verdictPanel, renderError(response.error));
    const failingFields = response.violations.flatMap(({ rule }) => fields_of[rule] ?? []);
    inputs.forEach(({ name }, index) =>
      inputElements[index].setAttribute("aria-invalid", failingFields.includes(name)),
    );
    setChildren(verdictPanel, renderVerdict(response));
    verdictPanel.scrollIntoView({ block: "nearest" });
  }

  function renderExampleButton([name, value]) {
    const onclick = () => {
      setRecord(value);
      syncInputs();
      validateRecord();
    };
    return h("button.chip", { type: "button", onclick }, name);
  }

  const renderInputField = ({ name, type, unit, required, choices }, index) => [
    renderField(
      name,
      inputElements[index],
      [type, unit && `epoch ${unit}`, required && "required"].filter(Boolean).join(", "),
    ),
    h(
      "datalist",
      { id: `choices-${index}` },
      choices.map((value) => h("option", { value })),
    ),
  ];
  const fieldGrid = h("div.field-grid", inputs.map(renderInputField));
  setRecord(
    inputs
      .filter((input) => input.type === "timestamp" && input.case === undefined)
      .reduce((record, { steps, unit }) => withField(record, steps, getCurrentTimestamp(unit)), {}),
  );
  syncInputs();
  const exampleEntries = Object.entries(examples);
  const form = h(
    "form.stack",
    { onsubmit: validateRecord },
    fieldGrid,
    renderField("As JSON", jsonInput),
    h("div.row.end", h("button.primary", "Validate")),
  );
  return h(
    "div.columns.top",
    renderCard("Record", h("code", `POST /${getGatePath(gate, "validate")}`), form),
    h(
      "div.stack",
      renderCard("Verdict", null, verdictPanel),
      exampleEntries.length > 0 &&
        renderCard("Examples", "Kept beside the rule file", h("div.row", exampleEntries.map(renderExampleButton))),
    ),
  );
}

function renderVerdict({ valid, violations, unchecked }) {
  const acceptedText = violations.length
    ? `The gate would pass it, with ${pluralize(violations.length, "warning")}.`
    : `It passes every rule${unchecked.length ? " that could be checked" : ""}.`;
  return [
    valid
      ? renderNotice("good", h("strong", "Accepted."), acceptedText)
      : renderNotice("bad", h("strong", "Rejected."), `It breaks ${pluralize(violations.length, "rule")}.`),
    violations.length > 0 && renderViolations(violations),
    unchecked.length > 0 && renderNotice("warn", h("strong", "Could not be checked:"), unchecked.join(", ")),
  ];
}

const getCurrentTimestamp = (unit) => (unit ? Math.round(Date.now() * UNITS_PER_MS[unit]) : new Date().toISOString());

/** Returns `text` unchanged if it cannot be parsed, so that the gate reports the type violation. */
function parseInputValue(text, { type }) {
  if (text === "") return undefined;
  try {
    return type === "string" ? text : parseJson(text);
  } catch {
    return text;
  }
}

function withField(record, [step, ...remainingSteps], value) {
  const members = record?.constructor === Object ? record : {};
  return { ...members, [step]: remainingSteps.length ? withField(members[step], remainingSteps, value) : value };
}
