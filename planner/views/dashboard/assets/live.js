// Shows what the server made of the state, and turns clicks on it into new states.
(() => {
  const PAUSE_MS = 400;
  const set = (id, props) => window.dash_clientside.set_props(id, props);
  let timer;

  async function fill(element, html) {
    const plots = new Map([...element.querySelectorAll(".js-plotly-plot")].map((plot) => [plot.id, plot]));
    const before = element.querySelector("#later");
    element.innerHTML = html;
    // A slow part stays, dimmed, until the next one comes, so that the page does not jump.
    const later = element.querySelector("#later");
    if (before && before.dataset.part === later?.dataset.part) later.replaceChildren(...before.children);
    plots.forEach((plot, id) => plot.isConnected && plots.delete(id));
    for (const plot of await planner.draw(element, plots)) {
      plot.removeAllListeners("plotly_click");
      plot.on("plotly_click", ({ points: [point] }) => point.customdata && set("url", { search: point.customdata }));
    }
  }

  function ask(command, pause) {
    clearTimeout(timer);
    const later = document.getElementById("later");
    if (later) timer = setTimeout(() => set("ask", { data: { ...later.dataset, command, at: Date.now() } }), pause);
  }

  document.addEventListener("click", (event) => {
    const link = event.target.closest('#main a[href^="?"]');
    if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
      event.preventDefault();
      set("url", { search: link.getAttribute("href") });
    }
    if (event.target.dataset.command) ask(event.target.dataset.command, 0);
  });

  window.dash_clientside = window.dash_clientside || {};
  window.dash_clientside.planner = {
    show(page) {
      if (!page) return;
      fill(document.getElementById("main"), page.html).then(() => {
        document.body.dataset.drawn = Number(document.body.dataset.drawn || 0) + 1;
      });
      // Advice is asked for only after a pause, so that it does not hold up the next change.
      ask("", document.getElementById("later")?.dataset.part === "advice" ? PAUSE_MS : 0);
    },
    async reply(reply) {
      const later = document.getElementById("later");
      if (!reply || later?.dataset.query !== reply.query || later.dataset.part !== reply.part) return;
      const progress = document.getElementById("progress");
      if (reply.progress) ask("", PAUSE_MS);
      if (!reply.html) return;
      if (reply.progress && later.querySelector("progress")) progress.textContent = reply.progress;
      else await fill(later, reply.html);
      later.removeAttribute("aria-busy");
    },
  };
})();
