// Has the server do work, and waits for it. The routes are in app.py.
window.tasks = (() => {
  const RETRIES = 4, RETRY_MS = 600, TIMEOUT_MS = 60_000;
  const running = new Map(); // by slot: a tab wants one page, one slow part and one search at a time

  // `isUnreachable` says that the same request may work later.
  const failure = (message, isUnreachable = false) => Object.assign(new Error(message), { isUnreachable });

  async function request(path, body) {
    const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    let response;
    try {
      response = await fetch(`/tasks/${path}`, { ...post, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (response.ok) return await response.json();
    } catch {
      throw failure("The server does not answer. Is planner dashboard still running?", true);
    }
    throw failure(`The server refused the request: ${response.status} ${response.statusText}.`, response.status >= 500);
  }

  function cancel(slot) {
    const ticket = running.get(slot);
    running.delete(slot);
    // If this is lost, the server still ends the task once nobody asks for it.
    if (ticket) fetch(`/tasks/${ticket}`, { method: "DELETE", keepalive: true }).catch(() => {});
  }

  // Gives the answer, or undefined if a later task took the slot. `onTrouble` gets the error of each request that
  // will be tried again, and null once one has worked.
  async function run(slot, action, args, { onProgress = () => {}, onTrouble }) {
    cancel(slot);
    const ticket = crypto.randomUUID();
    running.set(slot, ticket);
    let isSubmitted = false, failures = 0;
    try {
      while (running.get(slot) === ticket) {
        let reply;
        try {
          reply = await (isSubmitted ? request(ticket) : request(`${ticket}/${action}`, args));
        } catch (error) {
          if (running.get(slot) !== ticket) break;
          if (!error.isUnreachable || ++failures > RETRIES) throw error;
          onTrouble(error);
          await new Promise((done) => setTimeout(done, RETRY_MS));
          continue;
        }
        if (failures) onTrouble(null);
        [isSubmitted, failures] = [true, 0];
        if (running.get(slot) !== ticket) break;
        if ("answer" in reply) return reply.answer;
        if (!("progress" in reply)) throw failure(reply.refused ?? reply.failed);
        onProgress(reply.progress);
      }
    } finally {
      if (running.get(slot) === ticket) running.delete(slot);
    }
  }

  const stop = async (slot) => running.has(slot) && request(`${running.get(slot)}/stop`, {});

  addEventListener("pagehide", () => [...running.keys()].forEach(cancel));
  return { run, cancel, stop };
})();
