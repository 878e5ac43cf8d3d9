"""The API of DJL's Large Model Inference (LMI) containers, which SageMaker endpoints use."""
