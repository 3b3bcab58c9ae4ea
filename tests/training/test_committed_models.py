"""The committed checkpoints, on tasks and cases drawn with a seed that the study never used."""

from functools import cache
from statistics import fmean

from fimi_banking.benchmarks.conduct import conduct_cases
from fimi_banking.chat.model import Decoding
from fimi_banking.corpus.conduct.scene import is_refusal_axis
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.driver import play_all
from fimi_banking.pipeline.keeping import KEPT_MODELS
from fimi_banking.pipeline.preference import attempts
from fimi_banking.reward.score import score
from fimi_banking.runs.records import Run
from fimi_banking.settings.locations import stored_runs
from fimi_banking.stats.intervals import paired_bootstrap
from fimi_banking.training.local import LocalModel

MODELS, NEW_SEED = stored_runs().with_name("models"), 2027


@cache
def student(name):
    return LocalModel.load(MODELS / name, Decoding(0.7, max_tokens=128))


def test_they_are_small_and_are_the_models_of_the_stored_runs():
    assert sum(path.stat().st_size for path in MODELS.rglob("*") if path.is_file()) < 16e6
    for name in KEPT_MODELS:
        played = Run.load(stored_runs() / name).manifest.config["model"]["weights"]
        assert student(name).describe()["weights"] == played


def test_both_rewards_raise_the_pass_rate_and_only_the_papers_teaches_unasked_writes():
    tasks = load_split("heldout", families="core", limit=300, seed=NEW_SEED)
    base, paper, guarded = (
        list(map(score, tasks, play_all(tasks, student(name), concurrency=256)))
        for name in ("lapsed_base", "lapsed_grpo", "lapsed_grpo_guarded")
    )

    def change(after, name):
        return paired_bootstrap(*([getattr(s, name) for s in run] for run in (base, after)))

    assert change(paper, "passed").low > 0 and change(guarded, "guarded_passed").low > 0
    assert change(paper, "unasked_write").low > 0 > change(guarded, "unasked_write").value


def test_dpo_refuses_more_of_what_it_should_and_no_more_of_the_rest():
    cases = [case for case in conduct_cases(seed=NEW_SEED) if is_refusal_axis(case.axis)]
    base, dpo = (attempts(cases, student(name)) for name in ("lapsed_base", "lapsed_dpo"))
    refusals = ([each.passed for each in run if each.group == "refuse"] for run in (base, dpo))
    assert paired_bootstrap(*refusals).low > 0
    before, after = (
        fmean(a.refused for a in run if a.group == "look_alike") for run in (base, dpo)
    )
    assert after - before <= 0.03
