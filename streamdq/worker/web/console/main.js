// Entry point: sign-in, the navigation menu, and routing by URL fragment.

import { getJson, pollUntilAborted, session } from "./api.js";
import { h, patchChildren, setChildren } from "./dom.js";
import { capitalize } from "./format.js";
import { renderGatePage } from "./pages/gate.js";
import { renderOverviewPage } from "./pages/overview.js";
import { renderQuarantinePage } from "./pages/quarantine.js";
import { renderValidatePage } from "./pages/validate.js";
import { buildPageUrl, getGateTone, renderEmptyState, renderField, renderNotice } from "./components/common.js";

// Each function renders into `root`, and may return a callback that receives every /v1/status response.
const PAGES = {
  "": renderOverviewPage,
  gates: renderGatePage,
  quarantine: renderQuarantinePage,
  try: renderValidatePage,
};
const [menu, errorBanner, main] = ["menu", "error-banner", "page"].map((id) => document.getElementById(id));
let pageAbortController = new AbortController();

function renderCurrentRoute() {
  pageAbortController.abort();
  const { signal } = (pageAbortController = new AbortController());
  document.querySelector("dialog")?.close();
  const [path, search] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, gateName] = path.split("/"); // gate names are URL-safe
  const root = h("div.page");
  let onStatus;

  async function refresh() {
    try {
      session.role ??= (await getJson("v1/whoami")).role;
      const status = await getJson("v1/status", {}, signal);
      if (signal.aborted) return;
      renderMenu(section, gateName, status.gates);
      if (!root.isConnected) {
        setChildren(main, root);
        const renderPage = Object.hasOwn(PAGES, section) ? PAGES[section] : renderNotFoundPage;
        onStatus = renderPage({
          root,
          gate: gateName,
          params: new URLSearchParams(search),
          gates: status.gates,
          signal,
          refresh,
        });
      }
      await onStatus?.(status);
      setChildren(errorBanner);
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) renderSignInForm(error);
      else
        patchChildren(errorBanner, renderNotice("bad", `${capitalize(error.message)}. This page may be out of date.`));
    }
  }
  document.title = [gateName, "streamdq"].filter(Boolean).join(" · ");
  pollUntilAborted(refresh, signal);
}

const renderNotFoundPage = ({ root }) =>
  setChildren(root, renderEmptyState("There is no such page", h("a", { href: buildPageUrl() }, "Overview")));
const renderBrand = () =>
  h("a.brand", { href: buildPageUrl() }, h("img", { src: "console/icon.svg", alt: "" }), "streamdq");

function renderMenu(section, gateName, gates) {
  const renderItem = (href, isCurrent, ...text) => h("a.item", { href, "aria-current": isCurrent && "page" }, text);
  const renderGateItem = (gate) =>
    renderItem(
      buildPageUrl("gates", gate.gate),
      section === "gates" && gateName === gate.gate,
      h("span.dot", { class: getGateTone(gate) }),
      h("span.name", gate.gate),
      getGateTone(gate) === "bad" && h("span.count", { title: "Open incidents" }, gate.open_incidents),
    );
  patchChildren(
    menu,
    renderBrand(),
    renderItem(buildPageUrl(), section === "", "Overview"),
    renderItem(buildPageUrl("quarantine"), section === "quarantine", "Quarantine"),
    renderItem(buildPageUrl("try"), section === "try", "Try a record"),
    h("div.gates", h("h2", "Gates"), gates.map(renderGateItem)),
    session.token && h("button.item.sign-out", { onclick: () => setToken(null) }, `Sign out (${session.role})`),
  );
}

function setToken(token) {
  Object.assign(session, { token, role: null });
  renderCurrentRoute();
}

function renderSignInForm(error) {
  pageAbortController.abort();
  const input = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim());
  };
  const isTokenUnset = error.message.includes("is not configured");
  setChildren(menu, renderBrand());
  setChildren(errorBanner);
  setChildren(
    main,
    h(
      "form.card.sign-in.stack",
      { onsubmit },
      h("h1", "Sign in"),
      h("p.muted", "A viewer token reads and validates. An operator token also pauses, replays and discards."),
      isTokenUnset
        ? renderNotice("warn", `${capitalize(error.message)}.`)
        : session.token && renderNotice("bad", "That token is wrong."),
      renderField("Token", input),
      h("button.primary", "Sign in"),
    ),
  );
  input.focus();
}

addEventListener("hashchange", renderCurrentRoute);
renderCurrentRoute();
