// The list of answers. It uses reports/templates/controls.js.
(() => {
  const section = document.getElementById("answers");
  const { answers, passages, csvHeader } = readJson(section);
  const form = section.querySelector("form");
  const list = section.querySelector(".answer-list");
  const searchAnswers = createSearch((answer) =>
    [answer.id, answer.csv, ...answer.passages.map((index) => passages[index])].join("\n"));
  const showAnswers = createPagedList(section, list, "answers", appendAnswer);
  let matches = [];

  function formatProbability(probability) {
    return probability === null ? "" : `P(unsupported)\u00a0${Math.round(100 * probability)}%`;
  }

  // Offsets count code points, where a JavaScript string is indexed by UTF-16 units.
  function createSlicer(text) {
    const characters = Array.from(text);
    return (start, end) => characters.slice(start, end).join("");
  }

  function showSource(panel, answer, sentence, passageIndex) {
    const [, , probability, label, theta, sourceIndex, sourceStart, sourceEnd] = sentence;
    panel.replaceChildren();
    const source = sourceIndex === null ? "no source passage" : `closest to passage\u00a0${sourceIndex + 1}`;
    const details = [`Selected sentence: ${label ?? "no label"}`, formatProbability(probability)];
    appendElement(panel, "p", "quiet", [...details, theta !== null && `θ\u00a0${theta}°`, source].filter(Boolean).join(" · "));
    answer.passages.forEach((textIndex, index) => {
      if (!passages[textIndex]) return;
      const button = appendElement(panel, "button", "", `Passage ${index + 1}`);
      button.ariaPressed = index === passageIndex;
      button.onclick = () => {
        showSource(panel, answer, sentence, index);
        panel.querySelector("[aria-pressed=true]").focus();
      };
    });
    if (passageIndex === null) return;
    const slice = createSlicer(passages[answer.passages[passageIndex]]);
    const box = Object.assign(appendElement(panel, "div", "passage"), { tabIndex: 0, dir: "auto" });
    if (passageIndex !== sourceIndex) return box.append(slice(0));
    box.append(slice(0, sourceStart));
    const mark = appendElement(box, "mark", "", slice(sourceStart, sourceEnd));
    box.append(slice(sourceEnd));
    requestAnimationFrame(() => { box.scrollTop = mark.offsetTop - 40; });
  }

  function appendAnswer(answer) {
    const article = appendElement(list, "article", "answer");
    const [main, panel] = [appendElement(article, "div"), appendElement(article, "div", "source")];
    const heading = appendElement(main, "h3", "", answer.id);
    if (answer.label) appendElement(heading, "span", `badge ${answer.label}`, answer.label);
    heading.append(" ");
    appendElement(heading, "span", "quiet", formatProbability(answer.probability));
    if (answer.question) Object.assign(appendElement(main, "p", "quiet question", answer.question), { dir: "auto", tabIndex: 0 });
    const body = Object.assign(appendElement(main, "div", "text"), { dir: "auto" });
    const slice = createSlicer(answer.text);
    let offset = 0;
    let worst = null;
    for (const sentence of answer.sentences) {
      const [start, end, probability, label, , passageIndex] = sentence;
      body.append(slice(offset, start));
      const span = appendElement(body, "span", `sentence ${label}`, slice(start, end));
      span.title = `${label ?? ""} ${formatProbability(probability)}`;
      span.style.background = `rgb(240 130 40 / ${0.6 * probability})`;
      bindActivation(span, () => {
        for (const other of body.children) other.ariaPressed = other === span;
        showSource(panel, answer, sentence, passageIndex);
      });
      if (!worst || probability > worst.probability) worst = { probability, span };
      offset = end;
    }
    body.append(slice(offset));
    worst?.span.onclick();
  }

  function applyFilters() {
    const { search, label, probability } = form.elements;
    const menus = [...form.querySelectorAll("[data-column]")].filter((menu) => menu.value);
    matches = searchAnswers(answers, search.value).filter((answer) =>
      (!label.value || answer.label === label.value) && answer.probability >= Number(probability.value) &&
      menus.every((menu) => answer.filters[menu.dataset.column] === Number(menu.value)));
    showAnswers(matches);
  }

  form.elements.save.onclick = () =>
    downloadFile("answers.csv", new Blob([csvHeader, ...matches.map((answer) => answer.csv)], { type: "text/csv" }));
  bindForm(form, section.id, applyFilters);
  applyFilters();
})();
