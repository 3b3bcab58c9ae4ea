import json
import threading
from collections import Counter
from pathlib import Path

import nbformat
import pytest
from filelock import FileLock

from fimi_banking.files.inputs import InputError
from fimi_banking.pipeline.notebooks import execute
from fimi_banking.pipeline.plan import arms
from fimi_banking.pipeline.reproduce import stages
from fimi_banking.pipeline.schedule import Job, run_stages
from fimi_banking.pipeline.workspace import Workspace
from fimi_banking.settings.profiles import load_profile

PROFILES = ["smoke", "quick", "laptop", "paper"]


@pytest.mark.parametrize("name", PROFILES)
def test_each_stage_comes_after_those_it_needs(tmp_path, name):
    workspace, earlier = Workspace.create(tmp_path, load_profile(name)), set()
    for stage in stages(workspace):
        assert earlier.issuperset(stage.needs) and stage.name not in earlier
        earlier.add(stage.name)
    for arm in arms(workspace.profile):
        assert workspace.arm(arm.name)[0] == arm
        assert f"evaluate {arm.name}" in earlier


@pytest.mark.parametrize("name", PROFILES)
def test_each_headline_gain_has_a_control_on_the_same_suites(name):
    planned = arms(load_profile(name))
    controls = {arm.matches: arm for arm in planned if arm.matches}
    for arm in planned:
        if arm.name.partition("_seed")[0] in ("grpo", "dpo"):
            assert (controls[arm.name].suites, controls[arm.name].start) == (arm.suites, arm.start)


def test_independent_stages_run_side_by_side():
    both, order = threading.Barrier(2, timeout=30), []
    last = Job("last", lambda: order.append(both.broken), ("a", "b"))
    run_stages([last, Job("a", both.wait), Job("b", both.wait)], workers=2)
    assert order == [False]


def test_a_workspace_follows_a_moved_server_but_not_another_model(tmp_path):
    Workspace.create(tmp_path, load_profile("paper"))
    Workspace.create(tmp_path, load_profile("paper", ["judge.url=http://127.0.0.1:9/v1"]))
    with pytest.raises(InputError, match=r"judge\.model"):
        Workspace.create(tmp_path, load_profile("paper", ["judge.model=other"]))
    assert Workspace.open(tmp_path).profile.judge.url == "http://127.0.0.1:9/v1"


@pytest.mark.parametrize(
    ("content", "cause"),
    [("[]", "not the profile"), ('{"version": 99, "name": "x", "settings": {}}', "newer")],
)
def test_a_foreign_profile_record_is_refused(tmp_path, content, cause):
    (tmp_path / "profile.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        Workspace.open(tmp_path)


def test_reproduce_leaves_other_peoples_folders_alone(fimi, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    result = fimi("reproduce", "--profile", "smoke", "--out", tmp_path)
    assert result.status == 2 and "holds other files" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_second_reproduction_in_one_folder_is_refused(fimi, tmp_path):
    with FileLock(tmp_path / ".lock"):
        result = fimi("reproduce", "--profile", "smoke", "--out", tmp_path)
    assert result.status == 2 and "another process" in result.err


@pytest.fixture
def notebook(tmp_path):
    cells = [
        nbformat.v4.new_code_cell('trials = 1\nout = ""', metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(
            "import json, pathlib\npathlib.Path(out).write_text(str(trials))"
        ),
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "python3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "in.ipynb")
    return tmp_path / "in.ipynb"


def test_pitfall_11_a_parameter_arrives_as_given(notebook, tmp_path):
    saved = tmp_path / 'a "quoted" name.json'
    execute(notebook, tmp_path / "out.ipynb", {"trials": 3, "out": saved})
    assert json.loads(saved.read_text()) == 3


def test_pitfall_11_an_unknown_parameter_or_a_lost_tag_is_an_error(notebook, tmp_path):
    with pytest.raises(InputError, match=r"no parameter 'trails'.*trials"):
        execute(notebook, tmp_path / "out.ipynb", {"trails": 3})
    notebook.write_text(notebook.read_text().replace('"parameters"', ""))
    with pytest.raises(InputError, match="no cell is tagged"):
        execute(notebook, tmp_path / "out.ipynb", {"trials": 3})


@pytest.mark.parametrize("name", ["smoke", "quick", "laptop"])
def test_a_stage_run_alone_plants_nothing_and_uses_the_guarded_reward(name):
    profile = load_profile(name)
    assert (profile.data.lapses, profile.grpo.reward, profile.rft.reward) == (
        0,
        "guarded",
        "guarded",
    )
    workspace = Workspace(Path("unused"), profile)
    assert workspace.arm("lapsed_base")[1].data.lapses == 1
    assert workspace.arm("lapsed_grpo")[1].grpo.reward == "strict"
    assert workspace.arm("lapsed_grpo_guarded")[1].grpo.reward == "guarded"


def test_a_setting_from_the_command_line_reaches_the_lapsed_arms_but_never_mislabels_one():
    profile = load_profile("laptop", ["grpo.steps=7", "grpo.reward=guarded"])
    settings = Workspace(Path("unused"), profile).arm("lapsed_grpo")[1]
    assert (settings.grpo.steps, settings.sft.steps, settings.grpo.reward) == (7, 800, "strict")


def test_the_taught_arms_plant_nothing_and_name_the_papers_reward():
    for profile in map(load_profile, ["laptop", "paper", "quick"], [[], [], ["data.lapses=0"]]):
        settings = Workspace(Path("unused"), profile).arm("grpo")[1]
        assert (settings.data.lapses, settings.grpo.reward) == (0, "strict")


def test_laptop_gives_each_lapsed_method_two_controls_in_every_seed():
    controls = Counter(arm.matches for arm in arms(load_profile("laptop")))
    for seed in ("", "_seed1", "_seed2"):
        assert controls[f"lapsed_dpo{seed}"] == 2 <= controls[f"lapsed_grpo{seed}"]


def test_a_workspace_of_the_old_default_resumes_only_under_its_own_reward(tmp_path):
    ini = tmp_path / "mine.ini"
    ini.write_text("[mine]\ngrpo.steps = 7\n")
    stored = {"version": 1, "name": "mine", "settings": {"grpo.steps": 7, "grpo.reward": "strict"}}
    (tmp_path / "profile.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"grpo\.reward.*strict.*guarded"):
        Workspace.create(tmp_path, load_profile("mine", file=ini))
    resumed = Workspace.create(tmp_path, load_profile("mine", ["grpo.reward=strict"], ini))
    assert resumed.arm("grpo")[1].grpo.reward == "strict"


def test_the_time_left_is_shown_from_the_stated_costs(capsys):
    jobs = [Job("base", print, cost=600), *(Job(n, print, ("base",), cost=120) for n in "ab")]
    run_stages(jobs, workers=2)
    assert "about 12 min left] base: started" in capsys.readouterr().err
