// Redrawing by changing only what differs, so that the focus, selected text and scroll positions survive.

/** Makes the children of `parent` equal to `wanted`. A node is reused for one of the same tag and `data-key`. */
export function patch(parent, wanted) {
  const unused = new Map();
  for (const node of parent.childNodes) {
    const kind = kindOf(node);
    if (!unused.has(kind)) unused.set(kind, []);
    unused.get(kind).push(node);
  }
  const nodes = wanted.map((node) => update(unused.get(kindOf(node))?.shift(), node));
  for (const node of [...unused.values()].flat()) node.remove();
  let cursor = parent.firstChild;
  for (const node of nodes) {
    // Moving a node costs it the focus and its selection, so those before it give way instead.
    while (cursor !== node && node.parentNode === parent && isInUse(node)) {
      const next = cursor.nextSibling;
      parent.append(cursor);
      cursor = next;
    }
    if (cursor === node) cursor = node.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

/** Whether the focus or some selected text is in `node`. */
export const isInUse = (node) => node.contains(document.activeElement) || (!getSelection().isCollapsed && getSelection().containsNode(node, true));

// A button's words say what it does, so one is never reused for other words.
const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? (node.nodeName === "BUTTON" ? node.textContent : "")}`;

function update(old, wanted) {
  if (!old) return wanted;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== wanted.data) old.data = wanted.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The page's security policy refuses a style that is set as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  old.onclick = wanted.onclick;
  patch(old, [...wanted.childNodes]);
  return old;
}
