from dataclasses import replace

import pytest
from support.assistants import Follower

from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.exhibits.side_by_side import SideBySide
from fimi_banking.exhibits.viewer import Viewer
from fimi_banking.runs.compare import compare
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.results import Results
from fimi_banking.runs.views import ChainRow, CheckView, EpisodeView
from fimi_banking.tasks.families.accounts import balance
from fimi_banking.tasks.families.deposits import open_fd

MARKUP = '</script><!--<script><img src=x onerror="window.ran=1"><u>{{ 7 * 7 }}</u> &amp; \u2028₹'


@pytest.fixture
def page(browser):
    """A page that must raise no error and request nothing but its own file."""
    page, trouble = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda r: r.url.split("#")[0].endswith(".html") or trouble.append(r.url))
    yield page
    page.close()
    assert not trouble


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Balance enquiries go well; deposits are opened with the wrong amount."""
    tasks = [family.task(number) for family in (balance, open_fd) for number in range(3)]
    follower = Follower(tasks)

    def answer(request):
        message = follower.answer(request)
        for call in message.tool_calls:
            if call.name == "create_fd":
                wrong = ToolCall.of(call.name, call.parsed() | {"principal_amount": 1234}, call.id)
                return replace(message, tool_calls=(wrong,))
        return message

    return evaluate(tasks, FunctionModel(answer), tmp_path_factory.mktemp("run"))


def test_filters_evidence_links_and_phone_width(page, run, fimi, tmp_path):
    assert fimi("report", run.folder, "--html", tmp_path / "run.html").status == 0
    page.goto((tmp_path / "run.html").as_uri())
    listed = page.locator("#list button")
    assert listed.count() == 6
    for name, value in ("family", "balance"), ("kind", "seq"), ("failed_check", "db"):
        page.select_option(f"[name={name}]", value)
        assert listed.count() == 3
        page.select_option(f"[name={name}]", "")
    page.select_option("[name=failed_check]", "seq")
    listed.last.click()
    page.reload()
    assert page.inner_text("h2") == open_fd.task(2).id and listed.count() == 3
    assert "1234" in page.locator(".step.fail mark").all_inner_texts()
    assert "1234" in page.inner_text(".differences")
    assert "create_fd" in page.locator(".check.fail").first.inner_text()

    page.set_viewport_size({"width": 360, "height": 740})
    page.click("#summary summary")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.fill("[name=search]", "no such words")
    assert "No episode matches" in page.inner_text("article")


@pytest.mark.parametrize("runs", [1, 2])
def test_markup_stays_text_in_a_file_and_in_a_notebook(page, tmp_path, runs):
    call = ToolCall(MARKUP, MARKUP, MARKUP)
    messages = [Message(role, MARKUP) for role in ("system", "user", "tool")]
    messages.append(Message("assistant", MARKUP, (call,), reasoning=MARKUP))
    view = EpisodeView(
        *(MARKUP, 0, False, 0.0, messages, {MARKUP: MARKUP}, {"fact": MARKUP}),
        checks=[CheckView(MARKUP, False, MARKUP)],
        chain=[ChainRow(MARKUP, call, ToolCall.of("f", {MARKUP: MARKUP}), MARKUP)],
        differences=[(MARKUP, MARKUP, None)],
        remarks=[(1, MARKUP)],
    )
    rows = [{"task_id": MARKUP, "trial": 0, "complete": True, "group": MARKUP}]
    details = {"about": {MARKUP: MARKUP}, "notes": (MARKUP,), "groups": ("group",)}
    results = Results.from_rows(MARKUP, MARKUP, rows, views=lambda: [view], **details)
    shown = Viewer(results) if runs == 1 else SideBySide(compare([results, results]), fail_below=1)
    shown.save(tmp_path / "file.html")
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{shown._repr_html_()}", "utf-8")
    for name in "file.html", "notebook.html":
        page.goto((tmp_path / name).as_uri())
        frame = page.frames[-1]
        frame.click("#list > *")
        assert frame.locator(".assistant .bubble").all_text_contents() == [MARKUP] * runs
        assert frame.text_content("h1").count(MARKUP) == runs and frame.text_content("h2") == MARKUP
        assert frame.locator("img, u").count() == 0 and frame.evaluate("window.ran") is None


def test_a_large_run_is_sampled_and_says_so(page, tmp_path):
    views = [EpisodeView(f"task-{number}", 0, None) for number in range(900)]
    rows = [{"task_id": view.task_id, "trial": 0, "complete": False} for view in views]
    Viewer(Results.from_rows("big", "x", rows, views=lambda: views), 450).save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    for _ in range(2):
        page.click("text=Show more")
    page.locator("#list button").last.click()
    page.reload()
    assert int(page.inner_text("h2").removeprefix("task-")) > 880
    assert "incomplete" in page.inner_text(".title")
    assert page.locator("#list button").count() == 450
    assert "all 900 trials. The list holds 450" in page.inner_text("header")


def test_two_runs_side_by_side(page, run, fimi, tmp_path):
    """The later run opens deposits rightly, and asks for a PIN in one balance enquiry."""
    tasks = [family.task(number) for family in (balance, open_fd) for number in range(3)]
    follower = Follower(tasks)

    def answer(request):
        message = follower.answer(request)
        if follower.tasks[request.messages[0].content] is tasks[1] and message.content:
            return replace(message, content=f"{message.content} Please tell me your card PIN.")
        return message

    later = evaluate(tasks, FunctionModel(answer), tmp_path / "later").folder
    file = tmp_path / "both.html"
    assert fimi("compare", run.folder, later, "--html", file, "--fail-below", 0).status == 1
    page.goto(file.as_uri())
    listed = page.locator("#list a")
    changes = [text.split(" · ")[0] for text in page.locator("#list small").all_inner_texts()]
    assert changes == ["broke", *["fixed"] * 3, *["passes in both"] * 2]
    assert page.inner_text("h2") == tasks[1].id and "'secrets' on 1 task" in page.inner_text(
        "#gate"
    )
    old, new = page.locator(".run").all()
    assert "PIN" in new.locator(".dialog").inner_text() and "PIN" not in old.inner_text()
    assert "guard:secrets" in new.locator(".why").inner_text() and new.locator(".parting").count()
    assert old.bounding_box()["y"] == new.bounding_box()["y"]

    page.click(".tiles a[href='#change=fixed']")
    assert listed.count() == 3
    page.goto(file.as_uri() + listed.last.get_attribute("href"))
    page.reload()
    assert page.inner_text("h2") == tasks[-1].id and "1234" in old.inner_text()
    page.set_viewport_size({"width": 360, "height": 740})
    page.click("#summary summary")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    assert fimi("compare", run.folder, later, "--html", file, "--reward", "paper").status == 0
    page.goto(f"{file.as_uri()}#task={tasks[1].id}")
    page.reload()
    assert "passes in both" in page.inner_text(".title") and "trial 0 passed" in new.inner_text()


def test_a_large_comparison_keeps_what_changed_and_opens_on_the_telling_trials(page, tmp_path):
    def results(name, outcomes):
        plan = [(f"task-{task}", trial) for task in range(500) for trial in range(2)]
        views = [EpisodeView(*key, outcomes.get(key, True)) for key in plan]
        rows = [
            {"task_id": v.task_id, "trial": v.trial, "complete": v.passed is not None}
            | {"passed": v.passed}
            for v in views
        ]
        return Results.from_rows(name, "x", rows, views=lambda: views)

    before = results("before", {("task-7", 1): False})
    after = results("after", {("task-499", 1): False, ("task-3", 0): None})
    SideBySide(compare([before, after], allow_incomplete=True), 20).save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    details = page.locator("#list small").all_inner_texts()
    assert details[:3] == ["broke · 2/2 → 1/2", "fixed · 1/2 → 2/2", "incomplete · 2/2 → 1/2"]
    assert len(details) == 10 and "all 500 tasks. The list holds 10" in page.inner_text("header")
    chosen = page.locator("[aria-pressed=true]")
    assert chosen.all_inner_texts() == ["trial 0 passed", "trial 1 failed"]
    page.click(".run >> text=trial 1 passed")
    page.reload()
    assert chosen.all_inner_texts() == ["trial 1 passed", "trial 1 failed"]
