"""Pictures, sentences and recordings: find them, read them, and let the model's own code prepare them.

Nothing here needs torch.
"""
