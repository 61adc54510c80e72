"""The network architectures, and the model that combines an encoder with its heads and decoder."""
