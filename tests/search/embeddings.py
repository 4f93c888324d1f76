"""all-MiniLM-L6-v2 behind OpenAI's embeddings API, on loopback. Run it with: python embeddings.py PORT"""

import sys

import numpy as np
import onnxruntime
from flask import Flask, Response, jsonify, request
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256

app = Flask(__name__)
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
embedded: list[str] = []


def embed(text: str) -> tuple[list[float], int]:
    """The mean of the text's token vectors, at unit length, and the number of its tokens."""
    encoding = tokenizer.encode(text, padding=None, truncation=Truncation(max_length=MAX_TOKENS))
    ids = np.array([encoding.ids], dtype=np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    vector = model.run(None, inputs)[0][0].mean(axis=0)
    return (vector / np.linalg.norm(vector)).tolist(), ids.size


@app.post("/v1/embeddings")
def embeddings() -> Response:
    texts = request.get_json()["input"]
    answers = [embed(text) for text in texts]
    embedded.extend(texts)
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, (vector, _) in enumerate(answers)]
    return jsonify(object="list", model=MODEL, data=data, usage={"total_tokens": sum(count for _, count in answers)})


@app.get("/embedded")
def count_embedded() -> str:
    return str(len(embedded))


if __name__ == "__main__":
    app.run(host="127.0.0.1", port=int(sys.argv[1]))
