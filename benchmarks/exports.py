"""Well-known architectures with random weights, exported to ONNX by PyTorch's two exporters."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks import networks

CACHE = Path(__file__).parent.parent / "build" / "exports"
EXPORTERS = ("dynamo", "script")
PRETRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "bert": "google-bert/bert-base-uncased",
    "distilbert": "distilbert/distilbert-base-uncased",
    "dinov2": "facebook/dinov2-small",
    "whisper": "openai/whisper-tiny",
}


class Subject(NamedTuple):
    network: nn.Module
    example: dict[str, torch.Tensor]
    named: dict[str, dict[int, str]]
    """For each input, the names of its dynamic axes."""
    outputs: list[str]


class _FlatSignature(nn.Module):
    """Wraps a transformers model so that it takes and returns plain tensors, as export needs."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._call(*inputs)


def _transformer(family: str, kind: str, attention: str, **settings: Any) -> Any:
    import transformers

    config = getattr(transformers, f"{family}Config")(attn_implementation=attention, **settings)
    model = getattr(transformers, family + kind)(config)
    # Exporters drop all-zero biases and merge equal tensors. A trained model has neither, so add
    # noise.
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return model


_SMALL_ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}


def resnet50(small: bool, attention: str) -> Subject:
    network = networks.resnet(50)
    if small:
        stages = [networks.Residual(3, 2, 2, True), networks.Residual(8, 2, 1, True)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)]
        network = nn.Sequential(nn.MaxPool2d(3, 2, 1), *stages, *head)
    image = torch.randn(2, 3, *[32 if small else 224] * 2)
    return Subject(network, {"image": image}, {"image": {0: "batch"}}, ["logits"])


def bert(small: bool, attention: str) -> Subject:
    settings = _SMALL_ENCODER | {"vocab_size": 50, "max_position_embeddings": 32} if small else {}
    return _encoder(_transformer("Bert", "Model", attention, **settings))


def _encoder(model: Any) -> Subject:
    network = _FlatSignature(model, lambda ids, mask: model(ids, mask).last_hidden_state)
    example = {
        "input_ids": torch.arange(10).view(2, 5),
        "attention_mask": torch.ones(2, 5, dtype=torch.int64).tril(2),
    }
    named = {name: {0: "batch", 1: "sequence"} for name in example}
    return Subject(network, example, named, ["last_hidden_state"])


def _features(model: Any, name: str, example: torch.Tensor) -> Subject:
    network = _FlatSignature(model, lambda x: model(x).last_hidden_state)
    return Subject(network, {name: example}, {name: {0: "batch"}}, ["last_hidden_state"])


class _Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(30000, 128)
        self.layers = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 17)

    def forward(self, words: torch.Tensor) -> Any:
        return self.head(self.layers(self.embedding(words))[0])


def tagger(small: bool, attention: str) -> Subject:
    named = {"words": {0: "batch", 1: "sequence"}}
    return Subject(_Tagger(), {"words": torch.arange(10).view(1, 10)}, named, ["tags"])


def vit(small: bool, attention: str) -> Subject:
    settings = _SMALL_ENCODER | {"image_size": 16, "patch_size": 4} if small else {}
    model = _transformer("ViT", "ForImageClassification", attention, num_labels=10, **settings)
    image = torch.randn(2, 3, *[model.config.image_size] * 2)
    network = _FlatSignature(model, lambda image: model(image).logits)
    return Subject(network, {"image": image}, {"image": {0: "batch"}}, ["logits"])


def gpt2(small: bool, attention: str) -> Subject:
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "vocab_size": 50}
    model = _transformer("GPT2", "LMHeadModel", attention, **sizes if small else {})
    config = model.config
    return _decoder(model, config.n_layer, config.n_head, config.n_embd // config.n_head)


def llama(small: bool, attention: str) -> Subject:
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 50}
    return _decoder(
        _transformer("Llama", "ForCausalLM", attention, **_SMALL_ENCODER | sizes), 2, 2, 4
    )


def _decoder(model: Any, layers: int, heads: int, depth: int) -> Subject:
    from transformers import DynamicCache

    def step(ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = DynamicCache()
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    parts = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    example = {
        "input_ids": torch.arange(6).view(2, 3),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        **{f"past.{part}": torch.randn(2, heads, 5, depth) for part in parts},
    }
    named = {
        "input_ids": {0: "batch", 1: "sequence"},
        "attention_mask": {0: "batch", 1: "total"},
        **{f"past.{part}": {0: "batch", 2: "past"} for part in parts},
    }
    outputs = ["logits", *(f"present.{part}" for part in parts)]
    return Subject(_FlatSignature(model, step), example, named, outputs)


class _UNet(nn.Module):
    """One U-Net level around `inner`. It upsamples by transposed convolution or interpolation."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(*_unit(inputs, width), *_unit(width, width))
        self.inner = None
        if depth:
            upsample: nn.Module = nn.ConvTranspose3d(2 * width, width, 2, 2)
            if depth == 1:
                larger = nn.Upsample(scale_factor=2, mode="trilinear")
                upsample = nn.Sequential(nn.Conv3d(2 * width, width, 1), larger)
            self.inner = nn.Sequential(
                nn.MaxPool3d(2), _UNet(width, 2 * width, depth - 1), upsample
            )
            self.decode = nn.Sequential(*_unit(2 * width, width), *_unit(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.encode(x)
        return y if self.inner is None else self.decode(torch.cat([y, self.inner(y)], 1))


def _unit(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv3d(inputs, outputs, 3, padding=1), nn.InstanceNorm3d(outputs), nn.PReLU()]


def unet(small: bool, attention: str) -> Subject:
    width, depth = (2, 2) if small else (16, 3)
    network = nn.Sequential(_UNet(1, width, depth), nn.Conv3d(width, 3, 1))
    named = {"volume": {0: "batch", 2: "depth", 3: "height", 4: "width"}}
    return Subject(network, {"volume": torch.randn(2, 1, 16, 24, 32)}, named, ["logits"])


def minilm() -> Path:
    """Downloads MiniLM, which is published as an ONNX file."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def piper() -> Path:
    """Downloads a Piper voice, which is published as an ONNX file."""
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return Path(hf_hub_download("rhasspy/piper-voices", voice))


def torchvision(name: str) -> Path:
    """Returns the path of an export of one of torchvision's architectures.

    PyPI's torchvision loads only beside PyPI's PyTorch, and not beside a CPU-only one. So both are
    installed in a folder of their own on first use, and the export runs in another process.
    """

    def install(path: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(path.parent)]
        subprocess.run([*pip, "torchvision", "onnx"], check=True)

    def save(path: Path) -> None:
        packages = {"PYTHONPATH": str(saved_once("torchvision", install).parent)}
        script = Path(__file__).with_name("torchvision_export.py")
        subprocess.run([sys.executable, "-SP", script, name, path], env=packages, check=True)

    return saved_once(f"torchvision-{name}", save)


def optimised_minilm(optimiser: str) -> Path:
    """Returns MiniLM as ONNX Runtime's "session" or its "transformers" optimiser saves it."""
    import onnxruntime

    def save(path: Path) -> None:
        if optimiser == "transformers":
            from onnxruntime.transformers.optimizer import optimize_model

            optimize_model(str(minilm())).save_model_to_file(str(path))
            return
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(minilm(), options)

    return saved_once(f"minilm-{optimiser}", save)


def export(subject: Subject, exporter: str, path: Path) -> None:
    network, example, named, outputs = subject
    options: dict[str, Any] = {"dynamo": False, "dynamic_axes": named, "opset_version": 17}
    if exporter == "dynamo":
        axes = tuple(named.values())
        options = {"dynamic_shapes": (axes,) if isinstance(network, _FlatSignature) else axes}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            network.eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=outputs,
            verbose=False,
            **options,
        )


def cached(architecture: Callable[[bool, str], Subject], exporter: str) -> Path:
    """Returns the path of a full-sized export, which is created on first use."""
    return _exported(architecture.__name__, lambda: architecture(False, "sdpa"), exporter)


def pretrained(name: str, exporter: str = "dynamo") -> Path:
    """Returns the path of an export of one of `PRETRAINED`, which is downloaded on first use."""

    def subject() -> Subject:
        import transformers

        if name in ("bert", "distilbert"):
            return _encoder(transformers.AutoModel.from_pretrained(PRETRAINED[name]))
        if name == "dinov2":
            model = transformers.AutoModel.from_pretrained(PRETRAINED[name])
            return _features(model, "image", torch.randn(1, 3, 224, 224))
        if name == "whisper":
            model = transformers.AutoModel.from_pretrained(PRETRAINED[name]).encoder
            return _features(model, "spectrogram", torch.randn(1, 80, 3000))
        model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED[name]).float()
        config, heads = model.config, model.config.num_attention_heads
        key_heads = getattr(config, "num_key_value_heads", heads)
        return _decoder(model, config.num_hidden_layers, key_heads, config.hidden_size // heads)

    return _exported(f"pretrained-{name}", subject, exporter)


def _exported(name: str, subject: Callable[[], Subject], exporter: str) -> Path:
    return saved_once(f"{name}-{exporter}", lambda path: export(subject(), exporter, path))


def saved_once(name: str, save: Callable[[Path], None], file: str = "model.onnx") -> Path:
    """Returns the path of a file in a folder of the cache, which `save` writes on first use."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as draft:
            torch.manual_seed(0)
            (made := Path(draft, "model")).mkdir()
            save(made / file)
            made.rename(folder)
    return folder / file
