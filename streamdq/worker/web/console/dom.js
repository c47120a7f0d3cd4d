// DOM construction. Strings always become text nodes, so record content is never parsed as HTML.

/** h("a.button", {href}, "Open"). Children may be nested arrays; null, undefined and false are omitted. */
export const h = (selector, ...args) => buildElement((tag) => document.createElement(tag), selector, args);
export const svg = (selector, ...args) =>
  buildElement((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, args);

function buildElement(createElement, selector, args) {
  const [tag, ...classes] = selector.split(".");
  const element = createElement(tag || "div");
  const attributes = args[0]?.constructor === Object ? args.shift() : {};
  element.properties = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") || name === "model") element[name] = element.properties[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...toNodes(args));
  return element;
}

function toNodes(children) {
  const presentChildren = children.flat(Infinity).filter((child) => child != null && child !== false);
  return presentChildren.map((child) => (child instanceof Node ? child : new Text(child)));
}

export const setChildren = (parent, ...children) => parent.replaceChildren(...toNodes(children));

/** Like `setChildren`, but changes only nodes that differ, to preserve focus, selection and scroll position. */
export function patchChildren(parent, ...children) {
  const oldNodes = [...parent.childNodes];
  const newNodes = toNodes(children);
  newNodes.forEach((node, index) => {
    const oldNode = oldNodes[index];
    if (!oldNode) parent.append(node);
    else if (oldNode.nodeName !== node.nodeName) oldNode.replaceWith(node);
    else if (node instanceof Element) patchElement(oldNode, node);
    else if (oldNode.data !== node.data) oldNode.data = node.data;
  });
  oldNodes.slice(newNodes.length).forEach((oldNode) => oldNode.remove());
}

function patchElement(oldElement, element) {
  for (const name of oldElement.getAttributeNames()) if (!element.hasAttribute(name)) oldElement.removeAttribute(name);
  for (const { name, value } of element.attributes)
    if (oldElement.getAttribute(name) !== value) oldElement.setAttribute(name, value);
  for (const name in { ...oldElement.properties, ...element.properties })
    oldElement[name] = element.properties[name] ?? null;
  oldElement.properties = element.properties;
  // An element with a `model` renders its own children.
  if (!oldElement.model) patchChildren(oldElement, ...element.childNodes);
}
