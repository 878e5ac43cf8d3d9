"""The schema of DJL's LMI containers, which SageMaker endpoints speak."""
