// The address chooses the screen, which is asked for again twice a second.

const SCREENS = new Map([
  ["/", ["overview", overviewScreen]],
  ["/runs", ["runs", runsScreen]],
  ["/inbox", ["inbox", inboxScreen]],
  ["/run", ["run", runScreen]],
]);
const HOSTS = {
  shared: ["completed", "Live"],
  unknown: ["pending", "Live"],
  none: [
    "decision",
    "No host",
    "No host is running. What you decide is kept, and the work goes on when one starts.",
  ],
  unshared: [
    "decision",
    "Host not shared",
    "The host was started without shared=True, so it takes no changes from here.",
  ],
  lost: [
    "failed",
    "Reconnecting",
    "The console does not answer, so this page may be out of date. It keeps trying.",
  ],
  refused: [
    "failed",
    "Signed out",
    "The console was restarted. Open the link that it printed, and this page goes on.",
  ],
};
let visit = null;

/** Only this origin can read the token, which leaves the address at once. */
function keepToken() {
  const given = inAddress();
  if (!given.has("token")) return;
  localStorage.token = given.get("token");
  given.delete("token");
  history.replaceState(null, "", address(location.pathname, [...given]) + location.hash);
}

/** Throws an error with a `status` if the server refuses, and with none if it is not reached. */
async function ask(route, body) {
  const headers = { Authorization: `Bearer ${localStorage.token}` };
  const sending = body
    ? { method: "POST", body: JSON.stringify(body) }
    : { signal: AbortSignal.timeout(60_000) };
  // With no referrer at all, a browser would send its origin as null.
  const response = await fetch(`/api/${route}`, {
    headers,
    referrer: "",
    referrerPolicy: "same-origin",
    ...sending,
  });
  if (response.ok) return response.json();
  throw Object.assign(new Error(await response.text()), { status: response.status });
}

function drawFrame(host) {
  const [look, label, notice] = HOSTS[host];
  const mode = service.readOnly && html("span", "pill pending", "Read-only");
  fill(part("connection"), mode, html("span", `pill ${look}`, label));
  const isRelevant = notice && !(service.readOnly && host === "unshared");
  const text = service.readOnly && host === "none" ? "No host is running." : notice;
  fill(part("notice"), isRelevant && keyed(host, html("p", look, text)));
  fill(part("needs"), service.needs > 0 && html("b", "", count(service.needs)));
  fill(part("log-name"), own(service.log));
  const title = visible(
    `${service.needs ? `(${service.needs}) ` : ""}${visit.screen.title} · graphfold`,
  );
  if (document.title !== title) document.title = title;
}

function drawProblem(here, message) {
  const target = here.screen.problemAt ?? here.problem;
  fill(target, message && empty("This cannot be shown", capital(message)));
  if (target === here.problem) here.root.hidden = Boolean(message);
}

async function refresh(isAsked = true) {
  const [here, turn, began] = [visit, ++visit.turn, performance.now()];
  clearTimeout(here.timer);
  const query = [
    ...inAddress(),
    ...Object.entries({ ...here.screen.query?.(), have: here.version }),
  ];
  const answer = await ask(address(here.route, query)).catch((error) => ({ error }));
  if (here !== visit || turn !== here.turn) return;
  // What is slow to read or to draw is asked for less often, so that the host keeps its processor.
  const pause = () => Math.max(document.hidden ? 3000 : 800, 2 * (performance.now() - began));
  try {
    const { error, view, ...rest } = answer;
    if (error?.status === 401) return drawFrame("refused");
    if (error && !error.status) return drawFrame("lost");
    // A read that met a prune succeeds the next time, and must not cost the reader their place.
    const hadErrors = here.errors > 0;
    here.errors = error ? here.errors + 1 : 0;
    if (error) return (!here.view || here.errors > 1) && drawProblem(here, error.message);
    [service, here.view, here.version] = [rest, view ?? here.view, rest.version];
    drawFrame(service.host);
    if (!here.screen.problemAt) drawProblem(here, null);
    // With nothing new, only the ages change, and what was kept for the reader may go.
    if (view === null && !isAsked && !hadErrors && began - here.drawnAt < 5000) return;
    here.drawnAt = began;
    here.screen.draw(here.view);
  } finally {
    here.timer = setTimeout(refresh, Math.min(pause(), 20_000), false);
  }
}

function enter() {
  const place = location.pathname + location.search;
  if (place === visit?.place) return; // The rest of the address is the report's.
  visit?.screen.leave?.();
  clearTimeout(visit?.timer);
  part("dialog").close();
  const [route, create] = SCREENS.get(location.pathname) ?? SCREENS.get("/");
  const [root, problem] = [html("div", "root"), html("div", "")];
  part("screen").replaceChildren(problem, root);
  part("screen").role = route === "run" ? null : "main"; // The report has its own.
  if (visit) part("screen").focus({ preventScroll: true });
  visit = { place, route, root, problem, turn: 0, errors: 0, screen: create(root) };
  const current = { overview: "/", inbox: "/inbox" }[route] ?? "/runs";
  for (const tab of document.querySelectorAll("nav a")) {
    tab.setAttribute("aria-current", tab.getAttribute("href") === current && "page");
  }
  refresh();
}

function go(href) {
  if (href !== location.pathname + location.search) history.pushState(null, "", href);
  scrollTo(0, 0);
  enter();
}

addEventListener("click", (event) => {
  const href = event.target.closest("a[href^='/']")?.getAttribute("href");
  if (!href || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(href);
});
addEventListener("popstate", enter);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
keepToken();
enter();
