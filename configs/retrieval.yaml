# A chat model, an embedding model and a reranker on one port. examples/retrieval.py uses all three.
#
#   dyn serve --config configs/retrieval.yaml
backend: transformers
pools:
  - name: chat
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    served-model-name: chat
  - name: embedder
    model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embedder
    device: cpu  # A small encoder is fast enough there, and leaves the GPU to the chat model.
  - name: reranker
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    served-model-name: reranker
    device: cpu
