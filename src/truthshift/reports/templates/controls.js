// What every page shares: search, restored forms, paged lists, keyboard activation and downloads.
// Users' text enters a page only through textContent and text nodes.
const PAGE_SIZE = 10;

function appendElement(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function readJson(parent) {
  return JSON.parse(parent.querySelector("script[type='application/json']").textContent);
}

function normalizeText(text) {
  return text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
}

// Return a function that keeps the records whose text has every word of a query, in any order, case and accents.
function createSearch(getText) {
  const texts = new Map();
  return (records, query) => {
    const words = normalizeText(query).split(/[\s"“”]+/).filter(Boolean);
    return records.filter((record) => words.every((word) => {
      if (!texts.has(record)) texts.set(record, normalizeText(getText(record)));
      return texts.get(record).includes(word);
    }));
  };
}

// The history entry stores the page's state. A browser's own restoring of forms fires no event, so it is turned off.
const pageState = { ...history.state };

function storeState(changes) {
  try {
    history.replaceState(Object.assign(pageState, changes), "");
  } catch {
    // Refused in some frames, and by Safari above a rate limit. Back then resets the form and the list together.
  }
}
addEventListener("hashchange", () => storeState({}));

// Restore the named fields of `form`, and call `onChange` after each change by the user.
function bindForm(form, key, onChange) {
  const fields = [...form.querySelectorAll("input[name], select[name]")];
  for (const field of fields) {
    const value = pageState[key]?.[field.name];
    const isValid = !field.options || [...field.options].some((option) => option.value === value && !option.disabled);
    if (value !== undefined && isValid) field.value = value;
  }
  form.autocomplete = "off";
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    storeState({ [key]: Object.fromEntries(fields.map((field) => [field.name, field.value])) });
    onChange();
  });
}

// The page-wide menus, if there are any, select a view: a key such as "balanced/all".
const viewMenus = [...document.querySelectorAll(".menus select")];

function getViewKey() {
  return viewMenus.map((menu) => menu.value).join("/");
}

function showView() {
  for (const element of document.querySelectorAll("[data-view]")) element.hidden = element.dataset.view !== getViewKey();
  dispatchEvent(new Event("viewchange"));
}

if (viewMenus.length) {
  bindForm(viewMenus[0].form, "view", showView);
  showView();
}

// Return a function that displays the first records of a list in `container`. `appendRecord` appends one element.
function createPagedList(section, container, noun, appendRecord) {
  const [status, moreButton] = [section.querySelector("[role=status]"), section.querySelector(".more")];
  const key = `${section.id}-length`;
  let records = null;

  function extendList(length) {
    records.slice(container.children.length, length).forEach((record) => appendRecord(record));
    status.textContent = `${container.children.length} of ${records.length} ${noun}`;
    moreButton.hidden = container.children.length >= records.length;
    storeState({ [key]: length });
  }

  moreButton.onclick = () => {
    const length = container.children.length;
    extendList(length + 4 * PAGE_SIZE);
    Object.assign(container.children[length], { tabIndex: -1 }).focus();
  };
  return (matches) => {
    const length = records ? PAGE_SIZE : pageState[key] ?? PAGE_SIZE;
    records = matches;
    container.replaceChildren();
    extendList(length);
  };
}

// Make an inline element, which unlike a button can wrap over lines, respond to a click, Enter and Space.
function bindActivation(element, onActivate) {
  Object.assign(element, { role: "button", tabIndex: 0, onclick: onActivate });
  element.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    onActivate();
  };
}

function downloadFile(name, blob) {
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name }).click();
}
