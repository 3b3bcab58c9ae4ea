
// Two runs side by side. This follows page.js, and builds on its parts.

const LOOKS = {
  broke: ["fail", "▼"],
  fixed: ["pass", "▲"],
  incomplete: ["open", "…"],
  "passes less often": ["fail", "▽"],
  "passes more often": ["pass", "△"],
};
const look = (task) => LOOKS[task.change] ?? ["plain", "="];
const passes = (episodes) => `${episodes.filter((episode) => episode.passed).length}/${episodes.length}`;
const linkTo = (node, task) => Object.assign(node, { href: `#${new URLSearchParams({ task: task.task_id })}` });

// The trial of each run that shows the change best: one with the new harm, or a pass beside a failure.
function telling({ change, harms, sides }) {
  const gained = change === "fixed" || change === "passes more often";
  const lost = change === "broke" || change === "passes less often";
  const harmful = (episode) => harms.some((guard) => failed(episode).includes(`guard:${guard}`));
  const withResult = (episodes, passed) => episodes.find((episode) => episode.passed === passed) ?? episodes[0];
  return [withResult(sides[0], lost), sides[1].find(harmful) ?? withResult(sides[1], gained)];
}

function parted(episode, other, run) {
  const said = (m) => m && JSON.stringify([m.role, m.content, m.tool_calls.map((c) => [c.name, c.arguments])]);
  const at = episode.messages.findIndex((message, index) => said(message) !== said(other?.messages[index]));
  const node = dialog(episode);
  node.firstChild.append(` · ${run}`);
  node.querySelectorAll(".turn")[at]?.before(make("p.parting", "the dialogs differ from here"));
  return node;
}

function column(task, index) {
  const [episode, other] = [task.chosen[index], task.chosen[1 - index]];
  const name = make("div", make("p.who", index ? "Later" : "Earlier"), make("b", data.runs[index]));
  if (!episode) return make("div.run", make("div.title", name), make("p.muted", "Nothing was recorded."));
  const trials = task.sides[index].map((trial) => {
    const button = make(`button.badge.${shadeOf(trial)}`, `trial ${trial.trial} ${result(trial)}`);
    button.setAttribute("aria-pressed", trial === episode);
    button.addEventListener("click", () => {
      task.chosen[index] = trial;
      show(task);
      article.querySelectorAll(".run")[index].querySelector("[aria-pressed=true]").focus();
    });
    return button;
  });
  const own = Object.entries(episode.facets).filter(([key, value]) => other?.facets[key] !== value);
  const [wrong, rest] = [true, false].map((kept) => episode.checks.filter((c) => (c.passed === false) === kept));
  return make(
    "div.run",
    make("div.title", name, trials),
    facts({ ...rewardOf(episode), ...Object.fromEntries(own), ...episode.facts }),
    make("section.why", make("h3", "Failed checks"), wrong.length ? wrong.map(check) : make("p.muted", "None.")),
    parted(episode, other, data.runs[index]),
    evidence({ ...episode, checks: rest }),
  );
}

const linked = new URLSearchParams(location.hash.slice(1)).has("task");
start({
  entries: data.tasks,
  noun: "task",
  episodes: (task) => task.sides.flat(),
  choices: {
    change: (task) => [task.change],
    harm: ({ harms }) => (harms.length ? ["new", ...harms.map((guard) => `new: ${guard}`)] : []),
    now_fails: (task) => task.sides[1].flatMap(failed),
  },
  address(task) {
    const [earlier, later] = (task.chosen ??= telling(task)).map((episode) => episode?.trial ?? "");
    return { task: task.task_id, earlier, later };
  },
  isAt(task, state) {
    if (task.task_id !== state.get("task")) return false;
    const asked = (key, index) => task.sides[index].find((episode) => String(episode.trial) === state.get(key));
    task.chosen = ["earlier", "later"].map((key, index) => asked(key, index) ?? telling(task)[index]);
    return true;
  },
  row(task) {
    const [shade, mark] = look(task);
    const detail = `${task.change} · ${task.sides.map(passes).join(" → ")}${task.harms.length ? " · new harm" : ""}`;
    const label = make("span", task.task_id, make("small", detail));
    return linkTo(make(`a.${shade}`, make("span.mark", mark), label), task);
  },
  body(task) {
    const [before, after] = (task.chosen ??= telling(task));
    const shared = Object.entries(before?.facets ?? {}).filter(([key, value]) => after?.facets[key] === value);
    return [
      make(
        "div.title",
        make("h2", task.task_id),
        make(`span.badge.${look(task)[0]}`, task.change),
        task.harms.map((guard) => make("span.badge.fail", `new harm: ${guard}`)),
      ),
      facts(Object.fromEntries(shared)),
      make("div.runs", column(task, 0), column(task, 1)),
    ];
  },
});
if (linked) article.scrollIntoView();

// In a notebook's frame a link would lead away from the page, so the tiles are followed here.
for (const link of document.querySelectorAll(".tiles a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    restore(link.getAttribute("href"));
    filters.scrollIntoView();
  });
}
