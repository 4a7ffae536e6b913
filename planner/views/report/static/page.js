// Draws the figures of a report, or of the dashboard's main area.
window.planner = {
  // `earlier` has the plots that were on the page, by id: redrawing one is quicker than making another.
  draw(root, earlier = new Map()) {
    const drawn = [...root.querySelectorAll("script[data-for]")].map((source) => {
      const { data, layout, ...details } = JSON.parse(source.textContent);
      let plot = document.getElementById(source.dataset.for);
      // A plot that zooms is made anew, since Plotly would reset it to the range that it was first drawn with.
      if (earlier.has(plot.id) && layout.xaxis.fixedrange) {
        const kept = earlier.get(plot.id);
        earlier.delete(plot.id);
        kept.style.height = plot.style.height;
        plot.replaceWith(kept);
        plot = kept;
      }
      source.remove();
      const config = {
        responsive: true,
        displaylogo: false,
        showSendToCloud: false,
        showTips: false,
        modeBarButtons: [layout.xaxis.fixedrange ? ["toImage"] : ["zoom2d", "pan2d", "resetScale2d", "toImage"]],
        toImageButtonOptions: { filename: plot.id, scale: 2 },
      };
      plot.details = details;
      plot.classList.toggle("side-by-side", "xaxis2" in layout);
      return [plot, { data, layout, config }];
    });
    earlier.forEach((plot) => Plotly.purge(plot));
    return Promise.all(drawn.map(([plot, figure]) => Plotly.react(plot, figure))).then((plots) => {
      const [streams, memory] = ["lanes", "samples"].map((key) => plots.find((plot) => plot.details[key]));
      if (streams && memory) planner.linkTimeline(streams, memory);
      return plots;
    });
  },
};

// The timeline and the memory under it show the same lane, over the same stretch of the step.
planner.linkTimeline = (streams, memory) => {
  const BUCKETS = 600;
  const { open, first_row: firstRow, parts } = streams.details.lanes;
  parts[open] = { data: streams.data.slice(firstRow), shapes: streams.layout.shapes };
  const choice = document.createElement("select");
  choice.append(...Object.keys(parts).map((name) => new Option(name, name, name === open, name === open)));

  // Of the samples in view, the highest and the last in each bucket, and one beyond each edge.
  function samplesIn({ x, y }, [start, end]) {
    const total = (i) => y.reduce((sum, sizes) => sum + sizes[i], 0);
    const bucket = (i) => Math.max(-1, Math.floor(((x[i] - start) / (end - start)) * BUCKETS));
    const kept = [];
    for (let first = 0, last; first < x.length && !(x[kept.at(-1)] > end); first = last + 1) {
      let highest = first;
      for (last = first; bucket(last + 1) === bucket(first); last++) if (total(last + 1) > total(highest)) highest = last + 1;
      if (highest !== last && bucket(first) >= 0) kept.push(highest);
      kept.push(last);
    }
    return { x: y.map(() => kept.map((i) => x[i])), y: y.map((sizes) => kept.map((i) => sizes[i])) };
  }

  // Unlike `relayout`, `update` raises no event that would come back here.
  function show(range) {
    if (String(streams.layout.xaxis.range) !== String(range)) Plotly.update(streams, {}, { "xaxis.range": [...range] });
    Plotly.update(memory, samplesIn(memory.details.samples[choice.value], range), { "xaxis.range": [...range] });
  }

  for (const plot of [streams, memory]) {
    plot.on("plotly_relayout", (change) => {
      if (Object.keys(change).some((key) => key.startsWith("xaxis."))) show(plot.layout.xaxis.range);
    });
  }
  choice.onchange = () => {
    const { data, shapes } = parts[choice.value];
    Plotly.react(streams, [...streams.data.slice(0, firstRow), ...data], { ...streams.layout, shapes });
    show(streams.layout.xaxis.range);
  };
  if (choice.length > 1) {
    const label = Object.assign(document.createElement("label"), { className: "small lane" });
    label.append("Below the line are the streams of ", choice);
    streams.parentElement.before(label);
  }
};

// Plotly draws at the width of the screen, so a page is narrowed to that of the paper, and drawn again, for printing.
{
  const PAPER_HEIGHT_PX = 860; // what A4 and Letter have left under a panel's title and legend
  function fit(isPrinting) {
    document.body.classList.toggle("printing", isPrinting);
    for (const plot of document.querySelectorAll(".js-plotly-plot")) {
      plot.screenHeight ??= parseFloat(plot.style.height);
      const height = isPrinting ? Math.min(plot.screenHeight, PAPER_HEIGHT_PX) : plot.screenHeight;
      plot.style.height = `${height}px`;
      Plotly.relayout(plot, isPrinting ? { width: plot.clientWidth, height } : { width: null, height, autosize: true });
      if (!isPrinting) delete plot.screenHeight;
    }
  }
  addEventListener("beforeprint", () => fit(true));
  addEventListener("afterprint", () => fit(false));
}
