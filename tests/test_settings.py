import pytest

from fimi_banking.files.inputs import InputError
from fimi_banking.settings.profiles import load_profile

CLEAN = "[DEFAULT]\ngrpo.steps = 7\n[mine]\ngrpo.reward = guarded\ndata.train_tasks = 2000\n"


def load(tmp_path, text, encoding="utf-8", overrides=()):
    file = tmp_path / "settings.ini"
    file.write_bytes(text.encode(encoding))
    return load_profile("mine", overrides, file)


@pytest.mark.parametrize("name", ["smoke", "quick", "laptop", "paper"])
def test_the_shipped_profiles_load(name):
    assert load_profile(name).name == name


def test_overrides_beat_the_section_which_beats_the_default(tmp_path):
    assert load(tmp_path, CLEAN).grpo.steps == 7
    assert load(tmp_path, CLEAN + "grpo.steps = 8").grpo.steps == 8
    assert load(tmp_path, CLEAN + "grpo.steps = 8", overrides=["grpo.steps=9"]).grpo.steps == 9


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n\r\n"), "utf-8"),
        (CLEAN.upper(), "utf-8"),
        (CLEAN.lower(), "utf-8"),
        (CLEAN.replace("\ndata", "  ; why\n  data"), "utf-8"),
        (CLEAN.replace("2000", "2,000").replace("guarded", '"guarded"'), "utf-8"),
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    assert load(tmp_path, text, encoding) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("grpo.stepz = 3", r"settings.ini \[mine\]: no setting 'grpo.stepz'.*'grpo.steps'"),
        ("grpo.steps = many", "grpo.steps: Input should be a valid integer"),
        ("grpo.learning_rate = nan", "grpo.learning_rate"),
        ("grpo.temperature = 0,7", "grpo.temperature"),
        ("grpo.reward = paper", "line 6.*already exists"),
        ("judge.model = large", "judge: a model needs a url"),
        ("study.ladder = 64x2, big", "study.ladder"),
        ("evaluation.tasks = 1.000", "evaluation.tasks: 1.000 is ambiguous"),
        ("study.splits = deep ; the long ones", "study.splits.1"),
        ("data.train-tasks = 5", "line 6.*already exists"),
        ("study.lapsed_settings = sft.stepz=3", "lapsed_settings: no setting 'sft.stepz'"),
        ("study.lapsed_settings = sft.steps=3, 4", "lapsed_settings: sft.steps"),
        ("study.lapsed_settings = steps=3", "lapsed_settings"),
        ("study.lapsed_settings = sft.steps=3, sft.steps=4", "twice"),
        ("just words", "line 6"),
        ("#" * 2**20, "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_setting_is_named(tmp_path, line, cause):
    with pytest.raises(InputError, match=cause.replace("line 6", "line +6")):
        load(tmp_path, CLEAN + line)


@pytest.mark.parametrize("items", ["deep ; unseen", "deep;unseen  # both", "\n  deep\n  Unseen"])
def test_no_item_of_a_list_is_lost(tmp_path, items):
    assert load(tmp_path, CLEAN + f"study.splits = {items}").study.splits == ("deep", "unseen")


@pytest.mark.parametrize("between", [", ", " ; ", ",\n    ", "\n\t"])
def test_the_lapsed_settings_stay_whole_and_out_of_the_profile(tmp_path, between):
    written = ["Student.Model = Org/Name", "sft.steps=1,200", "data.families=cards,loans"]
    profile = load(tmp_path, f"{CLEAN}study.lapsed_settings = {between.join(written)}")
    assert profile.study.lapsed_settings == ("student.model=Org/Name", *written[1:])
    assert profile.sft == load(tmp_path, CLEAN).sft


def test_a_misspelt_default_section_is_not_passed_over(tmp_path):
    with pytest.raises(InputError, match=r"\[defaults\]; did you mean \[DEFAULT\]"):
        load(tmp_path, CLEAN.replace("DEFAULT", "Defaults"))


def test_an_unknown_profile_suggests_the_nearest():
    with pytest.raises(InputError, match="did you mean 'laptop'"):
        load_profile("labtop")


def test_only_the_pocket_students_name_ignores_case():
    for written, read in (("Pocket", "pocket"), ("Org/Pocket", "Org/Pocket")):
        assert load_profile("quick", [f"student.model={written}"]).student.model == read
