"""Turn speech into text, with Whisper and whisper.yaml.

It needs `pip install "tokenizers<1" huggingface_hub soundfile`, and downloads openai/whisper-tiny
(150 MB) from huggingface.co once. Long recordings are cut every 30 seconds, even within a word.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import nnc

REPOSITORY = "openai/whisper-tiny"
RATE = 16_000
WINDOW = 30 * RATE


def download() -> list[str]:
    names = ("model.safetensors", "tokenizer.json", "generation_config.json")
    return [hf_hub_download(REPOSITORY, name) for name in names]


def read_sound(path: Path) -> NDArray[np.float32]:
    """Mixes the channels, and resamples to 16 kHz by cutting or padding the spectrum."""
    with path.open("rb") as file:
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    sound, count = channels.mean(1), len(channels) * RATE // rate
    if rate != RATE and count:
        sound = np.fft.irfft(np.fft.rfft(sound), count) * (count / len(sound))
    return np.asarray(sound[:count], np.float32)


def mel_filters(bands: int, frequencies: int) -> NDArray[np.float32]:
    """Triangles of equal area on Slaney's scale, which turns logarithmic at 1 kHz, or 15 mel."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.linspace(0, RATE / 2, frequencies)
    triples = zip(corners, corners[1:], corners[2:], strict=False)
    return np.array([np.interp(hertz, x, [0, 2 / (x[2] - x[0]), 0]) for x in triples], np.float32)


def allowed_tokens(settings: dict[str, Any], size: int, language: str | None) -> NDArray[np.bool_]:
    """Whisper first names the language, the task, and that it writes no times. Then comes text."""
    languages, allowed = settings["lang_to_id"], np.zeros((5, size), bool)
    allowed[0, [languages[f"<|{language}|>"]] if language else list(languages.values())] = True
    allowed[1, settings["task_to_id"]["transcribe"]] = True
    allowed[2, settings["no_timestamps_token_id"]] = True
    allowed[3:, : settings["eos_token_id"] + 1] = True
    allowed[3:, settings["suppress_tokens"]] = False
    allowed[3, settings["begin_suppress_tokens"]] = False
    return allowed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", type=Path, help="a WAV, FLAC, Ogg or MP3 file")
    parser.add_argument("--language", type=str.lower, help="such as en; by default it is detected")
    arguments = parser.parse_args()
    try:
        sound = read_sound(arguments.sound)
        weights, vocabulary, generation = download()
        graph = nnc.load(Path(__file__).with_name("whisper.yaml"), weights=weights)
    except soundfile.LibsndfileError as error:
        sys.exit(f"{arguments.sound}: {error.error_string}")
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))
    settings, tokenizer = json.loads(Path(generation).read_bytes()), Tokenizer.from_file(vocabulary)
    if arguments.language and f"<|{arguments.language}|>" not in settings["lang_to_id"]:
        parser.error(f"Whisper has no language {arguments.language!r}: give a code such as en")

    size = graph.parameters["model.decoder.embed_tokens.weight"].shape[0]
    allowed = allowed_tokens(settings, size, arguments.language)
    plan, fixed = graph.compile(), {"filters": mel_filters(80, 201), "allowed": allowed}
    for start in range(0, len(sound), WINDOW):
        part = sound[start : start + WINDOW]
        results = plan.run({"sound": np.pad(part, (0, WINDOW - len(part))), **fixed})
        tokens = results["tokens"].numpy()[: results["count"].item(), 0]
        print(tokenizer.decode(tokens.tolist()).strip(), flush=True)


if __name__ == "__main__":
    main()
