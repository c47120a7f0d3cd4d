// A confirmation dialog that requires the operator's name and a reason.

import { h, setChildren } from "../dom.js";
import { renderError, renderField } from "./common.js";

const NAME_STORAGE_KEY = "streamdq.name";

/**
 * `submit` receives the FormData and {by, reason}. Content that it returns is shown; otherwise the dialog closes.
 * `onChange` is called after every attempt, because a failed request may have been partly applied.
 */
export function openDialog({ title, description, content, submitLabel, danger, submit, onChange }) {
  const errorPanel = h("div", { role: "alert" });
  const renderCloseButton = (text) => h("button", { type: "button", onclick: () => dialog.close() }, text);
  const submitButton = h(danger ? "button.danger" : "button.primary", submitLabel);
  const form = h(
    "form.stack",
    { onsubmit },
    h("h2", title),
    h("p.muted", description),
    content,
    h(
      "div.field-grid",
      renderField(
        "Your name",
        h("input", { name: "by", required: true, maxlength: 1000, value: localStorage.getItem(NAME_STORAGE_KEY) }),
      ),
      renderField(
        "Reason",
        h("input", { name: "reason", required: true, maxlength: 1000, placeholder: "Kept in the log" }),
      ),
    ),
    errorPanel,
    h("footer.row.end", renderCloseButton("Cancel"), submitButton),
  );
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);

  async function onsubmit(event) {
    event.preventDefault();
    const data = new FormData(form);
    localStorage.setItem(NAME_STORAGE_KEY, data.get("by"));
    submitButton.disabled = true;
    submitButton.textContent = "Working…";
    try {
      const result = await submit(data, { by: data.get("by"), reason: data.get("reason") });
      if (result)
        setChildren(dialog, h("div.stack", h("h2", title), result, h("div.row.end", renderCloseButton("Done"))));
      else dialog.close();
    } catch (error) {
      setChildren(errorPanel, renderError(error));
    }
    submitButton.disabled = false;
    submitButton.textContent = submitLabel;
    onChange();
  }

  document.body.append(dialog);
  dialog.showModal();
}
