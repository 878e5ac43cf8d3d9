"""The routes for embeddings, scores, reranking and classification."""
