"""A tiny multimodal Gemma 4 is trained, saved, served by `transformers serve` and evaluated."""

import json
from importlib.util import find_spec

import transformers
from support.toy_gemma import small_gemma
from support.trained import FAMILY, served
from trl.chat_template_utils import add_response_schema

from fimi_banking.corpus.splits import load_split
from fimi_banking.env.reference import reference_dialog
from fimi_banking.settings.recipes import SftRecipe
from fimi_banking.training.models.checkpoints import load_checkpoint
from fimi_banking.training.models.templates import OMITS_SCHEMAS
from fimi_banking.training.models.toys import toy_tokenizer
from fimi_banking.training.sft import train_sft

SHORT_PROMPT = (
    '{%- set messages = messages | rejectattr("role", "eq", "system") | list -%}'
    "{%- set tools = none -%}"
)


def gemma_tokenizer():
    """Gemma's own way of writing calls, without the 10,000 tokens of policy and schemas."""
    tokenizer = add_response_schema(toy_tokenizer("gemma4"))
    tokenizer.chat_template = OMITS_SCHEMAS + SHORT_PROMPT + tokenizer.chat_template
    marks = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    marks |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer.add_tokens(list(marks.values()), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(marks)
    return tokenizer


def processor(tokenizer):
    """Gemma's own needs torchvision, which comes with vLLM. Another's goes in the same file."""
    images = transformers.Gemma4ImageProcessorPil()
    if not find_spec("torchvision"):
        return transformers.LlavaProcessor(images, tokenizer, chat_template=tokenizer.chat_template)
    sound, video = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return transformers.Gemma4Processor(sound, images, tokenizer, video, tokenizer.chat_template)


def test_a_trained_gemma_passes_the_task_that_it_learnt_through_a_server(fimi, tmp_path):
    source, out, run = tmp_path / "source", tmp_path / "trained", tmp_path / "run"
    [task] = load_split("train", families=FAMILY, limit=1)
    dialog = reference_dialog(task)
    tokenizer = gemma_tokenizer()
    processor(tokenizer).save_pretrained(source)
    small_gemma(tokenizer).save_pretrained(source)
    recipe = SftRecipe(steps=60, batch_size=1, warmup_steps=0, optimizer="muon", learning_rate=2e-2)
    train_sft(*load_checkpoint(source), [dialog], recipe, out)

    options = ["--split", "train", "--families", FAMILY, "--limit", 1, "--temperature", 0]
    options += ["--max-tokens", 128, "--no-probe"]  # It can answer nothing but this task.
    with served(out, tmp_path / "server.txt") as url:
        outcome = fimi("eval", "--model", out, "--base-url", url, *options, "--out", run)
    assert outcome.status == 0, outcome.err
    assert json.loads(fimi("report", run, "--json").out)["pass_hat"]["1"] == 1
