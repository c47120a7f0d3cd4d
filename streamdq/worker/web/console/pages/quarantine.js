import { getGatePath, getJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { formatCount, formatDateTime, formatElapsed, pluralize } from "../format.js";
import {
  buildPageUrl,
  renderBar,
  renderCard,
  renderEmptyState,
  renderError,
  renderField,
  renderGateSelect,
  renderHeading,
  renderLoading,
  renderOperatorButton,
  renderSelect,
} from "../components/common.js";
import { openDiscardDialog, openReplayDialog, renderNotes } from "../components/quarantine-dialogs.js";
import { renderRecord } from "../components/record.js";

const PAGE_SIZE = 25;
const MAX_RULES = 50;
const AGE_OPTIONS = [
  ["5", "Last 5 minutes"],
  ["60", "Last hour"],
  ["1440", "Last day"],
];

// This page does not poll, so that the list does not change while the user reads it.
export function renderQuarantinePage({ root, gate: requestedGate, params, gates, signal }) {
  const availableGates = gates.filter((candidate) => candidate.runs_here && candidate.status.quarantine);
  const gate = requestedGate ?? availableGates[0]?.gate;
  const renderTitle = (...controls) =>
    renderHeading("Quarantine", "Records that are neither replayed nor discarded.", controls);
  if (!availableGates.some((candidate) => candidate.gate === gate)) {
    const hint = "A gate's quarantine opens in the console of a worker that runs it. An observer has none.";
    return setChildren(root, renderTitle(), h("div.card", renderEmptyState("No quarantine here", hint)));
  }
  const filter = {
    rule: params.getAll("rule"),
    ...Object.fromEntries(["since", "until", "where", "by"].map((name) => [name, params.get(name)])),
  };
  const buildFilterUrl = (changes) => buildPageUrl("quarantine", gate, { ...filter, ...changes });
  const results = h("div");

  async function loadResults() {
    setChildren(results, h("div.card", renderLoading("Reading the quarantine…")));
    try {
      const { rule, by, ...baseFilter } = filter;
      const fetchSummary = (values) => getJson(getGatePath(gate, "quarantine"), values, signal);
      const [summary, allRulesSummary] = await Promise.all([
        fetchSummary(filter),
        rule.length ? fetchSummary(baseFilter) : null,
      ]);
      // Bound the selection, so that a replay or discard excludes records quarantined after this summary.
      const until = summary.newest ? new Date(Date.parse(summary.newest) + 1).toISOString() : filter.until;
      const list = await loadRecordList(gate, { ...baseFilter, rule, until }, summary, signal, loadResults);
      const groups = Object.entries(summary.by).map(([name, valueGroups]) =>
        renderCard(`By ${name}`, null, renderFacets(valueGroups)),
      );
      const rules = (allRulesSummary ?? summary).rules.slice(0, MAX_RULES);
      const buildToggleUrl = (name) =>
        buildFilterUrl({ rule: rule.includes(name) ? rule.filter((selected) => selected !== name) : [...rule, name] });
      const ruleCard = renderCard(
        "By rule",
        rule.length > 0 && h("a", { href: buildFilterUrl({ rule: [] }) }, "Show all"),
        renderFacets(rules, buildToggleUrl, rule),
      );
      setChildren(
        results,
        rules.length || rule.length ? h("div.triage", h("div.stack", groups, ruleCard), list) : list,
      );
    } catch (error) {
      setChildren(results, renderError(error));
    }
  }

  setChildren(
    root,
    renderTitle(renderGateSelect("quarantine", availableGates, gate), h("button", { onclick: loadResults }, "Refresh")),
    renderFilterForm(gate, filter, buildFilterUrl),
    results,
  );
  loadResults();
}

function renderFilterForm(gate, { since, until, where, by, rule }, buildFilterUrl) {
  const rangeText = [since && `from ${formatDateTime(since)}`, until && `until ${formatDateTime(until)}`]
    .filter(Boolean)
    .join(" ");
  function onsubmit(event) {
    event.preventDefault();
    const { age, ...textFilters } = Object.fromEntries(new FormData(event.currentTarget));
    const timeFilters =
      age === "current" ? {} : { since: age && new Date(Date.now() - age * 60_000).toISOString(), until: null };
    location.hash = buildFilterUrl({ ...textFilters, ...timeFilters });
  }
  const ageOptions = [rangeText && ["current", rangeText], ["", "At any time"], ...AGE_OPTIONS].filter(Boolean);
  const renderTextInput = (name, value, placeholder) =>
    h("input.code", { name, value, placeholder, spellcheck: "false" });
  return h(
    "form.card.filters",
    { onsubmit },
    renderField(
      "Quarantined",
      renderSelect({ name: "age", onchange: (event) => event.target.form.requestSubmit() }, ageOptions),
    ),
    renderField("Where", renderTextInput("where", where, "SQL, such as price > 10")),
    renderField("Group by", renderTextInput("by", by, "a field, or $key")),
    h(
      "div.row",
      h("button", "Apply"),
      Boolean(rangeText || where || by || rule.length) &&
        h("a.button", { href: buildPageUrl("quarantine", gate) }, "Clear"),
    ),
  );
}

function renderFacets(groups, buildToggleUrl, selectedNames = []) {
  const maxOpenCount = Math.max(...groups.map((group) => group.open));
  const renderFacet = ({ name, open, example }) =>
    h(
      buildToggleUrl ? "a.facet" : "div.facet",
      { href: buildToggleUrl?.(name), title: example, "aria-current": selectedNames.includes(name) && "true" },
      h("span.label", name),
      h("span.number", formatCount(open)),
      renderBar(open / maxOpenCount, "bad"),
    );
  return h("div.facets", groups.map(renderFacet));
}

async function loadRecordList(gate, selection, summary, signal, reload) {
  if (!summary.open)
    return h(
      "div.card",
      renderEmptyState("No open records", "Nothing in quarantine matches."),
      renderNotes(summary.notes),
    );
  const [list, buttons, footer] = [h("ul.entries"), h("div.row"), h("div.list-footer")];
  const checkedRecords = new Set();

  function getTarget() {
    const selectedRecords = [...checkedRecords];
    const failedRules = selectedRecords.flatMap(({ violations }) => violations.map(({ rule }) => rule));
    return {
      selection: selectedRecords.length ? { position: selectedRecords.map((record) => record.position) } : selection,
      recordCount: selectedRecords.length || summary.open,
      rules: selectedRecords.length
        ? [...new Set(failedRules)]
        : summary.rules.slice(0, MAX_RULES).map(({ name }) => name),
    };
  }

  function renderButtons() {
    const scopeText = checkedRecords.size ? `${formatCount(checkedRecords.size)} selected` : "all";
    setChildren(
      buttons,
      renderOperatorButton("button", `Discard ${scopeText}`, () => openDiscardDialog(gate, getTarget(), reload)),
      renderOperatorButton("button.primary", `Fix and replay ${scopeText}`, () =>
        openReplayDialog(gate, getTarget(), reload),
      ),
    );
  }

  function renderEntry(record, index) {
    const onchange = (event) => {
      checkedRecords[event.target.checked ? "add" : "delete"](record);
      renderButtons();
    };
    return renderRecord(
      record,
      h("input", { type: "checkbox", "aria-label": `Select ${record.origin}`, onchange }),
      !index && !list.children.length,
    );
  }

  async function loadPage(after) {
    const cursor = Object.entries(after).map((entry) => entry.join(":"));
    const page = await getJson(
      getGatePath(gate, "quarantine/records"),
      { ...selection, limit: PAGE_SIZE, after: cursor },
      signal,
    );
    list.append(...page.records.map(renderEntry));
    const onclick = () => {
      setChildren(footer, renderLoading("Reading…"));
      loadPage(page.after).catch((error) => setChildren(footer, renderError(error)));
    };
    setChildren(footer, page.after && h("button", { onclick }, "Show more"), renderNotes(summary.notes));
  }

  await loadPage({});
  renderButtons();
  const expiryText =
    summary.expires_at && ` Retention may delete it in ${formatElapsed(Date.now(), summary.expires_at)}.`;
  return renderCard(
    pluralize(summary.open, "open record"),
    buttons,
    h("p.muted.description", `The oldest is from ${formatDateTime(summary.oldest)}.`, expiryText),
    list,
    footer,
  );
}
