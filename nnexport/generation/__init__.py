"""From a model that scores whole sequences to one that decodes token by token, with a cache.

The captured graph is rewritten so that only a few known operations connect positions. It still computes what
`forward` does, so calibration, the search and the layers' drift work on it as on any other graph. In the ONNX
model, those operations then read and write the cache.
"""
