// Draws the figures of a report, or of the dashboard's main area.
window.planner = {
  // `earlier` has the plots that were on the page, by id: redrawing one is quicker than making another.
  draw(root, earlier = new Map()) {
    const drawn = [...root.querySelectorAll("script[data-for]")].map((source) => {
      const { data, layout } = JSON.parse(source.textContent);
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
      return [plot, { data, layout, config }];
    });
    earlier.forEach((plot) => Plotly.purge(plot));
    return Promise.all(drawn.map(([plot, figure]) => Plotly.react(plot, figure)));
  },
};
