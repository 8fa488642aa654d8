"""A loopback server with vLLM's routes. It samples with stock transformers and peft, from the adapter it was sent."""

import copy
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file


class Vllm:
    """Set `fault` to make it misbehave once it has loaded `healthy_loads` adapters."""

    def __init__(self, folder):
        self.load(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.adapters = {}
        self.whole = None  # the weights under the base's name, once they have been replaced
        self.is_paused = False
        self.history = []  # every model that it has loaded
        self.log = []  # (route, request, reply)
        self.fault = None
        self.healthy_loads = 0
        self.max_model_len = 512
        self.released = threading.Event()
        self._lock = threading.Lock()

    def has(self, fault):
        return self.fault == fault and len(self.history) > self.healthy_loads

    def load(self, folder):
        """Never in a request's thread: a load patches transformers' classes, and two at once may leave them so."""
        self.folder = folder
        self._base = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def base(self):
        return copy.deepcopy(self._base)

    def requests(self, route):
        return [request for logged, request, _ in self.log if logged == route]

    def handle(self, route, request):
        if self.has("stalls") and route == "/v1/completions":
            self.released.wait()
        with self._lock:
            status, reply = getattr(self, route.rpartition("/")[2])(request)
            self.log.append((route, request, reply))
        return status, reply

    def models(self, _):
        return 200, {
            "data": [{"id": "base", "owned_by": "vllm", "root": self.folder, "max_model_len": self.max_model_len}]
        }

    def tokenize(self, request):
        tokens = self.tokenizer(request["prompt"], add_special_tokens=request["add_special_tokens"]).input_ids
        if self.fault == "hides /tokenize":
            return 404, {"detail": "Not Found"}
        return 200, {"tokens": tokens, "count": len(tokens), "max_model_len": self.max_model_len}

    def load_lora_adapter(self, request):
        if self.fault == "has no LoRA routes":
            return 404, {"detail": "Not Found"}
        if request["lora_name"] in self.adapters:
            return 400, {"error": {"message": "already loaded"}}
        self.history.append(peft.PeftModel.from_pretrained(self.base(), request["lora_path"]).merge_and_unload())
        model = self.history[-1]
        if self.has("ignores"):
            model = self.base()
        if self.has("is stale"):
            model = self.history[-2]
        self.adapters[request["lora_name"]] = model
        return 200, "Success"

    def unload_lora_adapter(self, request):
        return (200, "Success") if self.adapters.pop(request["lora_name"], None) else (404, {"error": {}})

    def version(self, _):
        return 200, {"version": "0.32.0"}

    def pause(self, _):
        self.is_paused = self.fault != "is not in dev mode"
        return (200, {}) if self.is_paused else (404, {"detail": "Not Found"})

    def resume(self, _):
        self.is_paused = False
        return 200, {}

    def collective_rpc(self, request):
        assert self.is_paused
        model = self.base()
        if self.fault == "has a packed head":  # as on a CPU: no longer tied, and kept unless sent
            head = (self.whole or model).lm_head.weight.detach().clone()
            model.lm_head.weight = torch.nn.Parameter(head)
        for file in Path(request["kwargs"]["weights_path"]).glob("*.safetensors"):
            tensors = {
                name: value for name, value in load_file(file).items() if not (self.has("skips") and "mlp" in name)
            }
            assert not model.load_state_dict(tensors, strict=False).unexpected_keys
        if self.fault == "reloads badly":
            model.model.norm.weight.data *= 2
        self.history.append(model)
        self.whole = model
        return 200, {"results": [None]}

    @torch.no_grad()
    def completions(self, request):
        model = (self.whole or self.base()) if request["model"] == "base" else self.adapters.get(request["model"])
        if model is None:
            return 404, {"error": {"message": "no such model"}}
        (prompt,) = request["prompt"]
        if "prompt_logprobs" in request:
            logps = model(torch.tensor([prompt])).logits[0].log_softmax(1)
            steps = [{token: {"logprob": row[token].item()}} for token, row in zip(prompt[1:], logps, strict=False)]
            return 200, {"choices": [{"prompt_logprobs": [None, *steps]}]}
        noise = torch.Generator().manual_seed(request["seed"])
        ids = torch.tensor([prompt] * request["n"])
        logps = []
        for _ in range(request["max_tokens"]):
            raw = model(ids).logits[:, -1].log_softmax(1)
            tempered = (raw / request["temperature"]).log_softmax(1)
            drawn = torch.multinomial(tempered.exp(), 1, generator=noise)
            ids = torch.cat([ids, drawn], 1)
            logps.append((tempered if self.fault == "processes log-probs" else raw).gather(1, drawn))
            if torch.isin(ids[:, len(prompt) :], torch.tensor(request["stop_token_ids"])).any(1).all():
                break
        rows = zip(ids[:, len(prompt) :].tolist(), torch.cat(logps, 1).tolist(), strict=True)
        choices = [self._choice(index, *row, request["stop_token_ids"]) for index, row in enumerate(rows)]
        if self.has("returns too few"):
            choices.pop()
        return 200, {"model": request["model"], "choices": choices, "usage": {}}

    def _choice(self, index, ids, logps, stops):
        length = next((place + 1 for place, token in enumerate(ids) if token in stops), len(ids))
        reason = "stop" if ids[length - 1] in stops else "length"
        if self.has("aborts"):
            length, reason = 0, "abort"
        if self.fault == "rounds":
            logps = [logp + 0.05 * (-1) ** token for token, logp in zip(ids, logps, strict=True)]
        return {
            "index": index,
            "text": self.tokenizer.decode(ids[:length], skip_special_tokens=True),
            "token_ids": ids[:length],
            "logprobs": {"token_logprobs": logps[:length]},
            "finish_reason": reason,
        }


@contextmanager
def serving(folder):
    vllm = Vllm(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if vllm.has("dies"):
                return
            status, reply = vllm.handle(self.path, json.loads(body or "{}"))
            self.send_response(status)
            self.end_headers()
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):  # a client that has given up
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        vllm.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield vllm
        finally:
            vllm.released.set()
            server.shutdown()
