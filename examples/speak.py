"""Turn phonemes into a WAV file, with Piper's voice en_US-ljspeech-medium read from ONNX.

It needs `pip install onnx huggingface_hub soundfile`, and downloads the voice (64 MB) from
huggingface.co once. `espeak-ng -q --ipa -v en "Some text"` prints the phonemes of a text.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download

import nnc

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# The quick brown fox jumps over the lazy dog.
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɒks dʒˈʌmps ˌəʊvə ðə lˈeɪzi dˈɒɡ."  # noqa: RUF001


def download() -> list[str]:
    return [hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phonemes", nargs="?", default=PHONEMES, help="in the IPA")
    parser.add_argument("--output", type=Path, default=Path("speech.wav"))
    parser.add_argument("--seed", type=int, default=0, help="the voice varies at random")
    arguments = parser.parse_args()
    try:
        model, description = download()
        settings = json.loads(Path(description).read_bytes())
        table, inference = settings["phoneme_id_map"], settings["inference"]
        phonemes = " ".join(unicodedata.normalize("NFD", arguments.phonemes).split())
        if unknown := sorted(set(phonemes) - table.keys()):
            parser.error(f"the voice has no phonemes {unknown}")
        # The voice was trained with marks for the start and the end, and one between phonemes.
        ids = [number for mark in "_".join(f"^{phonemes}$") for number in table[mark]]
        scales = [inference[name] for name in ("noise_scale", "length_scale", "noise_w")]

        nnc.seed(arguments.seed)
        sound = nnc.load(model)([ids], [len(ids)], scales).numpy().ravel()
        rate = settings["audio"]["sample_rate"]
        with tempfile.TemporaryDirectory(dir=arguments.output.parent) as folder:
            soundfile.write(whole := Path(folder, "speech.wav"), np.clip(sound, -1, 1), rate)
            whole.replace(arguments.output)
    except (OSError, nnc.Error) as error:
        sys.exit(str(error))
    print(f"{arguments.output}: {len(sound) / rate:.1f} seconds")


if __name__ == "__main__":
    main()
