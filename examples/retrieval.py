"""Answers a question from a few documents, with the three models of configs/retrieval.yaml.

dyn run --config configs/retrieval.yaml -- python examples/retrieval.py "Where is Oslo?"
"""

import sys

from openai import OpenAI

DOCUMENTS = [
    "Oslo lies at the northern end of a fjord in Norway.",
    "Paris is the capital of France.",
    "A cat sleeps for about fifteen hours a day.",
    "France grows more wheat than any other country in western Europe.",
    "Water boils at 100 degrees Celsius at sea level.",
]


def find_source(client: OpenAI, question: str) -> str:
    """Shortlist the documents by their embeddings, and let the reranker choose among those."""
    response = client.embeddings.create(model="embedder", input=[question, *DOCUMENTS])
    asked, *vectors = (entry.embedding for entry in response.data)
    similarity = {
        document: sum(a * b for a, b in zip(asked, vector, strict=True))
        for document, vector in zip(DOCUMENTS, vectors, strict=True)
    }
    shortlist = sorted(DOCUMENTS, key=similarity.__getitem__, reverse=True)[:3]
    body = {"model": "reranker", "query": question, "documents": shortlist, "top_n": 1}
    (best,) = client.post("/rerank", body=body, cast_to=object)["results"]
    return shortlist[best["index"]]


def main(question: str) -> None:
    client = OpenAI()  # It reads OPENAI_BASE_URL and OPENAI_API_KEY, which `dyn run` sets.
    source = find_source(client, question)
    messages = [{"role": "user", "content": f"{source}\n\n{question}"}]
    reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=40)
    print(f"Source: {source}\nAnswer: {reply.choices[0].message.content}")


if __name__ == "__main__":
    main(sys.argv[1])
