"""Which base each seed starts from."""

import json
from pathlib import Path

import pytest

from fimi_banking.files.inputs import InputError
from fimi_banking.pipeline.plan import arms
from fimi_banking.pipeline.reproduce import stages
from fimi_banking.pipeline.train import TrainingJob
from fimi_banking.pipeline.workspace import Workspace
from fimi_banking.settings.profiles import load_profile


def test_each_seed_starts_from_its_own_base_which_plays_the_same_suites():
    planned = {arm.name: arm for arm in arms(load_profile("laptop"))}
    further = [arm for arm in planned.values() if arm.seed and arm.start]
    assert {arm.start for arm in further} == {
        f"{start}base_seed{seed}" for start in ("", "lapsed_") for seed in (1, 2, 3, 4)
    }
    for arm in further:
        base = planned[arm.start]
        assert base.seed == arm.seed and set(arm.suites) <= set(base.suites)
        assert base.settings["data.lapses"] == arm.settings["data.lapses"]
        assert arm.matches is None or planned[arm.matches].start == arm.start


def test_a_number_of_seeds_given_by_the_user_reaches_both_starts():
    uneven = load_profile("laptop", ["study.lapsed_settings=study.seeds=4"])
    planned = arms(uneven.with_settings({"study.seeds": 2}))
    bases = {arm.name for arm in planned if arm.seed and not arm.start}
    assert bases == {"base_seed1", "lapsed_base_seed1"}


@pytest.mark.parametrize("first", [0, 1])
def test_no_two_bases_or_controls_read_the_dialogs_in_one_order(first):
    workspace = Workspace(Path("unused"), load_profile("laptop", [f"sft.seed={first}"]))
    seeds = [
        getattr(workspace.arm(f"lapsed_{name}{suffix}")[1], method).seed
        for name, method in (("base", "sft"), ("control", "control"))
        for suffix in ("", "_seed1", "_seed2")
    ]
    assert len(set(seeds)) == 6


def test_seeds_can_be_added_to_a_workspace_and_change_none_of_its_models(tmp_path):
    def models(workspace):
        return {
            arm.name: (arm, workspace.arm(arm.name)[1].model_dump(exclude={"study"}))
            for arm in workspace.plan
        }

    before = models(Workspace.create(tmp_path, load_profile("smoke", ["study.seeds=2"])))
    Workspace.create(tmp_path, load_profile("smoke", ["study.seeds=3"]))
    after = models(Workspace.open(tmp_path))
    assert {name: after[name] for name in before} == before
    assert {after[name][0].seed for name in after.keys() - before.keys()} == {2}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["study.seeds=1"], "study.seeds"),
        (["study.seeds=3", "grpo.steps=9"], "grpo.steps"),
        (["study.seeds=3", "study.lapsed_settings=study.seeds=1"], "study.lapsed_settings"),
        (["study.seeds=3", "study.lapsed_settings=sft.steps=9"], "study.lapsed_settings"),
    ],
)
def test_a_workspace_loses_no_seed_and_takes_no_other_change_with_new_ones(
    tmp_path, settings, named
):
    begun = Workspace.create(tmp_path, load_profile("smoke", ["study.seeds=2"]))
    with pytest.raises(InputError, match=named):
        Workspace.create(tmp_path, load_profile("smoke", settings))
    assert Workspace.open(tmp_path) == begun


def test_a_workspace_begun_with_a_shared_base_keeps_it(tmp_path):
    profile, path = load_profile("laptop"), tmp_path / "profile.json"
    assert Workspace.create(tmp_path, profile).arm("grpo_seed1")[0].start == "base_seed1"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 1}))
    Workspace.create(tmp_path, profile)
    for resumed in (Workspace.open(tmp_path), Workspace(tmp_path, profile)):
        arm, settings = resumed.arm("lapsed_control_seed1")
        assert (arm.start, settings.control.seed) == ("lapsed_base", 1)
        assert not [stage for stage in stages(resumed) if "base_seed" in stage.name]


def test_an_untouched_student_is_the_one_base():
    planned = arms(load_profile("paper", ["study.seeds=3"]))
    assert {arm.start for arm in planned if arm.seed} == {"base"}


def test_the_lapsed_start_is_evaluated_before_the_taught_one_is_trained(tmp_path):
    names = [stage.name for stage in stages(Workspace(tmp_path, load_profile("laptop")))]
    assert all("lapsed" in name or name == "corpus" for name in names[: names.index("train base")])
    assert not any("lapsed" in name for name in names[names.index("train base") :])


def test_a_model_that_has_only_its_tokenizer_is_not_trained_yet(tmp_path):
    profile = load_profile("smoke")
    base = Workspace.create(tmp_path, profile).model("lapsed_base")
    base.mkdir(parents=True)
    (base / "tokenizer_config.json").write_text("{}")
    with pytest.raises(InputError, match="train lapsed_base before lapsed_grpo"):
        TrainingJob.of_arm("grpo", profile, "lapsed_grpo", tmp_path)
    (base / "config.json").write_text("{}")
    assert TrainingJob.of_arm("grpo", profile, "lapsed_grpo", tmp_path).start == str(base)
