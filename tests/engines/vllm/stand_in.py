"""A stand-in for a vLLM server: its HTTP protocol and its traps, around a tiny transformers model.

    with StandIn(folder) as server:     # in a thread, on loopback: rollout.vllm.urls=[server.url]
        server.faults.stale_head = True

    rollout.vllm.command=stand_in.COMMAND     # as a process that rollgrad starts

It never touches torch's global generator, and imports torch only once it has to compute.
"""

import argparse
import base64
import copy
import inspect
import io
import json
import math
import os
import queue
import re
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

COMMAND = (sys.executable, __file__)
BLOCK = 16  # tokens to a block of the prefix cache


@dataclass
class Flags:
    """How the server was started. The defaults suit every run."""

    dtype: str = "float32"
    logprobs_mode: str = "processed_logprobs"
    max_logprobs: int = 20
    max_model_len: int = 4096
    max_lora_rank: int | None = 64  # None: without --enable-lora
    dev_mode: bool = True
    lora_updates: bool = True
    nccl: bool = True
    workers: int = 1
    sleep_mode: bool = False  # without it, sleep only pauses the server
    gpu_memory_utilization: float | None = None
    api_key: str | None = None
    scale_out: bool = True
    mm_processor_kwargs: dict | None = None
    routed_experts: bool = False
    defaults: dict = field(default_factory=dict)  # from the checkpoint's generation config


@dataclass
class Faults:
    """Switches to flip at any time."""

    stale_weights: bool = False  # reports a reload, or an adapter's load, and keeps what it had
    stale_head: bool = False  # the same for the head alone
    stale_cache: bool = False  # ignores resets, salts and adapters' names
    errors: int = 0  # so many of the next completion requests get a 500
    hang: bool = False  # completion requests get no answer
    die_after: int | None = None  # so many more completion requests are answered
    die_at_version: int | None = None  # dies on the first request to sample from this version of the weights


class Refused(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class StandIn:
    def __init__(self, folder, port=0, *, lazy=False, **flags):
        self.folder, self.flags, self.faults = Path(folder), Flags(**flags), Faults()
        self.calls = []  # (path, body)
        self.adapters, self.cache, self.version = {}, {}, "default"
        self.encoded = {}  # the tower's output for each image, by its URL
        self.loaded = {}  # the weights of the latest sync, as they arrived
        self.received = None  # the weights of an NCCL update, while one is active
        self.wire = queue.Queue()  # what NCCL would carry
        self.hanging, self.dead = threading.Event(), threading.Event()
        self.sleeping = set()  # the tags whose memory is unmapped
        self._lock = threading.Lock()
        if not lazy:
            _ = self.model  # transformers patches torch while it loads, so not beside a trainer's thread
        self._http = _Http(("127.0.0.1", port), _Handler)
        self._http.stand_in = self
        self.port = self._http.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.die()

    def die(self):
        if not self.dead.is_set():
            self.dead.set()
            self._http.shutdown()
            self._http.server_close()

    def bodies(self, path):
        return [body for called, body in self.calls if called == path]

    @cached_property
    def model(self):
        import torch
        import transformers

        auto_class = transformers.AutoModelForImageTextToText if self._has_tower else transformers.AutoModelForCausalLM
        model = auto_class.from_pretrained(self.folder, dtype=getattr(torch, self.flags.dtype))
        # As vLLM does on a CPU: a tied head is a copy, which only `lm_head.weight` renews.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        return model.requires_grad_(False).eval()

    @cached_property
    def _has_tower(self):
        return "vision_config" in (self.folder / "config.json").read_text()

    @cached_property
    def _processor(self):
        import transformers

        return transformers.AutoProcessor.from_pretrained(self.folder)

    def answer(self, path, body, authorization):
        self.calls.append((path, body))
        flags = self.flags
        if path.startswith("/v1"):
            if flags.api_key and authorization != f"Bearer {flags.api_key}":
                raise Refused(401, "Unauthorized")
        elif path != "/health" and not flags.dev_mode:
            raise Refused(404, "Not Found")
        if path == "/v1/completions":
            self._misbehave(body)
        method = getattr(self, "_on_" + path.rpartition("/")[2], None)
        if method is None:
            raise Refused(404, "Not Found")
        with self._lock:
            return method(**body)

    def _misbehave(self, body):
        faults = self.faults
        while self.sleeping and not self.dead.wait(0.01):  # its scheduler is paused
            pass
        if faults.hang:
            self.hanging.set()
            self.dead.wait()
        with self._lock:
            if faults.die_after == 0 or ("n" in body and self.version.startswith(f"rollgrad-{faults.die_at_version}-")):
                self.die()
            if faults.die_after:
                faults.die_after -= 1
            if faults.errors:
                faults.errors -= 1
                raise Refused(500, "EngineCore encountered an issue.")

    def _on_health(self):
        return ""

    def _on_models(self):
        adapters = [{"id": name, "parent": "base"} for name in self.adapters]
        return {"data": [{"id": "base", "parent": None}, *adapters]}

    def _on_server_info(self):
        flags = self.flags
        model = {key: getattr(flags, key) for key in ("logprobs_mode", "max_logprobs", "max_model_len")}
        model["multimodal_config"] = {"mm_processor_kwargs": flags.mm_processor_kwargs} if self._has_tower else None
        config = {
            "aux_output_config": {"enable_return_routed_experts": flags.routed_experts},
            "model_config": model | {"dtype": f"torch.{flags.dtype}", "quantization": None},
            "lora_config": flags.max_lora_rank and {"max_lora_rank": flags.max_lora_rank},
            "weight_transfer_config": {"backend": "nccl"} if flags.nccl else None,
        }
        return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": flags.lora_updates}}

    def _on_reset_prefix_cache(self):
        if not self.faults.stale_cache:
            self.cache.clear()
        return {"success": True}

    def _on_reset_encoder_cache(self):
        self.encoded.clear()
        return ""

    def _on_sleep(self, level="1"):
        if "weights" not in self.sleeping:
            self.sleeping = {"weights", "kv_cache"}
            self.cache.clear()
            if level == "2" and self.flags.sleep_mode:
                for model in (self.model, *self.adapters.values()):
                    for weight in model.parameters():
                        weight.zero_()
        return {"status": "sleeping", "level": int(level)}

    def _on_wake_up(self, tags=None):
        self.sleeping -= {tags} if tags else self.sleeping
        return {"status": "sleeping" if self.sleeping else "awake", "tags": tags and [tags]}

    def _check_mapped(self):
        if self.flags.sleep_mode and "weights" in self.sleeping:
            raise Refused(500, "CUDA error: an illegal memory access was encountered")

    def _on_update_weight_version(self, new_version):
        self.version = new_version
        return {"success": True}

    def _on_weight_info(self):
        return {"weight_version": self.version}

    def _on_collective_rpc(self, method, kwargs):
        from safetensors.torch import load_file

        assert method == "reload_weights"
        folder = Path(kwargs["weights_path"])
        files, index = list(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
        if index.exists():
            files = [file for file in files if file.name in json.loads(index.read_text())["weight_map"].values()]
        if not files:
            raise Refused(500, f"Cannot find any model weights with `{folder}`")
        self._load({name: tensor for file in files for name, tensor in load_file(file).items()})
        return {"results": [None]}

    def _load(self, weights):
        self._check_mapped()
        self.loaded = dict(weights)
        if self._has_tower:  # as vLLM's mapper for LLaVA renames them
            weights = {_in_memory_name(name): weight for name, weight in weights.items()}
        if self.faults.stale_head:
            weights.pop("lm_head.weight", None)
        if not self.faults.stale_weights:
            assert not self.model.load_state_dict(_with_experts_fused(weights), strict=False).unexpected_keys

    def _on_load_lora_adapter(self, lora_name, lora_path):
        from safetensors.torch import load_file

        self._check_mapped()
        if lora_name in self.adapters:
            raise Refused(400, f"The lora adapter '{lora_name}' has already been loaded.")
        if not Path(lora_path, "adapter_config.json").exists():
            raise Refused(404, f"No adapter found for {lora_path}")
        if not (self.faults.stale_weights and hasattr(self, "_merged")):
            config = json.loads(Path(lora_path, "adapter_config.json").read_text())
            weights = load_file(Path(lora_path, "adapter_model.safetensors"))
            self._merged = copy.deepcopy(self.model)
            for name in (name for name in weights if name.endswith(".lora_A.weight")):
                layer = self._merged.get_submodule(name.removeprefix("base_model.model.").partition(".lora_A")[0])
                layer.weight += config["lora_alpha"] / config["r"] * weights[name.replace("_A", "_B")] @ weights[name]
        self.adapters[lora_name] = self._merged
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def _on_unload_lora_adapter(self, lora_name):
        if self.adapters.pop(lora_name, None) is None:
            raise Refused(404, f"The lora adapter '{lora_name}' cannot be found.")
        return f"Success: LoRA adapter '{lora_name}' removed successfully."

    def _on_get_world_size(self):
        return {"world_size": self.flags.workers}

    def _on_init_weight_transfer_engine(self, init_info):
        assert set(init_info) == {"master_address", "master_port", "rank_offset", "world_size", "packed"}
        assert self.wire.get(timeout=5) == {k: init_info[k] for k in ("master_address", "master_port", "world_size")}

    def _on_start_weight_update(self):
        if self.received is not None:
            raise Refused(500, "start_weight_update called while a weight update is already active.")
        self.received = {}
        return {"message": "Weight update started"}

    def _on_update_weights(self, update_info):
        names, dtypes, shapes = (update_info[key] for key in ("names", "dtype_names", "shapes"))
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            self.received[name] = tensor = self.wire.get(timeout=5)
            assert (str(tensor.dtype), list(tensor.shape)) == (f"torch.{dtype}", shape)

    def _on_finish_weight_update(self, weight_version=None):
        if self.received is None:
            raise Refused(500, "finish_weight_update called without a matching start_weight_update.")
        weights, self.received, self.version = self.received, None, weight_version or self.version
        if weights and self.model.config.tie_word_embeddings:  # on a GPU the two share their memory
            assert "lm_head.weight" not in weights
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
        self._load(weights)

    def _on_shutdown_weight_transfer_engine(self):
        if self.received is not None:
            raise Refused(500, "Cannot release a trainer connection during a weight update")

    def _on_generate(self, token_ids=None, content_parts=(), sampling_params=None, return_token_ids=False, **address):
        """For LLaVA. It expands the first placeholders, one for each image, and takes later ones for plain tokens."""
        import torch
        from PIL import Image

        if not self.flags.scale_out:
            raise Refused(403, "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out.")
        if not token_ids:
            raise Refused(400, "token_ids: Field required")
        assert not any(name.startswith("return_") for name in sampling_params)
        features, ids, places = [], [], []
        for url in (part["url"] for part in content_parts if part["type"] == "image_url"):
            if url not in self.encoded:
                picture = Image.open(io.BytesIO(base64.b64decode(url.partition(";base64,")[2]))).convert("RGB")
                settings = self.flags.mm_processor_kwargs or {}
                pixels = self._processor.image_processor([picture], return_tensors="pt", **settings)["pixel_values"]
                self.encoded[url] = self.model.get_image_features(pixels).pooler_output[0]
            features.append(self.encoded[url])
        lengths = [len(each) for each in features]
        for token in token_ids:
            if token == self.model.config.image_token_id and lengths:
                places += range(len(ids), len(ids) + lengths[0])
                ids += [token] * (lengths.pop(0) - 1)
            ids.append(token)
        asked = sampling_params | {"return_token_ids": True, "return_tokens_as_token_ids": True}
        choices = self._on_completions(prompt=ids, images=(places, torch.cat(features)), **address, **asked)["choices"]
        for choice in choices:
            reported, listed = choice["logprobs"], max(asked["logprobs"], 1)
            tops = [
                [{"token_id": int(k[9:]), "logprob": x} for k, x in top.items()] for top in reported["top_logprobs"]
            ]
            choice["logprobs"] = {"content": [top[0] | {"top_logprobs": top[:listed]} for top in tops]}
        return {"choices": choices, "prompt_token_ids": ids if return_token_ids else None}

    def _on_completions(
        self, model, prompt, max_tokens, logprobs, n=1, seed=0, prompt_logprobs=None, images=None, **asked
    ):
        import torch

        if model != "base" and model not in self.adapters:
            raise Refused(404, f"The model `{model}` does not exist.")
        if len(prompt) + max_tokens > self.flags.max_model_len:
            raise Refused(400, f"This model's maximum context length is {self.flags.max_model_len} tokens.")
        if logprobs > self.flags.max_logprobs or len(asked.get("stop", ())) > 4:
            raise Refused(400, "Too many log-probs or stop strings.")
        if asked.get("temperature", 1) > 2:
            raise Refused(400, "temperature must be in [0, 2].")
        if n > 1 and asked.get("temperature") == 0:
            raise Refused(400, f"n must be 1 when using greedy sampling, got {n}.")
        assert asked["return_token_ids"] and asked["return_tokens_as_token_ids"]
        network = self.adapters.get(model, self.model)
        settings = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | self.flags.defaults | asked
        stops = {*asked.get("stop_token_ids", ()), *self.flags.defaults.get("stop_token_ids", ())}
        if not asked.get("ignore_eos"):
            stops.add(network.config.eos_token_id)

        shared = (len(prompt) - 1) // BLOCK * BLOCK if prompt_logprobs is None and images is None else 0
        key = (() if self.faults.stale_cache else (model, asked.get("cache_salt")), tuple(prompt[:shared]))
        if shared and key not in self.cache:
            self.cache[key] = _forward(network, prompt[:shared], None)[1]
        start, prefilled = _forward(network, prompt[shared:], copy.deepcopy(self.cache.get(key)), images)
        scores = None
        if prompt_logprobs is not None:
            rows = start[:-1].log_softmax(-1)
            scores = [None] + [{t: {"logprob": row[t].item()}} for t, row in zip(prompt[1:], rows, strict=True)]

        choices = []
        for index in range(n):
            generator = torch.Generator().manual_seed(seed + index)
            logits, past, ids, tops = start, copy.deepcopy(prefilled), [], []
            while True:
                row = _processed(logits[-1], settings)
                drawn = row.exp().multinomial(1, generator=generator) if settings["temperature"] else row.argmax()
                ids.append(int(drawn))
                listed = [ids[-1], *row.topk(logprobs).indices.tolist()]
                tops.append({f"token_id:{token}": max(row[token].item(), -9999.0) for token in listed})
                if ids[-1] in stops or len(ids) == max_tokens:  # with no tokenizer, it sees no stop strings
                    break
                logits, past = _forward(network, ids[-1:], past)
            own = [top[f"token_id:{token}"] for token, top in zip(ids, tops, strict=True)]
            reported = {"token_logprobs": own, "top_logprobs": tops}
            choices.append({"index": index, "token_ids": ids, "logprobs": reported, "prompt_logprobs": scores})
            choices[-1]["routed_experts"] = _routed(network, prompt + ids[:-1]) if self.flags.routed_experts else None
        return {"choices": choices}


def _in_memory_name(name):
    for stored, held in (("language_model.lm_head", "lm_head"), ("language_model.model", "model.language_model")):
        if name.startswith(stored):
            return held + name.removeprefix(stored)
    return "model." + name.replace("vision_tower.vision_model", "vision_tower")


def _with_experts_fused(weights):
    """A checkpoint has each expert's matrices, and transformers holds those of a layer together."""
    import torch

    fused = {name: weight for name, weight in weights.items() if not re.search(r"\.experts\.\d", name)}
    for layer in (name.removesuffix(".0.up_proj.weight") for name in weights if ".experts.0.up_proj.weight" in name):
        count = sum(name.startswith(layer) for name in weights) // 3
        gate, up, down = (
            torch.stack([weights[f"{layer}.{n}.{part}_proj.weight"] for n in range(count)])
            for part in ("gate", "up", "down")
        )
        fused |= {f"{layer}.gate_up_proj": torch.cat([gate, up], 1), f"{layer}.down_proj": down}
    return fused


def _routed(network, ids):
    """[ids, layers, top_k] as a .npy file in base64. A layer without experts has zeros."""
    import numpy as np

    layers = network.model.layers
    chosen = np.zeros((len(ids), len(layers), network.config.num_experts_per_tok), np.uint8)

    def record(number, module, args, output):
        chosen[:, number] = output[2]

    gates = {number: layer.mlp.gate for number, layer in enumerate(layers) if hasattr(layer.mlp, "gate")}
    hooks = [gate.register_forward_hook(partial(record, number)) for number, gate in gates.items()]
    _forward(network, ids, None)
    for hook in hooks:
        hook.remove()
    np.save(file := io.BytesIO(), chosen)
    return base64.b64encode(file.getvalue()).decode()


def _forward(network, ids, past, images=None):
    """[ids, vocabulary] logits, and the cache with these ids added. `images` are places, and what goes there."""
    import torch
    import transformers

    past = transformers.DynamicCache(config=network.config) if past is None else past
    name = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
    inputs = {"input_ids": torch.tensor([ids])}
    if images:
        inputs = {"inputs_embeds": network.get_input_embeddings()(inputs["input_ids"])}
        inputs["inputs_embeds"][0, images[0]] = images[1]
    return network(**inputs, use_cache=True, **{name: past}).logits[0].float(), past


def _processed(logits, settings):
    """In vLLM's order."""
    if not settings["temperature"]:
        return logits.log_softmax(0)
    logits = logits / settings["temperature"]
    if settings["min_p"]:
        logits[logits < logits.max() + math.log(settings["min_p"])] = -math.inf
    if 0 < settings["top_k"] < len(logits):
        logits[logits < logits.topk(settings["top_k"]).values[-1]] = -math.inf
    if settings["top_p"] < 1:
        mass, order = logits.softmax(0).sort()
        logits[order[:-1][mass.cumsum(0)[:-1] <= 1 - settings["top_p"]]] = -math.inf
    return logits.log_softmax(0)


class _Http(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server.stand_in
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        path, _, query = self.path.partition("?")
        if path in ("/sleep", "/wake_up"):  # they read no body
            body = dict(parse_qsl(query))
        try:
            status, reply = 200, server.answer(path, body, self.headers.get("Authorization"))
        except Refused as refusal:
            status, reply = refusal.status, {"error": {"message": refusal.message}}
        except Exception as error:
            status, reply = 500, {"error": {"message": repr(error)}}
        if server.dead.is_set():
            return
        data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def parse_flags(words, environment):
    """The model and the `Flags` of a command line, and `die_at_version`."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--dtype")
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    for flag in ("--port", "--max-model-len", "--max-logprobs", "--max-lora-rank", "--die-at-version"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--enable-sleep-mode", dest="sleep_mode", action="store_true")
    parser.add_argument("--gpu-memory-utilization", type=float)
    parser.add_argument("--enable-scale-out", dest="scale_out", action="store_true")
    parser.add_argument("--enable-return-routed-experts", dest="routed_experts", action="store_true")
    parser.add_argument("--mm-processor-kwargs", type=json.loads)
    flags = vars(parser.parse_known_args(words)[0])
    flags["dev_mode"] = environment.get("VLLM_SERVER_DEV_MODE") == "1"
    flags["lora_updates"] = environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "1"
    flags["api_key"] = environment.get("VLLM_API_KEY")
    model, version = flags.pop("model"), flags.pop("die_at_version")
    return model, flags, version


def main():
    model, flags, version = parse_flags(sys.argv[1:], os.environ)
    print(f"stand-in: pid {os.getpid()}", flush=True)
    server = StandIn(model, lazy=True, **flags)
    server.faults.die_at_version = version
    server.dead.wait()
    os._exit(1)


if __name__ == "__main__":
    main()
