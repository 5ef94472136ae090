// A table to search, filter and sort.
document.querySelectorAll(".listing").forEach((section) => {
  const { columns, digits, styles, filters, rows, views } = readJson(section);
  const [form, body] = [section.querySelector("form"), section.querySelector("tbody")];
  const collator = new Intl.Collator(undefined, { numeric: true });
  const searchRows = createSearch((row) => row.filter((_, index) => !(columns[index] in digits)).join("\n"));
  const sortKey = `${section.id}-sort`;

  // A limited text gets its button only while it overflows, which depends on the window's width.
  const overflowObserver = new ResizeObserver((entries) => requestAnimationFrame(() => {
    const texts = entries.map((entry) => entry.target).filter((text) => !text.classList.contains("open"));
    const overflows = texts.map((text) => text.scrollHeight > text.clientHeight + 1);
    texts.forEach((text, index) => { text.nextSibling.hidden = !overflows[index]; });
  }));

  function appendToggle(cell, text) {
    const button = Object.assign(appendElement(cell, "button", "toggle", "Show all"), { ariaExpanded: false, hidden: true });
    button.onclick = () => {
      const isOpen = text.classList.toggle("open");
      Object.assign(button, { ariaExpanded: isOpen, textContent: isOpen ? "Show less" : "Show all" });
    };
    overflowObserver.observe(text);
  }

  function formatValue(value, name) {
    if (value === null) return "–";
    return name in digits ? value.toFixed(digits[name]).replace("-", "−") : value;
  }

  const showRows = createPagedList(section, body, "rows", (row) => {
    const tableRow = body.insertRow();
    columns.forEach((name, index) => {
      const cell = tableRow.insertCell();
      cell.dataset.heading = name;
      const text = appendElement(cell, "div", styles[name], formatValue(row[index], name));
      if (text.classList.contains("prose")) text.dir = "auto";
      if (text.classList.contains("context")) appendToggle(cell, text);
    });
  });

  function selectViewRows() {
    const view = views[getViewKey()];
    if (!view) return rows;
    const indices = view.columns.map((name) => columns.indexOf(name));
    return view.rows.map(([rowIndex, ...values]) => {
      indices.forEach((columnIndex, index) => { rows[rowIndex][columnIndex] = values[index]; });
      return rows[rowIndex];
    });
  }

  function compareRows({ index, sign }, { [index]: first }, { [index]: second }) {
    if (first === null || second === null) return (first === null) - (second === null); // missing values stay last
    return sign * (typeof first === "string" ? collator.compare(first, second) : first - second);
  }

  function updateTable() {
    const sort = pageState[sortKey];
    const matches = searchRows(selectViewRows(), form.elements.search.value).filter((row) =>
      menus.every(({ menu, index }) => !menu.value || String(row[index]) === menu.value));
    if (sort) matches.sort((first, second) => compareRows(sort, first, second));
    headings.forEach((heading, index) => {
      heading.ariaSort = index !== sort?.index ? null : sort.sign > 0 ? "ascending" : "descending";
    });
    overflowObserver.disconnect();
    showRows(matches);
  }

  const menus = filters.map((name) => {
    const index = columns.indexOf(name);
    const values = [...new Set(rows.map((row) => row[index]))].filter((value) => value !== null).sort(collator.compare);
    const menu = Object.assign(appendElement(appendElement(form, "label", "", `${name} `), "select"), { name });
    menu.append(new Option("any", ""), ...values.map((value) => new Option(value, value)));
    return { menu, index };
  });
  const headingRow = section.querySelector("thead").insertRow();
  const headings = columns.map((name, index) => {
    const heading = Object.assign(appendElement(headingRow, "th"), { scope: "col" });
    appendElement(heading, "button", "", name).onclick = () => {
      storeState({ [sortKey]: { index, sign: heading.ariaSort === "ascending" ? -1 : 1 } });
      updateTable();
    };
    return heading;
  });
  bindForm(form, section.id, updateTable);
  addEventListener("viewchange", updateTable);
  updateTable();
});
