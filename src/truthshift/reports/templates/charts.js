// Draws each chart at the page's width, and saves it at the size and with the title of its specification.
(() => {
  const MIN_PANEL_WIDTH = 200, AXIS_WIDTH = 72, PANEL_SPACING = 24, NARROW_WIDTH = 600, CHARACTER_WIDTH = 7;
  const PNG_SCALE = 3, MAX_CANVAS_PIXELS = 16e6; // Safari's limit
  const EMBED_OPTIONS = { renderer: "svg", actions: false };
  const specs = JSON.parse(document.getElementById("chart-data").textContent);
  const containers = [...document.querySelectorAll(".chart")];
  const drawings = new Map(); // container -> { key, finalize }
  let queue = Promise.resolve();

  // Return a copy of a specification in which the menus have set the parameters and are named in the subtitle.
  function createCurrentSpec(name) {
    const spec = structuredClone(specs[name]);
    const descriptions = [];
    for (const menu of viewMenus) {
      const parameter = spec.params?.find((parameter) => parameter.name === menu.name);
      if (!parameter) continue;
      parameter.value = menu.value;
      descriptions.push(menu.selectedOptions[0].dataset.description);
    }
    if (descriptions.length) spec.title.subtitle.push(descriptions.join(", "));
    return spec;
  }

  function forEachObject(node, visit) {
    if (!node || typeof node !== "object") return;
    visit(node);
    for (const child of Object.values(node)) forEachObject(child, visit);
  }

  // `excessWidth` is by how much an earlier attempt was wider than `width`.
  function fitSpec(spec, width, excessWidth) {
    delete spec.title;
    spec.config.aria = false; // saves computing a label for each mark
    if (width < NARROW_WIDTH) {
      const layout = { bottom: { direction: "vertical", margin: 2 }, top: { direction: "vertical", margin: 2 } };
      Object.assign(spec.config.legend, { orient: "top", layout });
      spec.config.axisY = { labelLimit: width / 3 };
      forEachObject(spec, ({ legend, scale }) => {
        if (!legend?.columns) return;
        const labelWidth = CHARACTER_WIDTH * Math.max(...scale.domain.map((label) => String(label).length + 4));
        legend.columns = Math.max(1, Math.floor((width - AXIS_WIDTH) / labelWidth));
        legend.labelLimit = width - AXIS_WIDTH - 24;
      });
    }
    if (!spec.facet) {
      const autosize = { type: "fit-x", contains: "padding" };
      return Object.assign(spec, { width: Math.min(width, spec.width + 2 * AXIS_WIDTH), autosize });
    }
    const panelsWidth = width - AXIS_WIDTH + PANEL_SPACING;
    spec.columns = Math.max(1, Math.min(spec.columns, Math.floor(panelsWidth / (MIN_PANEL_WIDTH + PANEL_SPACING))));
    const panelWidth = Math.min(spec.spec.width, panelsWidth / spec.columns - PANEL_SPACING) - excessWidth / spec.columns;
    spec.spec.width = spec.facet.header.labelLimit = Math.max(MIN_PANEL_WIDTH / 2, Math.floor(panelWidth));
    return spec;
  }

  async function drawChart(container) {
    const width = container.clientWidth;
    const key = `${width} ${getViewKey()}`;
    if (!width || drawings.get(container)?.key === key) return;
    const embedChart = async (excessWidth) => {
      drawings.get(container)?.finalize();
      const spec = fitSpec(createCurrentSpec(container.dataset.chart), width, excessWidth);
      const { finalize } = await vegaEmbed(container, spec, EMBED_OPTIONS);
      drawings.set(container, { key, finalize });
      const svg = container.querySelector("svg");
      svg.ariaHidden = true; // the container has the text alternative
      return svg.width.baseVal.value - width;
    };
    container.style.minHeight = `${container.offsetHeight}px`; // keeps the scroll position while it is empty
    const excessWidth = await embedChart(0);
    if (excessWidth > 8) await embedChart(excessWidth); // Vega-Lite cannot fit facets by itself
    container.style.minHeight = "";
  }

  function scheduleDrawing(container) {
    container.ariaBusy = true;
    queue = queue
      .then(() => new Promise((resolve) => setTimeout(resolve))) // lets the page handle input between charts
      .then(() => drawChart(container))
      .catch(reportError)
      .then(() => { container.ariaBusy = false; });
  }

  async function saveChart(name, format) {
    const spec = createCurrentSpec(name);
    const { view, finalize } = await vegaEmbed(document.createElement("div"), spec, EMBED_OPTIONS);
    const svg = await view.toSVG();
    let blob = new Blob([svg], { type: "image/svg+xml" });
    if (format === "png") {
      const [width, height] = svg.match(/width="([\d.]+)" height="([\d.]+)"/).slice(1);
      const canvas = await view.toCanvas(Math.min(PNG_SCALE, Math.sqrt(MAX_CANVAS_PIXELS / (width * height))));
      blob = await new Promise((resolve) => canvas.toBlob(resolve));
    }
    finalize();
    downloadFile(`${name}.${format}`, blob);
  }

  // It also reports each container at the start, and when closed details open.
  const widthObserver = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      if (drawings.get(target)?.key !== `${target.clientWidth} ${getViewKey()}`) scheduleDrawing(target);
    }
  });
  for (const container of containers) {
    widthObserver.observe(container);
    for (const button of container.closest("figure").querySelectorAll("[data-format]")) {
      button.onclick = () => saveChart(container.dataset.chart, button.dataset.format);
    }
  }
  addEventListener("viewchange", () => containers.forEach(scheduleDrawing));
})();
