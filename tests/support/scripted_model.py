"""Lets a test decide what a real engine writes, for requests that the test does not send itself."""

import json
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path
from socketserver import StreamRequestHandler, UnixStreamServer

from safetensors.numpy import load_file, save_file

from tests.support import checkpoints, model_files
from tests.support.grammars import call_text
from tests.support.replayed_api import turn_text
from tests.support.shared import SHARED

CONTEXT = 65_536
SOCKET_VARIABLE = "SCRIPTED_MODEL_SOCKET"
SUMMARY, ANSWER = "The chapters so far were about tides.", "All of it is read."
_END_OF_REASONING = {"glm47": "</think>", "kimi_k3": "<|close|>think<|sep|><|open|>response<|sep|>"}


def long_checkpoint(family):
    """The tiny Llama cut down to one head, so that it reads an agent's prompt in seconds."""
    files = model_files.glm_files() if family == "glm47" else model_files.k3_files()
    template = SHARED / "models/glm-4.7/chat_template.jinja"
    has_template = family == "glm47" and template.exists()

    def build(folder):
        shutil.copytree(files, folder, dirs_exist_ok=True)
        if has_template:
            shutil.copyfile(template, folder / template.name)
        llama = checkpoints.tiny_k3()
        config = json.loads((llama / "config.json").read_text()) | {
            "eos_token_id": json.loads((files / "config.json").read_text())["eos_token_id"],
            "max_position_embeddings": CONTEXT,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
        }
        (folder / "config.json").write_text(json.dumps(config))
        weights = {
            name: (tensor[:64, :64].copy() if "self_attn" in name else tensor)
            for name, tensor in load_file(llama / "model.safetensors").items()
            if "layers.1." not in name
        }
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    recipe = Path(__file__).read_bytes() + f"{files.name} {has_template}".encode()
    return model_files.cache_folder(f"long-{family}", recipe, build)


@dataclass
class Turn:
    prompt: list[int]
    text: str
    written: list[int]
    is_summary: bool


class ScriptedModel:
    """Makes its calls one by one, and then answers. Asked for a summary, it writes one."""

    def __init__(self, family, folder):
        self.family, self.folder = family, folder
        self._vocabulary = model_files.family_of(folder).vocabulary
        self.play([], None)

    def play(self, calls, asks_for_summary):
        self.calls, self._asks_for_summary, self.turns = list(calls), asks_for_summary, []

    def reply(self, prompt):
        text = self._vocabulary.decode(prompt)
        is_summary = self._asks_for_summary in text
        thought, end = f"Thought {len(self.turns)}.", _END_OF_REASONING[self.family]
        if is_summary or not self.calls:
            answer = f"<summary>{SUMMARY}</summary>" if is_summary else ANSWER
            output = turn_text(self.family, thought, answer)
        else:
            name, arguments = self.calls.pop(0)
            output = thought + end + call_text(self.family, name, arguments.items())
        if text.endswith(("</think>", "<|open|>response<|sep|>")):
            output = output.partition(end)[2]
        written = self._vocabulary.encode_markup(output)
        self.turns.append(Turn(prompt, text, written, is_summary))
        return [*written, self._vocabulary.table.stop_ids[-1]]

    def serve(self, path):
        """Returns a model's settings for the config."""
        model = self

        class Handler(StreamRequestHandler):
            def handle(self):
                self.wfile.write(json.dumps(model.reply(json.loads(self.rfile.read()))).encode())

        self.server = UnixStreamServer(str(path), Handler)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        return {
            "source": str(self.folder),
            "env": {SOCKET_VARIABLE: str(path), "PYTHONPATH": str(Path(__file__).parents[2])},
            "engine": {
                "logits_processors": ["tests.support.scripted_processor:Scripted"],
                "kv_cache_memory_bytes": 80 << 20,
                "max_num_batched_tokens": 2048,
            },
        }
