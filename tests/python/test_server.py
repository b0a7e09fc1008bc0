"""The server's real clients: OpenAI's own, and lm-evaluation-harness."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BUILT_IN

openai = pytest.importorskip("openai")
FOG = "It was Tuesday. Abel the chandler had a green hen and nine candles. The next day, Wednesday, fog"


@pytest.fixture
def serve():
    servers = []

    def start(model, *flags):
        command = [Path(sys.executable).with_name("tb-prune"), "serve", model, "--port", "0", "--name", "tiny", *flags]
        servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return servers[-1].stdout.readline().strip() + "/v1"

    yield start
    for server in servers:
        server.terminate()
        assert server.wait(60) == 0


def test_openai_client(serve, tmp_path):
    model = shutil.copytree(BUILT_IN, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    # With strict validation, the client checks every answer against its types.
    client = openai.OpenAI(base_url=serve(model, "--api-key", "k"), api_key="k", _strict_response_validation=True)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]

    usual = {"model": "tiny", "temperature": 0, "stop": " the"}
    assert client.completions.create(prompt=FOG, logprobs=1, **usual).choices[0].text == " came down, so"
    messages = [{"role": "system", "content": FOG[:15]}, {"role": "user", "content": FOG[15:]}]
    whole = client.chat.completions.create(messages=messages, n=2, logprobs=True, top_logprobs=2, **usual)
    assert [choice.message.content for choice in whole.choices] == [" came down, so"] * 2
    with client.chat.completions.stream(messages=messages, stream_options={"include_usage": True}, **usual) as stream:
        streamed = stream.get_final_completion()
    assert (streamed.choices[0].message.content, streamed.usage.completion_tokens) == (" came down, so", 5)

    # Its type of a completion has no room for the null reason that OpenAI's own chunks have.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="k")
    chunks = lenient.completions.create(prompt=FOG, stream=True, **usual)
    assert [chunk.choices[0].text for chunk in chunks] == [" came", " down", ",", " so", ""]
    messages += [whole.choices[0].message.model_dump(), {"role": "user", "content": " the chandler carried"}]
    answer = client.chat.completions.create(messages=messages, max_completion_tokens=2, **usual)
    assert answer.choices[0].message.content == " a lamp"

    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(messages=messages, response_format={"type": "json_object"}, **usual)
    assert refusal.value.param == "response_format"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()


def test_lm_eval_scores_a_task_as_its_transformers_back_end_does(serve, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    # Each question asks for a story's next three words, among three others from further on.
    stories = [json.loads(row)["text"].split() for row in (BUILT_IN / "stories.jsonl").read_text().splitlines()[-40:]]
    rows = [
        {"text": " ".join(words[:cut]), "choices": [" ".join(words[at : at + 3]) for at in range(cut, cut + 12, 3)]}
        for words in stories
        for cut in (2, 23, len(words) - 12)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "stories",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }

    def score(back_end, **arguments):
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(back_end, arguments, [task], batch_size=8, device="cpu", task_manager=manager)
        logprobs = [answer[0] for sample in found["samples"]["stories"] for answer in sample["filtered_resps"]]
        return found["results"]["stories"]["acc,none"], logprobs

    url = serve(BUILT_IN) + "/completions"
    ours, our_logprobs = score("local-completions", base_url=url, model="tiny", tokenizer=str(BUILT_IN))
    theirs, their_logprobs = score("hf", pretrained=str(BUILT_IN), dtype="float32")
    assert ours == theirs > 0.5
    assert our_logprobs == pytest.approx(their_logprobs, rel=0.02, abs=0.05)
