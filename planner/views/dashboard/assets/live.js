// Turns each event into a new address, and shows what the server makes of that.
(() => {
  const PAUSE_MS = 400;
  const LINKS = 'a[href^="?"], a[href^="/download/"]';
  const element = (id) => document.getElementById(id);
  const events = []; // that the server has yet to apply, oldest first
  let isApplying = false;
  let now = { query: location.search }; // the latest answer of the "edit" action
  let drawn = ""; // the address that the main area shows
  let good = ""; // the last job that had an answer
  let search = null; // this tab's running search: its key and its status
  let wantedDownload = ""; // the path of one that waits for the page
  let pageError = null; // why the main area has not followed the controls
  let pauseTimer;

  // Failures

  // The banner dims the answer. So while the page is out of date, the end of another failure does not hide it.
  function showFailure(error, retry, label = "Try again") {
    if (!error && pageError) [error, retry] = [pageError, () => send({})];
    const banner = element("failure");
    banner.hidden = !error;
    banner.textContent = error ? `${error.message} ` : "";
    if (!retry) return;
    const button = Object.assign(document.createElement("button"), { className: "button", textContent: label });
    button.onclick = () => (retry(), showFailure(null));
    banner.append(button);
  }

  const run = (slot, action, args, onProgress) => tasks.run(slot, action, args, { onProgress, onTrouble: showFailure });

  function failed(error) {
    delete document.body.dataset.busy;
    [pageError, wantedDownload] = [error, ""];
    showFailure(error, () => send({}));
  }

  // From an event to a page

  function send(event) {
    events.push(event);
    pageError = null;
    document.body.dataset.busy = "";
    clearTimeout(pauseTimer);
    ["page", "part", "remedy"].forEach(tasks.cancel);
    if (!isApplying) applyEvents().then(showPage).catch(failed);
  }

  // One at a time, each to the address that the one before gave. One that did not reach the server waits for the next.
  async function applyEvents() {
    isApplying = true;
    let problem = "";
    try {
      while (events.length) {
        const { query = now.query, ...event } = events[0];
        const isFollowed = "query" in events[0];
        if (!isFollowed) event.typed = sidebar.takeText();
        const before = now.query;
        now = await run("edit", "edit", { query, good, event }).catch((error) => {
          if (!error.isUnreachable) events.shift();
          throw error;
        });
        events.shift();
        problem = now.problem || problem;
        sidebar.showText(now.controls[sidebar.BOX], now.took_text ? event.typed[1] : undefined);
        // An address that was followed is left as it is, or the Back button would only ever return to it.
        if (!isFollowed && now.query !== before) history.pushState(null, "", now.query);
      }
    } finally {
      isApplying = false;
    }
    sidebar.showMenus(now.controls, now.uploads);
    if (search && now.search_key && now.search_key !== search.key) stopSearch(); // its best so far is kept
    return problem;
  }

  async function showPage(problem) {
    const { query } = now;
    const page = await run("page", "page", { query, good, problem }, showStatus);
    if (!page) return;
    [drawn, good] = [query, page.good];
    showFailure(null);
    delete document.body.dataset.busy;
    const filled = fill(element("main"), page.html);
    // These are asked for only after a pause, so that they do not slow the next change.
    if (["advice", "deployments", "modes"].includes(element("later")?.dataset.part)) pauseTimer = setTimeout(askForPart, PAUSE_MS);
    else askForPart();
    askForRemedy().catch(failed);
    const link = wantedDownload && !element("problem") && document.querySelector(`a[href^="${wantedDownload}?"]`);
    wantedDownload = "";
    if (link) download(link);
    await filled;
    document.body.dataset.drawn = Number(document.body.dataset.drawn || 0) + 1;
  }

  function showStatus(words) {
    element("busy").textContent = words === "Starting" ? "Simulating…" : `${words}…`;
  }

  async function fill(parent, html) {
    const plots = new Map([...parent.querySelectorAll(".js-plotly-plot")].map((plot) => [plot.id, plot]));
    const before = parent.querySelector("#later");
    parent.innerHTML = html;
    // A slow part stays, dimmed, until the next one comes, so that the page does not jump.
    const later = parent.querySelector("#later");
    if (before && before.dataset.part === later?.dataset.part) later.replaceChildren(...before.children);
    plots.forEach((plot, id) => plot.isConnected && plots.delete(id));
    showSearch();
    for (const plot of await planner.draw(parent, plots)) {
      if (!plot.on || plot.followsClicks) continue; // it has been purged meanwhile, or is an earlier one
      plot.followsClicks = true;
      plot.on("plotly_click", ({ points: [{ customdata }] }) => /^\?/.test(customdata) && follow(customdata));
    }
  }

  async function askForPart() {
    const later = element("later");
    try {
      while (later?.isConnected && !("busy" in document.body.dataset)) {
        const part = await run("part", "part", { part: later.dataset.part, query: later.dataset.query });
        if (!part) return;
        await fill(later, part.html);
        later.removeAttribute("aria-busy");
        if (!part.progress) return;
      }
    } catch (error) {
      failed(error);
    }
  }

  async function askForRemedy() {
    const place = element("remedies");
    const html = place && (await run("remedy", "remedy", { query: drawn }));
    if (typeof html === "string") place.outerHTML = html;
  }

  const follow = (address, from = drawn) => send({ link: [from, address] });

  // Searches

  function showSearch() {
    if (!element("searching")) return;
    const isRunning = search?.key === now.search_key;
    element("searching").querySelector("progress").hidden = !isRunning;
    element("search-button").textContent = isRunning ? "Stop" : "Run a search";
    if (isRunning) element("progress").textContent = search.status;
  }

  async function startSearch() {
    const mine = (search = { key: now.search_key, status: "Starting" });
    showFailure(null);
    showSearch();
    let status = "The search was stopped.";
    try {
      const hasAnswer = await run("search", "search", { query: now.query }, (words) => {
        if (mine.isStopping) stopSearch(); // again, in case the first request overtook the search's own
        else mine.status = words;
        showSearch();
      });
      if (hasAnswer && element("later")?.dataset.part === "search") await askForPart();
      if (hasAnswer && !mine.isStopping) status = "";
    } catch (error) {
      status = "The search has ended without an answer.";
      showFailure(error);
    }
    if (search !== mine) return;
    search = null;
    showSearch();
    if (status && mine.key === now.search_key && element("progress")) element("progress").textContent = status;
  }

  function stopSearch() {
    Object.assign(search, { isStopping: true, status: "Stopping" });
    showSearch();
    tasks.stop("search").catch(showFailure);
  }

  // Downloads

  // The file has to be that of the job which the controls show, so it waits for any change that is under way.
  async function download(link) {
    const { pathname, search: query } = new URL(link.href);
    if (pageError || sidebar.hasNewText()) send({});
    if ("busy" in document.body.dataset && link.closest(".toolbar")) {
      wantedDownload = pathname;
      return;
    }
    link.setAttribute("aria-busy", "true");
    try {
      const file = await run(`download ${pathname}`, "download", { what: pathname.split("/").pop(), query });
      if (!file) return;
      const href = URL.createObjectURL(new Blob([file[1]], { type: "application/octet-stream" }));
      Object.assign(document.createElement("a"), { href, download: file[0] }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      showFailure(error, () => download(link));
    }
    link.removeAttribute("aria-busy");
  }

  // The user's events

  // The box keeps the focus, since the page that leaving it would ask for could replace the link before the click ends.
  document.addEventListener("mousedown", (event) => event.target.closest(LINKS) && event.preventDefault());
  document.addEventListener("click", (event) => {
    const link = event.target.closest(LINKS);
    if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
      event.preventDefault();
      if (link.hasAttribute("download")) download(link);
      else follow(link.getAttribute("href"), link.closest("aside") ? now.query : drawn);
    }
    if (event.target.id === "search-button") (search?.key === now.search_key ? stopSearch : startSearch)();
  });
  document.addEventListener("keydown", (event) => event.target.id === sidebar.BOX && event.key === "Enter" && send({}));
  document.addEventListener("focusout", (event) => event.target.id === sidebar.BOX && sidebar.hasNewText() && send({}));
  addEventListener("popstate", () => send({ query: location.search }));
  addEventListener("pageshow", (event) => event.persisted && location.reload()); // its tasks were ended as it left

  // Before Dash reads the files into memory.
  function checkFiles(event) {
    const files = [...(event.dataTransfer?.files ?? event.target.files ?? [])];
    const message = event.target.closest("#upload") && sidebar.refusalOf(files);
    if (!message) return;
    event.preventDefault();
    event.stopPropagation();
    if (event.type === "change") event.target.value = "";
    showFailure({ message }, () => send({}), "Close");
  }
  for (const type of ["change", "drop"]) addEventListener(type, checkFiles, { capture: true });

  let hasStarted = false;
  window.dash_clientside = window.dash_clientside || {};
  window.dash_clientside.planner = {
    chosen() {
      if (!hasStarted) send({ query: location.search });
      hasStarted = true;
      const chosen = sidebar.chosen(window.dash_clientside.callback_context.triggered);
      if (Object.keys(chosen).length) send({ chosen });
    },
    uploaded(contents, names) {
      if (!contents) return;
      send({ files: names.map((name, index) => [name, contents[index]]) });
      window.dash_clientside.set_props("upload", { contents: null }); // so that the same file can come again
    },
  };
})();
