"use strict";
// Whatever a model or a customer wrote reaches the page only as a text node.
const data = JSON.parse(document.getElementById("episodes").textContent);
const [filters, count, list, article] =
  ["filters", "count", "list", "episode"].map((id) => document.getElementById(id));
const PAGE = 200;
const SPEAKERS = { user: "Customer", assistant: "Assistant" };
const controls = new Map();
let listing; // What the list holds, and how each entry is shown: see `start`.
let matching = [];
let current;

function make(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat(2)) if (child) node.append(child);
  return node;
}

const words = (name) => name.replaceAll("_", " ");
const tone = (passed) => (passed === null ? "open" : passed ? "pass" : "fail");
const shadeOf = (episode) => (episode.unjudged ? "open" : tone(episode.passed));
const result = (episode) =>
  episode.unjudged ? "unjudged" : { open: "incomplete", pass: "passed", fail: "failed" }[tone(episode.passed)];
const failed = (episode) => episode.checks.filter((c) => c.passed === false).map((c) => c.name);

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

// The dialog

function fold(label, text) {
  const value = parsed(text);
  const body = value && typeof value === "object" ? JSON.stringify(value, null, 2) : text;
  return make("details.fold", make("summary", `${label} ${text.slice(0, 160)}`), make("pre", body));
}

function turn(message) {
  if (message.role === "tool") return make("div.turn.tool", fold("result", message.content));
  if (!SPEAKERS[message.role]) return make("div.turn", fold("system", message.content));
  const silent = !message.content && !message.tool_calls.length;
  return make(
    `div.turn.${message.role}`,
    make("p.who", SPEAKERS[message.role]),
    message.reasoning && fold("reasoning", message.reasoning),
    message.content && make("div.bubble", message.content),
    silent && make("div.bubble.muted", "(nothing)"),
    message.tool_calls.map((c) => make("div.call", make("code", make("b", c.name), " ", c.arguments))),
  );
}

function dialog({ messages, remarks }) {
  const notes = (keep) => remarks.filter(([at]) => keep(at)).map(([, text]) => make("p.note", text));
  return make(
    "section.dialog",
    make("h3", "Dialog"),
    messages.map((message, index) => [turn(message), ...notes((at) => at === index)]),
    notes((at) => !messages[at]),
    !messages.length && make("p.muted", "Nothing was recorded."),
  );
}

// The evidence

function check({ name, passed, evidence }) {
  const shade = passed === null ? "plain" : tone(passed);
  const label = passed === null ? "not applicable" : passed ? "✓ passed" : "✕ failed";
  const head = make("div", make("b", name), make("span.badge", label));
  return make(`div.check.${shade}`, head, evidence && make("p", evidence));
}

function argumentsOf(call) {
  const value = call && parsed(call.arguments);
  const isObject = value && typeof value === "object" && !Array.isArray(value);
  return isObject ? new Map(Object.entries(value).map(([k, v]) => [k, JSON.stringify(v)])) : null;
}

function side(call, other) {
  if (!call) return make("div.muted", "–");
  const [own, theirs] = [argumentsOf(call), argumentsOf(other)];
  const line = ([key, value]) =>
    make("code", `${key}: `, theirs && theirs.get(key) !== value ? make("mark", value) : value);
  return make("div", make("code", make("b", call.name)), own ? [...own].map(line) : make("code", call.arguments));
}

function step({ status, expected, actual, detail }) {
  const matched = status === "matched";
  return make(
    `div.step.${matched ? "pass" : status === "extra" ? "plain" : "fail"}`,
    make("span.badge", status),
    side(expected, !matched && actual),
    side(actual, !matched && expected),
    detail && make("div.detail.muted", detail),
  );
}

function evidence({ checks, chain, differences }) {
  const row = (tag, cells) => make("tr", cells.map((c) => make(tag, tag === "td" ? make("code", c) : c)));
  return make(
    "section.evidence",
    checks.length > 0 && [make("h3", "Checks"), checks.map(check)],
    chain.length > 0 && [
      make("h3", "Calls against the gold chain"),
      make("div.legend.muted", make("span", "expected"), make("span", "made")),
      chain.map(step),
    ],
    differences.length > 0 && [
      make("h3", "Database difference"),
      make("table.differences", row("th", ["field", "expected", "found"]), differences.map((d) => row("td", d))),
    ],
  );
}

function facts(entries) {
  const fact = ([label, text]) => make("div", make("dt", words(label)), make("dd", text));
  return make("dl.facts", Object.entries(entries).map(fact));
}

const rewardOf = ({ reward }) => (reward === null ? {} : { reward: reward.toFixed(3) });
const verdict = (episode) => make(`span.badge.${shadeOf(episode)}`, result(episode));

// The list and its filters

function show(entry) {
  current = entry;
  [...list.children].forEach((row, index) => {
    if (entry && matching[index] === entry) row.setAttribute("aria-current", "true");
    else row.removeAttribute("aria-current");
  });
  remember();
  const parts = entry ? listing.body(entry) : [make("p.muted", `No ${listing.noun} matches these filters.`)];
  article.replaceChildren(...parts);
}

function extendList() {
  list.querySelector(".more")?.remove();
  for (const entry of matching.slice(list.children.length, list.children.length + PAGE)) {
    const row = listing.row(entry);
    row.addEventListener("click", (event) => {
      if (row.href && (event.ctrlKey || event.metaKey || event.shiftKey)) return;
      event.preventDefault();
      show(entry);
    });
    list.append(row);
  }
  if (list.children.length < matching.length) {
    list.append(make("button.more", "Show more"));
    list.lastChild.addEventListener("click", extendList);
  }
}

function refresh(wanted = (entry) => entry === current) {
  const { entries, noun } = listing;
  const active = [...controls.values()].filter(({ input }) => input.value);
  matching = entries.filter((entry) => active.every(({ input, keep }) => keep(entry, input.value)));
  count.textContent = `${matching.length.toLocaleString("en")} of ${entries.length.toLocaleString("en")} ${noun}s`;
  list.replaceChildren();
  const index = Math.max(matching.findIndex(wanted), 0);
  do extendList();
  while (list.querySelector(".more") && list.children.length <= index + 1);
  show(matching[index]);
  list.scrollTop = list.children[index]?.offsetTop ?? 0;
}

function addFilter(name, input, keep) {
  input.name = name;
  input.addEventListener("input", () => refresh());
  controls.set(name, { input, keep });
  filters.append(make("label", words(name), input));
}

function addChoice(name, valuesOf) {
  const counts = new Map();
  for (const entry of listing.entries) {
    for (const value of new Set(valuesOf(entry))) if (value) counts.set(value, (counts.get(value) ?? 0) + 1);
  }
  if (!counts.size) return;
  const options = [...counts.keys()].sort().map((value) => new Option(`${value} (${counts.get(value)})`, value));
  addFilter(name, make("select", new Option("any", ""), options), (e, value) => valuesOf(e).includes(value));
}

function mentions(episode, query) {
  const said = (m) => [m.content, ...m.tool_calls.map((call) => `${call.name} ${call.arguments}`)];
  episode.text ??= [episode.task_id, ...episode.messages.flatMap(said)].join("\n").toLowerCase();
  return episode.text.includes(query.toLowerCase());
}

// The address holds the filters and the entry, so that any view can be linked to.

function remember() {
  if (location.protocol === "about:") return; // Inside a notebook there is no address.
  const state = [...controls].map(([name, { input }]) => [name, input.value]).filter(([, value]) => value);
  if (current) state.push(...Object.entries(listing.address(current)));
  history.replaceState(null, "", `#${new URLSearchParams(state)}`);
}

function restore(hash = location.hash) {
  const state = new URLSearchParams(hash.slice(1));
  for (const [name, { input }] of controls) input.value = state.get(name) ?? "";
  refresh((entry) => listing.isAt(entry, state));
}

// A listing has `entries` and a `noun` for them. For an entry it gives its `episodes`, a `row` for the
// list, a `body` for the page, an `address`, and whether it `isAt` one. `choices` are its own filters.
function start(chosen) {
  listing = chosen;
  const { entries, episodes, choices } = listing;
  for (const [name, valuesOf] of Object.entries(choices)) addChoice(name, valuesOf);
  for (const name of new Set(entries.flatMap(episodes).flatMap((episode) => Object.keys(episode.facets)))) {
    addChoice(name, (entry) => episodes(entry).map((episode) => episode.facets[name]));
  }
  const search = Object.assign(make("input"), { type: "search", placeholder: "task or words" });
  addFilter("search", search, (entry, query) => episodes(entry).some((episode) => mentions(episode, query)));
  list.addEventListener("keydown", (event) => {
    const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  });
  addEventListener("hashchange", () => restore());
  restore();
}

if (document.body.classList.contains("transcripts")) {
  start({
    entries: data,
    noun: "episode",
    episodes: (episode) => [episode],
    choices: { result: (episode) => [result(episode)], failed_check: failed },
    address: (episode) => ({ task: episode.task_id, trial: episode.trial }),
    isAt: (e, state) => e.task_id === state.get("task") && e.trial === Number(state.get("trial") ?? e.trial),
    row(episode) {
      const mark = { open: "…", pass: "✓", fail: "✕" }[shadeOf(episode)];
      const detail = `trial ${episode.trial} · ${result(episode)} ${episode.passed ? "" : failed(episode).join(", ")}`;
      const label = make("span", episode.task_id, make("small", detail));
      return make(`button.${shadeOf(episode)}`, make("span.mark", mark), label);
    },
    body: (episode) => [
      make("div.title", make("h2", episode.task_id), make("span.muted", `trial ${episode.trial}`), verdict(episode)),
      facts({ ...rewardOf(episode), ...episode.facets, ...episode.facts }),
      make("div.columns", dialog(episode), evidence(episode)),
    ],
  });
}
