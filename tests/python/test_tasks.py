"""Tasks, with transformers and lm-evaluation-harness as the judges."""

import json
import random

import pytest
import tb_prune
import torch
from conftest import BUILT_IN, STORIES, TOKENIZER, each_family, load

WORDS = STORIES.split()


def phrases(seed):
    """Gives a function that draws runs of the stories' words."""
    rng = random.Random(seed)

    def draw(least, most):
        start = rng.randrange(len(WORDS) - most)
        return " ".join(WORDS[start : start + rng.randint(least, most)])

    return draw


def save(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@each_family
def test_every_family_picks_the_choices_that_transformers_picks(folder, device, tmp_path):
    model = load(folder)
    draw, rows = phrases(0), []

    def score(context, choice):
        start, ids = len(TOKENIZER.encode(context).ids), torch.tensor(TOKENIZER.encode(f"{context} {choice}").ids)
        logits = model(ids[None]).logits[0, start - 1 : -1]
        return -torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item() / len(choice)

    for _ in range(40):
        context, choices = draw(1, 12), [draw(1, 4) for _ in range(3)]
        scores = torch.tensor([score(context, choice) for choice in choices])
        best = scores.topk(2).values
        # Rounding decides a near-tie.
        if best[0] - best[1] > 0.03:
            rows.append({"context": context, "choices": choices, "gold": scores.argmax().item()})
    assert len(rows) > 20
    assert tb_prune.evaluate(folder, tasks=save(tmp_path / "t.jsonl", rows), device=device)["tasks"] == {"t": 1}


def published_rows(task, draw, gold):
    if task == "hellaswag":
        first, second, endings = "[header] " + draw(3, 9), draw(0, 2), [draw(1, 5) for _ in range(4)]
        return {"activity_label": draw(1, 2), "ctx_a": first, "ctx_b": second, "endings": endings, "label": str(gold)}
    if task == "arc_easy":
        choices = {"text": [draw(1, 4) for _ in range(4)], "label": list("ABCD")}
        return {"question": draw(3, 12), "choices": choices, "answerKey": "ABCD"[gold]}
    if task == "piqa":
        return {"goal": draw(3, 12), "sol1": draw(1, 6), "sol2": draw(1, 6), "label": gold % 2}
    if task == "winogrande":
        sentence = f"{draw(2, 9)} _ {draw(1, 5)}"
        return {"sentence": sentence, "option1": draw(1, 1), "option2": draw(2, 2), "answer": str(gold % 2 + 1)}
    if task == "mmlu_anatomy":
        return {"question": draw(3, 9), "subject": "anatomy", "choices": [draw(1, 2) for _ in range(4)], "answer": gold}
    return {"text": draw(20, 40)}


@pytest.mark.parametrize("task", ["hellaswag", "arc_easy", "piqa", "winogrande", "mmlu_anatomy", "lambada_openai"])
def test_a_published_form_scores_as_in_the_harness(task, tmp_path, monkeypatch):
    lm_eval, datasets = pytest.importorskip("lm_eval"), pytest.importorskip("datasets")
    from lm_eval import tasks

    draw = phrases(1)
    table = datasets.Dataset.from_list([published_rows(task, draw, number % 4) for number in range(100)])
    splits = datasets.DatasetDict(dict.fromkeys(["train", "dev", "validation", "test"], table))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    # Only the task's own folder is indexed, because all of them take a minute.
    folder = tasks.__path__[0] + "/" + {"mmlu_anatomy": "mmlu/default"}.get(task, task.split("_")[0])
    manager = tasks.TaskManager(include_path=folder, include_defaults=False)
    model = {"pretrained": str(BUILT_IN), "dtype": "float32"}
    theirs = lm_eval.simple_evaluate("hf", model, [task], batch_size=16, device="cpu", task_manager=manager)
    theirs = theirs["results"][task]
    metric = "acc_norm" if "acc_norm,none" in theirs else "acc"

    table.to_parquet(tmp_path / "a.parquet")
    table.to_json(tmp_path / "b.jsonl")
    table.save_to_disk(tmp_path / "c")
    ours = tb_prune.evaluate(BUILT_IN, tasks=[tmp_path / name for name in ("a.parquet", "b.jsonl", "c")])
    assert len(ours["tasks"]) == 3 and len(set(ours["tasks"].values())) == 1
    # bf16 may decide one near-tie the other way.
    assert ours["tasks"]["a"] == pytest.approx(theirs[f"{metric},none"], abs=0.011)
    assert ours["task_scores"][0]["standard_error"] == pytest.approx(theirs[f"{metric}_stderr,none"], abs=0.002)


def test_results_are_dicts_that_show_their_headlines(quick):
    report = tb_prune.prune(**quick, max_kl=0)
    assert isinstance(report, dict) and json.loads(json.dumps(report)) == report and not report["gate"]["passed"]
    assert report["verdict"]["summary"] in repr(report) and "layers" not in repr(report) and len(repr(report)) < 600
    found = tb_prune.compare(BUILT_IN, quick["output"])
    assert repr(found).count("perplexity=") == 2
    names = {}
    exec("from tb_prune import *", names)
    assert {"compare", "prune_module"} <= names.keys()
