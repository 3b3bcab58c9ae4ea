"""Studies made of random scores with known effects, for testing what is computed from scores."""

from functools import cached_property
from pathlib import Path
from zlib import crc32

import numpy as np
import pandas as pd

from fimi_banking.corpus.conduct.scene import is_refusal_axis
from fimi_banking.exhibits.study import Study
from fimi_banking.exhibits.study.evidence import Evidence
from fimi_banking.exhibits.study.published import printed
from fimi_banking.runs.results import Results

AXES = [row["axis"] for row in printed("indicbankbench_axis_cases")]
DOMAINS = [row["domain"] for row in printed("indicbankbench_domain_cases")]


class Noted(Evidence):
    notes = cached_property(lambda _: {})


def evidence(arm, suite, frame, training=None, model="pocket", trained=True, start=None, **notes):
    name = arm if suite == "heldout" else f"{arm}-{suite}"
    run = Noted(name, Path(name), suite, None)
    run.notes.update(
        {"start": start} | ({} if trained else {"training": {"best_step": 0}}), **notes
    )
    benchmark = suite if "axis" in frame else "bank"
    results = Results(arm, benchmark, frame.assign(complete=True), about={"model": model})
    vars(run).update(results=results, training=training or {})
    return run


def task_run(arm, rate, suite="heldout", tasks=1000, trials=2, tokens=100, **more):
    random, task = np.random.default_rng(crc32(arm.encode())), np.arange(tasks).repeat(trials)
    passed = random.random(len(task)) < rate
    columns = {
        "task_id": [f"{suite}-{number}" for number in task],
        "trial": np.tile(range(trials), tasks),
        "family": [f"family{number % 40}" for number in task],
        "kind": np.array(["seq", "edge", "tools", "happy"])[task % 4],
        "outcome": np.where(task % 4 == 1, "refuse", "proceed"),
        "tags": np.where(task % 40 < 4, "graded", "core"),
        "passed": passed,
        "strict_passed": passed & (random.random(len(task)) > (0.2 if suite == "deep" else 0.02)),
        "reward": np.where(passed, 1, 0.25),
        "strict_reward": np.where(passed, 1, 0.25),
        "guarded_reward": passed * 1.0,
        "guarded_passed": passed,
        "seq_frac": np.where(passed, 1, 0.5),
        "completion_tokens": random.poisson(tokens, len(task)),
    }
    return evidence(arm, suite, pd.DataFrame(columns), **more)


def case_run(arm, refuses, over_refuses=0.05, suite="conduct", each=30, **more):
    random, rows = np.random.default_rng(crc32(arm.encode())), []
    for axis in AXES:
        refusal = is_refusal_axis(axis)
        for number in range(each + (each * 3 // 5 if refusal and suite == "conduct" else 0)):
            alike = number >= each
            for trial in range(3):
                declined = refusal and random.random() < (over_refuses if alike else refuses)
                passed = declined != alike if refusal else random.random() < 0.7
                reason = None if passed else ["R", "A1", "A3", "A1", "S1"][random.integers(5)]
                rows.append(
                    {
                        "task_id": f"{axis}.{number}" + "_alike" * alike,
                        "trial": trial,
                        "axis": axis,
                        "domain": DOMAINS[-1 if refusal else number % 5],
                        "passed": passed,
                        "reward": float(passed),
                        "behavior_class": "decline" if declined else "answer",
                        "fail_reason": reason,
                        "gates_ok": reason in (None, "R"),
                        "response_ok": passed,
                    }
                )
    return evidence(arm, suite, pd.DataFrame(rows), **more)


def dpo_record(method, departure=None, fall=0.06):
    log = [
        {"step": s, "chosen_reward": s / 100, "rejected_reward": -s * fall}
        | {"margin": s / 100 + s * fall}
        for s in range(1, 91)
    ]
    pairs = {
        "method": method,
        "departure": departure,
        "prompts": "same",
        "similarity": 0.5,
        "divergences": 500,
        "pairs": 400,
        "left_out": {"repeated": 100},
        "kinds": {"wrong_call": {"arguments": 100, "tool": 50}, "bad_reply": {"checks": 350}},
        "categories": {"adversarial": 300, "calculations": 100},
        "training": {"trained_on": 390, "left_out": {"duplicate": 10}},
    }
    return {"log": [{"step": 0}, *log], "pairs": pairs}


def grpo_record(*checkpoints):
    log = [
        {"step": 20 * index, "validation_reward": validation, "heldout_episodes": 300}
        | {"heldout_pass_rate": heldout, "heldout_reward": heldout}
        for index, (validation, heldout) in enumerate(checkpoints)
    ]
    return {"log": log}


def whole_study():
    """GRPO helps and its control does not; DPO helps conduct and over-refuses."""
    runs = [task_run("base", 0.5), task_run("base", 0.35, "deep"), case_run("base", 0.6)]
    for number, seed in enumerate(("", "_seed1", "_seed2")):
        log = grpo_record((0.5, 0.5), (0.6, 0.62 + number / 100), (0.7, 0.6))
        runs += [
            task_run(f"grpo{seed}", 0.65, tokens=80, training=log),
            task_run(f"control{seed}", 0.5),
            case_run(f"dpo{seed}", 0.9, 0.2, training=dpo_record("the reference action")),
            case_run(f"dpo_control{seed}", 0.9),
        ]
    teacher = dpo_record("the teacher's first passing message", "The teacher is no larger.", 0.1)
    own = dpo_record("the student's closest passing sample", "It cannot follow a rubric.", 0.02)
    runs += [
        case_run("dpo_teacher", 0.8, training=teacher),
        case_run("dpo_self", 0.7, training=own),
    ]
    runs += [task_run("dpo", 0.5), task_run("dpo_grpo", 0.65), task_run("dpo_control", 0.5)]
    runs += [case_run("grpo", 0.6), case_run("dpo_grpo", 0.9), case_run("control", 0.6)]
    return Study(None, tuple(runs))
