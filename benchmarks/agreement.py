"""How often trained models give the same answer in 8 bits as in float, on real inputs that they were not calibrated on.

    python benchmarks/agreement.py FOLDER PHOTOGRAPH... [--kinds serving,onnx,tflite]

It needs transformers 4 and tf-keras, and downloads the models. ResNet-50 gets crops of the photographs, of which every third
one calibrates. The reranker looks for a function's summary among those of others, in Python's own library.
"""

import argparse
import importlib
import inspect
import os
import random
import warnings
from pathlib import Path

import numpy as np

import optihost
from optihost.runtimes import load_converted
from optihost.runtimes.tensorflow import runtime

tf = runtime.tensorflow()
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LIBRARY = "os.path shutil statistics inspect calendar textwrap base64 heapq tempfile mimetypes locale difflib".split()  # noqa: SIM905
PASSAGES = 4


def export(path, kind, name, call, **specs):
    if not path.exists():
        model, module = getattr(importlib.import_module("transformers"), kind).from_pretrained(name), tf.Module()
        module.weights = model.weights
        module.serve = tf.function(lambda **inputs: {"scores": call(model, **inputs).logits})
        tf.saved_model.save(module, str(path), signatures=module.serve.get_concrete_function(**specs))
    return path


def resnet(folder, photographs):
    """The model, its samples, and requests in each of which one score is the best."""

    def call(model, image):
        return model(pixel_values=tf.transpose(image, [0, 3, 1, 2]), training=False)

    def crops(paths, count):
        for path in paths:
            image = tf.io.decode_image(Path(path).read_bytes(), channels=3).numpy() / 255
            for _ in range(count):
                side = int(min(image.shape[:2]) * random.uniform(0.6, 1))
                top, left = (random.randint(0, size - side) for size in image.shape[:2])
                crop = tf.image.resize(image[top : top + side, left : left + side], [224, 224], antialias=True)
                yield ((crop.numpy() - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("float32")

    spec = tf.TensorSpec([None, 224, 224, 3])
    path = export(folder / "resnet", "TFResNetForImageClassification", "microsoft/resnet-50", call, image=spec)
    seen, others = photographs[::3], [each for at, each in enumerate(photographs) if at % 3]
    samples = {"image": np.stack(list(crops(seen, -(-32 // len(seen)))))}
    return path, samples, [{"image": crop[None]} for crop in crops(others, -(-60 // len(others)))]


def reranker(folder, photographs):
    def call(model, ids, mask, types):
        return model(input_ids=ids, attention_mask=mask, token_type_ids=types, training=False)

    def request(name, summaries):
        words = [name.replace("_", " ")] * len(summaries)
        tokens = tokenizer(words, summaries, padding="max_length", truncation=True, max_length=48, return_tensors="np")
        keys = {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}
        return {key: tokens[name].astype("int32") for key, name in keys.items()}

    specs = {key: tf.TensorSpec([None, None], tf.int32) for key in ("ids", "mask", "types")}
    path = export(folder / "reranker", "TFAutoModelForSequenceClassification", RERANKER, call, **specs)
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(RERANKER)
    members = (
        each for name in LIBRARY for each in inspect.getmembers(importlib.import_module(name), inspect.isfunction)
    )
    summaries = {name: each.__doc__ for name, each in members if each.__doc__ and name[0] != "_"}
    requests = [
        request(name, [summaries[name], *random.sample(list(summaries.values()), PASSAGES - 1)])
        for name in random.sample(list(summaries), 68)
    ]
    return path, {key: np.concatenate([each[key] for each in requests[:8]]) for key in specs}, requests[8:]


def scores(path, requests):
    if path.suffix:
        program = load_converted(path)
        return np.stack(
            [program.run(next(iter(program.signatures), None), each)["scores"].ravel() for each in requests]
        )
    model = tf.saved_model.load(str(path))
    return np.stack([model.signatures["serving_default"](**each)["scores"].numpy().ravel() for each in requests])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photographs", nargs="+")
    parser.add_argument("--kinds", default="serving,onnx,tflite")
    parser.add_argument("--models", default="resnet,reranker")
    parser.add_argument("--tolerance", type=float, default=0.1)
    arguments = parser.parse_args()
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    warnings.simplefilter("ignore")
    print("| Model | Result | Same best answer | Error | Layers in 8 bits | Speed |\n|---|---|---|---|---|---|")
    for name in arguments.models.split(","):
        random.seed(0)
        source, samples, requests = {"resnet": resnet, "reranker": reranker}[name](
            arguments.folder, arguments.photographs
        )
        expected = scores(source, requests)
        for kind in arguments.kinds.split(","):
            options = {"enable": ["int8_arithmetic"], "verify_inputs": samples, "tolerance": arguments.tolerance}
            result = optihost.optimize(source, target=kind, convert=kind != "serving", **options)
            result.save(path := arguments.folder / (f"{name}_served" if kind == "serving" else f"{name}.{kind}"))
            actual, found = scores(path, requests), result.report.figures["8-bit arithmetic"]
            same, error = (
                (expected.argmax(1) == actual.argmax(1)).sum(),
                abs(actual - expected).max() / abs(expected).max(),
            )
            layers = f"{found['layers_in_8_bits']} of {found['layers_in_8_bits'] + found['layers_in_float']}"
            print(
                f"| {name} | {kind} | {same} of {len(requests)} | {error:.2g} | {layers} | {found['speed']:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
